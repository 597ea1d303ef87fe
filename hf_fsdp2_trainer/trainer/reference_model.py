"""The model that DPO measures against. It is in memory only while it scores pairs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import xxhash
from transformers import set_seed

from ..checkpoint import identity
from ..data.types import tokenizer_of
from ..models.build import load_config, load_processor
from ..models.families import family_of
from ..models.source import Source, locate
from ..parallel import parking
from ..parallel.inference import assemble_for_inference, for_other_model
from ..parallel.sharded_model import ShardedModel
from ..recipe.model_config import ModelConfig
from ..recipe.objective_config import ObjectiveConfig
from ..runtime import devices, ranks
from ..runtime.errors import UserError
from ..runtime.region import Region, local
from ..weights.shards import reshard
from .rank_check import compare_files

_CHECKSUM_PIECE = 2**24
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def find_reference(objective: ObjectiveConfig, model: ModelConfig, config: Any, processor: Any) -> Source | None:
    """`objective.reference`. It must read the tokens of `model`, which has this `config` and `processor`."""
    if (name := objective.reference) is None:
        return None
    wanted = ModelConfig(name, trust_remote_code=model.trust_remote_code)
    try:
        source = locate(wanted)
    except UserError as error:
        raise UserError(str(error).replace("model.name", "objective.reference")) from None
    compare_files(name, source)
    ours, theirs = (tokenizer_of(each).get_vocab() for each in (processor, load_processor(source, wanted)))
    if ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda entry: entry[::-1])
        raise UserError(
            f"objective.reference: {name} has another tokenizer than the model. The token {token!r} is "
            f"{ours.get(token, 'missing')} in the model's, and {theirs.get(token, 'missing')} in the reference's.\n"
            "Both score the same tokens. Name a model with the same tokenizer, or leave objective.reference out."
        )
    if _image_tokens(config) != _image_tokens(load_config(source)):
        raise UserError(
            f"objective.reference: {name} does not make the same tokens of an image as the model.\n"
            "Name a model of the same family, or leave objective.reference out."
        )
    return source


def _image_tokens(config: Any) -> tuple[Any, ...] | None:
    if (family := family_of(config)) is None:
        return None
    return (type(family), config.image_token_id, config.vision_config.patch_size, vars(family)["factor"])


class ReferenceModel:
    """`other` is `objective.reference`. `rebuild` makes the model again, if it was given by name."""

    def __init__(self, other: Source | None, rebuild: Callable[[], ShardedModel] | None, seed: int) -> None:
        self.other, self._rebuild, self._seed = other, rebuild, seed

    @contextmanager
    def loaded(self, policy: ShardedModel, *, trained: bool) -> Iterator[ShardedModel]:
        """The policy itself, as long as it is the reference. Else another sharded model, which is then freed."""
        if self.other is None and not trained:
            policy.load()
            yield policy
            return
        with nullcontext() if policy.weights_in_hand is None else parking.without_memory(policy.model):
            reference = self._assemble(policy)
            try:
                reference.load()
                yield reference
            finally:
                parking.discard(reference.model, None)
                devices.release_memory()

    def _assemble(self, policy: ShardedModel) -> ShardedModel:
        set_seed(self._seed)  # for the same new adapters each time
        if self.other is not None:
            sharding = for_other_model(policy.sharding, policy.model.config, load_config(self.other))
            return assemble_for_inference(ModelConfig(self.other.name), self.other, sharding, policy.layout)
        if self._rebuild is None:
            raise UserError(
                "These pairs have no reference log-probabilities, and the model that was the reference has been "
                "trained since.\nPass them as eval_dataset when you build the trainer, give the model by its name or "
                "folder, or set objective.reference."
            )
        return self._rebuild()


def fingerprints(sharded: ShardedModel) -> tuple[str, str]:
    """A checksum of the weights, the same on any number of ranks, and a hash of the settings. Collective."""
    model = sharded.model
    reshard(model)
    total = 0
    for number, weight in enumerate(model.parameters(), 1):
        if Region.of(weight).replica == 0:
            bits = local(weight).flatten().view(_BITS[weight.itemsize])
            total += number * int(sum(piece.sum() for piece in bits.split(_CHECKSUM_PIECE)))
    built = ranks.on_main(lambda: identity.as_json(identity.describe_built(model, sharded.source)))
    settings = xxhash.xxh3_64_hexdigest(repr([built, sharded.sharding.precision]).encode())
    return f"{sum(ranks.gather(total)) % 2**64:016x}", settings
