"""The rows that a model's embeddings and head have for its tokens, where a run changes them."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..data.read.values import count
from ..runtime.errors import UserError


@dataclass(frozen=True)
class Vocabulary:
    rows: int
    """In the base model's files."""
    size: int
    """In the model that runs."""
    known: int
    """How many of the first rows stand for a token of the base model. The others are spare."""
    new: tuple[int, ...] = ()
    """Rows that start near the mean of the known ones. So does any row that the files lack."""
    learned: tuple[int, ...] = ()
    """Rows that a new adapter trains: the new ones, and those of listed tokens that the model has already."""

    @property
    def changes_weights(self) -> bool:
        return bool(self.new) or self.size != self.rows

    def applied_to(self, config: Any) -> Any:
        config = copy.deepcopy(config)
        config.get_text_config().vocab_size = self.size
        return config

    def __str__(self) -> str:
        spare, kept = sum(row < self.rows for row in self.new), len(self.learned) - len(self.new)
        facts = [
            count(len(self.new), "new token") * bool(self.new) + f", {spare:,} in spare or renamed rows" * bool(spare),
            f"{count(kept, 'token')} that the model has already" * bool(kept),
            f"the embeddings go from {self.rows:,} to {self.size:,} rows" * (self.size != self.rows),
        ]
        return "; ".join(filter(None, facts))


def rows_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def ends_of(model: Any) -> dict[str, nn.Module]:
    """The token embeddings and, if there is one, the head, by name."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    return {name: module for end in ends for name, module in model.named_modules() if module is end}


def token_tables(model: Any) -> set[str]:
    """The names of the parameters that have a row for each token, in a model with no adapter."""
    weights = {weight for end in ends_of(model).values() for weight in end.parameters()}
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight in weights}


def check_resized(before: Any, after: Any, vocabulary: Vocabulary) -> None:
    """Both are empty models: one has the base model's vocabulary, and the other the new one."""
    tables, old = token_tables(after), before.state_dict()
    looked_up = {f"{name}.weight" for name, module in after.named_modules() if isinstance(module, nn.Embedding)}
    for name, tensor in after.state_dict().items():
        if name in tables:
            fits = (len(old[name]), len(tensor)) == (vocabulary.rows, vocabulary.size)
        else:
            fits = tensor.shape == old[name].shape and not (name in looked_up and len(tensor) == vocabulary.rows)
        if not fits:
            raise UserError(
                f"The embeddings of a {after.config.model_type} model can't be resized here, because {name} "
                "depends on the vocabulary in a way of its own.\n"
                "Use tokens that the model has already, or resize it in Python and save it with its tokenizer."
            )
