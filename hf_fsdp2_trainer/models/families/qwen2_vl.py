"""Qwen2-VL, which the later Qwen families build on."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import MODEL_MAPPING
from transformers.utils.generic import is_flash_attention_requested
from transformers.vision_utils import get_vision_cu_seqlens

from ...data.types import MediaCodec
from ...recipe.data_config import DataConfig
from .base import Family, Frame, room_for_media

# Attention in the tower grows with the image. Costs are counted for one of about 450 x 450 pixels.
TYPICAL_PATCHES = 1024

INPUTS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


def _sides(tokens: int) -> tuple[int, int]:
    """Of a nearly square image of at most so many tokens."""
    return math.isqrt(tokens), tokens // math.isqrt(tokens)


def _expects_video(data: DataConfig) -> bool:
    """A plan reads no rows, so it goes by the settings."""
    return "videos" in data.columns or (data.max_frames, data.video_fps) != (
        DataConfig.max_frames,
        DataConfig.video_fps,
    )


class Qwen2VL(Family):
    image_modules = ("visual",)
    pixel_keys = ("pixel_values", "pixel_values_videos")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.merge: int = self.vision.spatial_merge_size
        self.patch_values = self.vision.in_channels * self.vision.temporal_patch_size * self.vision.patch_size**2
        self.factor: int = self.vision.patch_size * self.merge
        """Pixels along the side of one token."""

    def codec(self, processor: Any, data: DataConfig) -> MediaCodec:
        from .qwen_codec import QwenCodec

        return QwenCodec(self, processor, data)

    def token_types(self, input_ids: torch.Tensor) -> torch.Tensor:
        return (input_ids == self.config.image_token_id).long() + 2 * (input_ids == self.config.video_token_id)

    def positions(self, input_ids: torch.Tensor, grids: dict[str, Any]) -> torch.Tensor:
        """`[4, 1, length]` for one example: its text positions, then the three M-RoPE axes."""
        # The model's own code, which needs the config and no weights.
        model = MODEL_MAPPING[type(self.config)]
        stand_in = SimpleNamespace(
            config=self.config, get_vision_position_ids=partial(model.get_vision_position_ids, None)
        )
        axes, _ = model.get_rope_index(stand_in, input_ids, self.token_types(input_ids), **grids)
        return torch.cat([torch.arange(input_ids.shape[1]).view(1, 1, -1), axes])

    def encode(self, body: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        # The model would run the tower twice, and so gather its weights twice, for images and videos.
        present = {kind: keys for kind, keys in INPUTS.items() if inputs.get(keys[0]) is not None}
        pixels = [inputs[key] for key, _ in present.values()]
        grids = [inputs[key] for _, key in present.values()]
        grid = torch.cat(grids)
        output = body.get_image_features(
            torch.cat(pixels) if len(pixels) > 1 else pixels[0],
            grid,
            return_dict=True,
            **({} if is_flash_attention_requested(self.vision) else self.boundaries(grid.cpu())),
        )
        shares = [slice(len(grids[0])), slice(len(grids[0]), None)]
        return {
            kind: self.select(output, lambda features, share=share: features[share])
            for kind, share in zip(present, shares, strict=False)
        }

    def encode_nothing(self, body: Any, device: torch.device) -> dict[str, Any]:
        inputs = {
            "pixel_values": torch.zeros(self.merge**2, self.patch_values, device=device),
            "image_grid_thw": torch.tensor([[1, self.merge, self.merge]]).to(device, non_blocking=True),
        }
        return {"image": self.select(self.encode(body, inputs)["image"], lambda features: [features[0][:0]])}

    def boundaries(self, grid: torch.Tensor) -> dict[str, Any]:
        """Where each image's patches end, and the longest. Left on the device, they are waited for in every block."""
        ends = get_vision_cu_seqlens(grid)
        return {"cu_seqlens": ends, "max_seqlen": int(ends.diff().max())}

    def frames(self, inputs: dict[str, Any]) -> list[Frame]:
        # The tower attends within one step of a video, and knows nothing of its time.
        by_place, types = {}, self.token_types(inputs["input_ids"])[0]
        for number, (pixels, grids) in enumerate(INPUTS.values(), start=1):
            sides = [(h, w) for steps, h, w in inputs[grids].tolist() for _ in range(steps)] if grids in inputs else []
            places, start = (types == number).nonzero(), 0
            for height, width in sides:
                patches = inputs[pixels][start : start + height * width]
                own = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, height, width]])}
                by_place[int(places[start // self.merge**2])] = Frame(height * width // self.merge**2, own)
                start += height * width
        return [by_place[place] for place in sorted(by_place)]

    def as_images(self, input_ids: torch.Tensor) -> torch.Tensor:
        return input_ids.masked_fill(input_ids == self.config.video_token_id, self.config.image_token_id)

    def work_per_patch(self) -> float:
        width = self.vision.embed_dim
        return self.vision.depth * width * ((4 + 2 * self.vision.mlp_ratio) * width + 2 * TYPICAL_PATCHES)

    def worst_case(self, data: DataConfig, tokens: int, ranks: int) -> dict[str, Any]:
        largest = data.max_pixels // self.factor**2 if data.max_pixels else room_for_media(data)
        if _expects_video(data):
            return self._worst_videos(data, tokens, largest)
        ids: list[int] = []
        grids = []
        size = math.prod(_sides(max(largest, 1)))
        # After this one, an image of full size begins just inside the first rank's share.
        first = int(0.99 * tokens / ranks) % size if ranks > 1 else 0
        while (count := min(first or size, tokens - len(ids) - 2)) > 0:
            (rows, columns), first = _sides(count), 0
            ids += [0] + [self.config.image_token_id] * (rows * columns)
            grids.append([1, rows * self.merge, columns * self.merge])
        return self._row(ids, tokens, grids, "image")

    def _worst_videos(self, data: DataConfig, tokens: int, largest: int) -> dict[str, Any]:
        """Videos of `max_frames`, whose frames are as large as the codec lets them be, and a shorter one at the end."""
        most = max(data.max_frames // self.vision.temporal_patch_size, 1)
        rows, columns = _sides(max(min(largest, room_for_media(data) // most, tokens - 2), 1))
        ids: list[int] = []
        grids = []
        while (steps := min(most, (tokens - len(ids) - 2) // (rows * columns))) > 0:
            ids += [0] + [self.config.video_token_id] * (steps * rows * columns)
            grids.append([steps, rows * self.merge, columns * self.merge])
        return self._row(ids, tokens, grids, "video")

    def _row(self, ids: list[int], tokens: int, grids: list[list[int]], kind: str) -> dict[str, Any]:
        input_ids = torch.tensor([ids + [0] * (tokens - len(ids))])
        inputs = {"input_ids": input_ids, "position_ids": torch.arange(tokens).repeat(4, 1, 1)}
        if grids:
            pixels = torch.zeros(sum(map(math.prod, grids)), self.patch_values)
            inputs |= dict(zip(INPUTS[kind], (pixels, torch.tensor(grids)), strict=True))
        return inputs

    # Video. `videos` is the video processor, whose limits are for one frame.

    def video_placeholder(self, processor: Any) -> str:
        return processor.video_token

    def video_text(self, token: str, grid: tuple[int, int, int], times: list[float]) -> str:
        return token * (math.prod(grid) // self.merge**2)

    def video_extras(self, seconds_per_step: list[float]) -> dict[str, Any]:
        return {}

    def tokens_between_frames(self, processor: Any) -> int:
        return 0

    def frame_limits(self, videos: Any, frames: int) -> tuple[int, int]:
        """The fewest and the most pixels in one frame of a video of `frames` frames."""
        return videos.size["shortest_edge"], videos.size["longest_edge"]

    def set_frame_limits(self, videos: Any, least: int, most: int, max_frames: int) -> None:
        videos.size = type(videos.size)(shortest_edge=least, longest_edge=most)
        videos.cap_pixels_per_frame = False
