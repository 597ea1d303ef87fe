"""What a row is once its format is forgotten."""

from dataclasses import dataclass, field
from typing import Any

from ..types import MediaKind


@dataclass
class Attachment:
    """An image or video as the row gives it. `value` is None until a column fills it in."""

    kind: MediaKind
    value: Any = None


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass
class Turn:
    role: str
    parts: list[str | Attachment]
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    learn: bool = True
    """False for a weight of 0."""
    name: str | None = None
    call_id: str | None = None
    """The call that a tool result answers."""
    unused: tuple[str, ...] = field(default=(), compare=False)
    """Keys of the message, or of its parts, that have no effect."""

    @property
    def text(self) -> str:
        if len(self.parts) == 1 and isinstance(self.parts[0], str):
            return self.parts[0]
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    answers_from: int = 0
    """Assistant turns before this one are part of the prompt."""
    references: tuple[str, ...] = ()
    """Every accepted answer, where the row lists several."""
    is_pair: bool = False
    """Two strings, which a model with no chat template can take as they are."""

    @property
    def attachments(self) -> list[Attachment]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Attachment)]


@dataclass
class Tokenised:
    ids: list[int]
    learned: list[bool]
