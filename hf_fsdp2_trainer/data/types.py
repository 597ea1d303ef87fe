"""What the data package hands to the trainer, and what it asks of a vision model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from ..runtime.errors import UserError

IGNORE = -100
"""The label of a position that is not learned."""

MediaKind = Literal["image", "video"]

IMAGE_FAMILIES = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3 and SmolVLM"
"""For messages: those that `models/families/` knows."""


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


WRITABLE_TOKENS = "writable_in_messages"
"""A key of tokenizer_config.json, so that a model's result reads rows as its training did."""


def writable_tokens(tokenizer: Any) -> set[str]:
    """The special tokens that the user added in order to write them in messages."""
    return set(tokenizer.init_kwargs.get(WRITABLE_TOKENS, ()))


@contextmanager
def writing_to_cache(where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"The data cache {where} can't be written: {error.strerror}. Set data.cache_dir to another folder."
        ) from None


class BadRow(ValueError):
    """A row can't be used. The message says what is wrong; whoever catches it knows where."""


@dataclass(frozen=True)
class Media:
    """One image or video, not decoded."""

    kind: MediaKind
    source: str | bytes | tuple[str | bytes, ...]
    """An absolute path or an encoded file. A tuple is a video given as its frames."""
    name: str
    """What to call it in a message."""

    @property
    def files(self) -> tuple[str | bytes, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,)


@dataclass(frozen=True)
class Example:
    """One row, tokenised."""

    input_ids: np.ndarray
    labels: np.ndarray
    """As long as `input_ids`, not shifted, `IGNORE` where not learned."""
    media: tuple[Media, ...]
    where: str
    """Such as `train.jsonl, line 812`."""
    chosen_length: int = 0
    """A pair has its prompt and chosen answer up to here, and then its prompt and rejected answer."""

    @property
    def sequences(self) -> tuple["Example", ...]:
        """What the model reads, each from its start: one, or the two of a pair."""
        if not self.chosen_length:
            return (self,)
        parts = slice(self.chosen_length), slice(self.chosen_length, None)
        return tuple(
            replace(self, input_ids=self.input_ids[at], labels=self.labels[at], chosen_length=0) for at in parts
        )


@dataclass(frozen=True)
class Prompt:
    """One row up to one of its answers, ready for `generate`."""

    input_ids: np.ndarray
    media: tuple[Media, ...]
    where: str
    question: str
    """The last user turn."""
    references: tuple[str, ...]
    """Every answer that the row accepts, without its reasoning."""
    openers: tuple[str, ...] = ()
    """What the model writes between its reasoning and its answer, such as `</think>`."""
    reasoning_tokens: int | None = None
    """The length of the row's own reasoning. None if the model is not expected to reason."""
    turn: int = 1
    """Which of the row's assistant turns is asked for."""
    calls: str = ""
    """That turn's tool calls, as the template writes them."""


class MediaCodec(Protocol):
    """How one vision model wants its images and videos. Picklable, for loader workers."""

    fingerprint: str
    """Changes whenever `expand` could answer differently."""
    placeholders: dict[MediaKind, str]
    """The special token that the chat template writes once for each image or video."""

    def expand(self, media: Media) -> tuple[str, int]:
        """The text that replaces the placeholder, and the patches that the vision tower will see.

        Reads the file's header alone, and raises `BadRow`.
        """

    def decode(self, input_ids: np.ndarray, media: Sequence[Media]) -> dict[str, Any]:
        """One example's pixels and positions. Raises `BadRow`."""

    def collate(self, decoded: Sequence[dict[str, Any]], *, packed: bool) -> dict[str, Any]:
        """The model's arguments, `input_ids` aside, for examples that are joined into one row.

        Without `packed` there is one example, and the model works out the positions itself.
        """
