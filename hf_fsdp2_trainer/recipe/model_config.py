"""The `model` section of a recipe."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator
from pydantic.dataclasses import dataclass

from .constraints import STRICT_KEYS, PathText, Positive

Part = Literal["vision", "projector", "language", "embeddings"]


def _visible(token: str) -> str:
    if not token or token != token.strip():
        raise ValueError("A token should not be empty, nor begin or end with white space")
    return token


Token = Annotated[str, AfterValidator(_visible)]


@dataclass(config=STRICT_KEYS)
class ModelConfig:
    """Which model to train, and which parts of it."""

    name: PathText
    """A Hub id or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    chat_template: PathText | None = None
    """A Jinja file that replaces the tokenizer's template; base models often have none."""
    trust_remote_code: bool = False
    freeze: list[Part] = field(default_factory=list)
    """Parts that are not trained."""
    learning_rates: dict[Part, Positive] = field(default_factory=dict)
    """Parts that are trained at a rate of their own."""
    config: dict[str, Any] = field(default_factory=dict)
    """Overrides of config.json, such as `{rope_parameters: {rope_type: yarn, factor: 4}}`. The result keeps them."""
    tokenizer: PathText | None = None
    """A Hub id or a folder, in place of the model's own tokenizer. It may add tokens, or rename them."""
    add_tokens: list[Token] = field(default_factory=list)
    """Special tokens to add. Their rows in the embeddings and the head learn, also under LoRA."""
