"""The `data` section of a recipe."""

from dataclasses import field, replace
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from .constraints import STRICT_KEYS, Count, CountOrZero, PathText, Positive

DEFAULT_BATCH_SIZE = 32
DEFAULT_SHUFFLE_BUFFER = 10_000
FILE_KINDS = ("json", "csv", "parquet", "arrow", "text")
"""As a `path` beside `data_files`, these say how to read the files, as in `datasets.load_dataset`."""


@dataclass(config=STRICT_KEYS)
class DataConfig:
    """Where the rows are, and how they become optimizer steps."""

    train: Any = None
    """A file, glob or folder; `{path, name, split}` for `datasets.load_dataset`; or a list of these."""
    eval: Any = None
    """The same, or a fraction of `train` to hold out."""
    eval_generations: CountOrZero = 0
    """Evaluation prompts to answer and print at each evaluation."""
    columns: dict[str, str] = field(default_factory=dict)
    """Our column names to the data's, such as `{prompt: query, completion: label}`."""
    system: str | None = None
    """For rows that have no system message."""
    train_on: Literal["assistant", "last_turn", "all"] = "assistant"
    max_length: Count = 4096
    """Tokens in one example."""
    min_pixels: Count | None = None
    """For one image. None is the processor's own."""
    max_pixels: Count | None = None
    """None is the processor's own, lowered until one image fits `max_length`."""
    video_fps: Positive = 2
    max_frames: Count = 32
    batch_size: Count | None = None
    """Examples in one optimizer step, over all ranks. 32, unless `batch_tokens` is given."""
    batch_tokens: Count | None = None
    """Sets the batch size to this over the mean length of an example."""
    micro_batch_tokens: Count | None = None
    """Most tokens in one forward pass on one rank. None is `max_length` over the ranks that share a micro-batch."""
    shuffle: bool = True
    on_bad_row: Literal["stop", "skip"] = "stop"
    """`skip` still stops when over 5% of a source is bad."""
    cache_dir: PathText | None = None
    """None is under the Hugging Face cache."""
    metrics: list[str] = field(default_factory=list)
    """Scores for generated answers: built-in names, or `module:function`."""
    eval_turns: Literal["last", "all"] = "last"
    """The assistant turns of an evaluation row that the model is asked to write."""
    streaming: bool = False
    """Read the training rows while training. Needs `training.max_steps`."""
    shuffle_buffer: Count = DEFAULT_SHUFFLE_BUFFER
    """Rows of each streamed source that are shuffled at a time."""

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_tokens is not None:
            raise ValueError("batch_size and batch_tokens both set the batch. Keep one of them.")
        if self.batch_size is None and self.batch_tokens is None:
            self.batch_size = DEFAULT_BATCH_SIZE
        if self.shuffle_buffer != DEFAULT_SHUFFLE_BUFFER and not (self.streaming and self.shuffle):
            raise ValueError("shuffle_buffer is used only with streaming and shuffle. Remove it, or set both to true.")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels}).")

    @property
    def token_budget(self) -> int:
        """Most tokens in one forward pass on one rank."""
        return self.micro_batch_tokens or self.max_length

    def for_group(self, ranks: int, sequences: int = 1) -> "DataConfig":
        """With the token budget of so many ranks together, which share a micro-batch.

        By default it holds one example, of so many `sequences`.
        """
        each = self.micro_batch_tokens or -(-self.max_length * sequences // ranks)
        return replace(self, micro_batch_tokens=each * ranks) if ranks * sequences > 1 else self
