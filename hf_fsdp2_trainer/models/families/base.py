"""What a vision family tells the rest of the trainer."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from ...data.types import MediaCodec
from ...recipe.data_config import DataConfig

CHANGED = "its images or videos do not match its tokens. A file may have changed since the data was prepared."


def room_for_media(data: DataConfig) -> int:
    """Tokens that one image or video may take by default. The rest is for the question and the answer."""
    return data.max_length * 3 // 4


class Frame(NamedTuple):
    """The least that the tower can be run on: an image, a tile, or one step of a video."""

    tokens: int
    inputs: dict[str, torch.Tensor]


class Family(ABC):
    """In the methods below, `body` is the module that holds the tower and the language model."""

    image_modules: tuple[str, ...]
    """The names in the body of the tower, and then of any projector beside it."""
    pixel_keys: tuple[str, ...]
    """The arguments of the body that make it run the tower."""
    frame_axis = 0
    """Along which the inputs of frames are joined."""
    needs_processor = True
    """False for a family that is also trained on text alone, for which a tokenizer is enough."""
    bidirectional = False
    """Whether the tokens of an image attend to each other in both directions."""

    def __init__(self, config: Any) -> None:
        self.config, self.vision = config, config.vision_config

    @abstractmethod
    def codec(self, processor: Any, data: DataConfig) -> MediaCodec: ...

    @abstractmethod
    def encode(self, body: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """The body's `mm_encoder_outputs` for these arguments, from exactly one pass through the tower."""

    @abstractmethod
    def encode_nothing(self, body: Any, device: torch.device) -> dict[str, Any]:
        """The same from the smallest image there is, with no rows kept but the graph attached."""

    def select(self, output: Any, pick: Any) -> Any:
        """The tower's output, with `pick` applied to each list that has one tensor for each image."""
        return type(output)(pooler_output=pick(output.pooler_output))

    @abstractmethod
    def frames(self, inputs: dict[str, Any]) -> list[Frame]:
        """Those of a packed row, in the order of their tokens. Each has the inputs of an image."""

    def as_images(self, input_ids: torch.Tensor) -> torch.Tensor:
        """The row, with an image's token in every place that a frame fills."""
        return input_ids

    @abstractmethod
    def work_per_patch(self) -> float:
        """Multiplications in a forward pass."""

    @abstractmethod
    def worst_case(self, data: DataConfig, tokens: int, ranks: int) -> dict[str, Any]:
        """Model inputs of `tokens` tokens, as many as possible from images. The first of `ranks` is dealt the most."""
