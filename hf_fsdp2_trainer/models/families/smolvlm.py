"""SmolVLM and Idefics3: an image is cut into square tiles, each a fixed number of tokens."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...data.media import images
from ...data.types import BadRow, Media, MediaCodec, MediaKind
from ...recipe.data_config import DataConfig
from ...runtime import console
from ...runtime.errors import UserError
from .base import CHANGED, Family, Frame, room_for_media


class SmolVLM(Family):
    image_modules = ("vision_model", "connector")
    pixel_keys = ("pixel_values",)
    frame_axis = 1

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.factor: int = self.vision.patch_size * config.scale_factor
        """Pixels along the side of one token."""

    def codec(self, processor: Any, data: DataConfig) -> MediaCodec:
        return TileCodec(self, processor, data)

    def encode(self, body: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        pixels, mask = inputs["pixel_values"], inputs.get("pixel_attention_mask")
        if mask is not None or len(pixels) > 1:
            return {"image": body.get_image_features(pixels, mask, return_dict=True)}
        # One row has no padding tiles, and looking for them would wait for the device.
        hidden = body.vision_model(pixel_values=pixels[0].to(body.dtype), return_dict=True).last_hidden_state
        return {"image": BaseModelOutputWithPooling(pooler_output=[body.connector(hidden).flatten(0, 1)])}

    def encode_nothing(self, body: Any, device: torch.device) -> dict[str, Any]:
        pixels = torch.zeros(1, 1, self.vision.num_channels, self.factor, self.factor, device=device)
        (features,) = self.encode(body, {"pixel_values": pixels})["image"].pooler_output
        return {"image": BaseModelOutputWithPooling(pooler_output=[features[:0]])}

    def frames(self, inputs: dict[str, Any]) -> list[Frame]:
        tiles = inputs["pixel_values"].split(1, dim=1)
        return [Frame((tile.shape[-1] // self.factor) ** 2, {"pixel_values": tile}) for tile in tiles]

    def work_per_patch(self) -> float:
        vision, width = self.vision, self.vision.hidden_size
        patches = (vision.image_size // vision.patch_size) ** 2
        return vision.num_hidden_layers * width * (4 * width + 2 * vision.intermediate_size + 2 * patches)

    def tile_side(self, own: int, max_pixels: int | None) -> int:
        """A limit below one tile makes the tile smaller. The tower scales its position embeddings to it."""
        side = min(own, math.isqrt(max_pixels or own**2) // self.factor * self.factor)
        if not side:
            raise UserError(f"data.max_pixels is {max_pixels}, and one token covers {self.factor**2} pixels. Raise it.")
        return side

    def worst_case(self, data: DataConfig, tokens: int, ranks: int) -> dict[str, Any]:
        side = self.tile_side(self.vision.image_size, data.max_pixels)
        per_tile = (side // self.factor) ** 2
        tiles = tokens // (per_tile + 2)
        ids = [0, 0, *[self.config.image_token_id] * per_tile] * tiles
        inputs = {
            "input_ids": torch.tensor([ids + [0] * (tokens - len(ids))]),
            "position_ids": torch.arange(tokens)[None],
        }
        if tiles:
            inputs["pixel_values"] = torch.ones(1, tiles, self.vision.num_channels, side, side)
        return inputs


class TileCodec:
    def __init__(self, family: SmolVLM, processor: Any, data: DataConfig) -> None:
        if data.min_pixels:
            raise UserError(
                "data.min_pixels has no effect on this model, which scales every image to the same longest "
                "side. Remove it; data.max_pixels sets that side."
            )
        self.image_token_id, self.patch_size = family.config.image_token_id, family.vision.patch_size
        across = self._limit(family, processor, data)
        self.images = copy.deepcopy(processor.image_processor)
        self.tile_tokens = processor.image_seq_len
        shapes = [(0, 0), *((rows + 1, columns + 1) for rows in range(across) for columns in range(across))]
        self.texts = {shape: _text(processor, *shape) for shape in shapes}
        self.placeholders: dict[MediaKind, str] = {"image": processor.image_token, "video": "<video>"}
        sides = (self.images.size["longest_edge"], self.images.max_image_size["longest_edge"], self.patch_size)
        self.fingerprint = repr(("tiles", sides, self.images.do_image_splitting, self.texts[0, 0]))

    @staticmethod
    def _limit(family: SmolVLM, processor: Any, data: DataConfig) -> int:
        """Set the processor's limits, and return the most tiles along one side."""
        tiler = processor.image_processor
        side = family.tile_side(tiler.max_image_size["longest_edge"], data.max_pixels)
        if side != tiler.max_image_size["longest_edge"]:
            tiler.max_image_size = {"longest_edge": side}
            processor.image_seq_len = (side // family.factor) ** 2
        own = math.ceil(tiler.size["longest_edge"] / side) if tiler.do_image_splitting else 1
        across = math.isqrt(data.max_pixels) // side if data.max_pixels else own
        if not data.max_pixels:
            tokenize = processor.tokenizer.tokenize
            while across > 1 and len(tokenize(_text(processor, across, across))) > room_for_media(data):
                across -= 1
            if across == own:
                return across
            console.say(
                f"max_pixels is lowered from {(own * side) ** 2:,} to {(across * side) ** 2:,}, so that one "
                f"image and its text fit data.max_length ({data.max_length:,})."
            )
        # The tokenizer names tiles up to the sixth row and column.
        across = min(across, max(own, 6))
        tiler.size = type(tiler.size)(longest_edge=across * side)
        tiler.do_image_splitting = across > 1
        return across

    def expand(self, media: Media) -> tuple[str, int]:
        if media.kind == "video":
            raise BadRow(f"{media.name} is a video, and this model is trained on images only.")
        width, height = images.size_of(media.files[0], media.name)
        _, rows, columns = self.images.get_number_of_image_patches(height, width, {})
        per_tile = (self.images.max_image_size["longest_edge"] // self.patch_size) ** 2
        return self.texts[rows, columns], (rows * columns + 1) * per_tile

    def decode(self, input_ids: np.ndarray, media: Sequence[Media]) -> dict[str, Any]:
        if not media:
            return {}
        pictures = [images.load(one.files[0], one.name) for one in media]
        # Every tile has the same size, so there is no padding and no need of a mask.
        pixels = self.images([pictures], do_pad=False, return_tensors="pt")["pixel_values"]
        if pixels.shape[1] * self.tile_tokens != np.count_nonzero(input_ids == self.image_token_id):
            raise BadRow(f"{', '.join(one.name for one in media)}: {CHANGED}")
        return {"pixel_values": pixels}

    def collate(self, decoded: Sequence[dict[str, Any]], *, packed: bool) -> dict[str, Any]:
        tiles = [one["pixel_values"] for one in decoded if one]
        return {"pixel_values": torch.cat(tiles, dim=1)} if tiles else {}


def _text(processor: Any, rows: int, columns: int) -> str:
    """The tokens of an image that is cut into this many tiles; (0, 0) is one that is not cut."""
    return processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
