"""Where a model's files are."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    """A pretrained model."""

    name: str
    """The Hub id, or the folder as an absolute path."""
    revision: str | None
    """The commit, for a Hub model."""
    folder: Path
    """On rank 0, the config, tokenizer and processor files. Weights are there once they are fetched."""
    trust_remote_code: bool = False
    adapter: Path | None = None
    """A PEFT adapter that goes on top. The other fields then describe its base model."""
