"""Gemma 3: every image is scaled to one square, and its tokens attend to each other in both directions."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...data.media import images
from ...data.types import BadRow, Media, MediaCodec, MediaKind
from ...recipe.data_config import DataConfig
from ...runtime.errors import UserError
from .base import CHANGED, Family, Frame


class Gemma3(Family):
    image_modules = ("vision_tower", "multi_modal_projector")
    pixel_keys = ("pixel_values",)
    needs_processor = False
    bidirectional = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.tokens: int = config.mm_tokens_per_image
        self.patches: int = (self.vision.image_size // self.vision.patch_size) ** 2
        self.shape = (self.vision.num_channels, self.vision.image_size, self.vision.image_size)
        self.factor: int = self.vision.image_size // math.isqrt(self.tokens)
        """Pixels along the side of one token."""

    def codec(self, processor: Any, data: DataConfig) -> MediaCodec:
        return SquareCodec(self, processor, data)

    def encode(self, body: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        return {"image": body.get_image_features(inputs["pixel_values"], return_dict=True)}

    def encode_nothing(self, body: Any, device: torch.device) -> dict[str, Any]:
        # The projector takes no smaller image.
        output = self.encode(body, {"pixel_values": torch.zeros(1, *self.shape, device=device)})["image"]
        return {"image": self.select(output, lambda features: [features[0][:0]])}

    def select(self, output: Any, pick: Any) -> Any:
        # The model wants one tensor of three dimensions, and reads its rows in order.
        return type(output)(pooler_output=torch.cat(pick([output.pooler_output.flatten(0, 1)]))[None])

    def frames(self, inputs: dict[str, Any]) -> list[Frame]:
        return [Frame(self.tokens, {"pixel_values": image}) for image in inputs["pixel_values"].split(1)]

    def work_per_patch(self) -> float:
        vision, width = self.vision, self.vision.hidden_size
        return vision.num_hidden_layers * width * (4 * width + 2 * vision.intermediate_size + 2 * self.patches)

    def worst_case(self, data: DataConfig, tokens: int, ranks: int) -> dict[str, Any]:
        count = tokens // (self.tokens + 2)
        ids = [0, *[self.config.image_token_id] * self.tokens, 0] * count
        inputs = {"input_ids": torch.tensor([ids + [0] * (tokens - len(ids))])}
        return inputs | ({"pixel_values": torch.ones(count, *self.shape)} if count else {})


class SquareCodec:
    def __init__(self, family: Gemma3, processor: Any, data: DataConfig) -> None:
        if key := next((key for key in ("max_pixels", "min_pixels") if getattr(data, key)), None):
            side = family.vision.image_size
            raise UserError(
                f"data.{key} has no effect on Gemma 3, which scales every image to {side} x {side}. Remove it."
            )
        self.family, self.images = family, copy.deepcopy(processor.image_processor)
        self.text: str = processor.full_image_sequence
        self.placeholders: dict[MediaKind, str] = {"image": processor.boi_token}
        self.fingerprint = repr(("square", self.text, family.patches))

    def expand(self, media: Media) -> tuple[str, int]:
        if media.kind == "video":
            raise BadRow(f"{media.name} is a video, and this model is trained on images only.")
        images.size_of(media.files[0], media.name)  # refuses what is no image
        return self.text, self.family.patches

    def decode(self, input_ids: np.ndarray, media: Sequence[Media]) -> dict[str, Any]:
        is_image = torch.from_numpy(input_ids == self.family.config.image_token_id)
        if is_image.sum() != len(media) * self.family.tokens:
            raise BadRow(f"{', '.join(one.name for one in media) or 'this row'}: {CHANGED}")
        if not media:
            return {}
        pictures = [images.load(one.files[0], one.name) for one in media]
        pixels = self.images(pictures, do_pan_and_scan=False, return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels, "token_type_ids": is_image.long()[None]}

    def collate(self, decoded: Sequence[dict[str, Any]], *, packed: bool) -> dict[str, Any]:
        if not packed:
            return dict(decoded[0])
        pixels = [one["pixel_values"] for one in decoded if one]
        return {"pixel_values": torch.cat(pixels)} if pixels else {}
