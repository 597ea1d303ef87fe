"""Qwen2.5-VL: attention in windows, and video positions that follow the clock."""

from typing import Any

import torch
from transformers.vision_utils import get_vision_window_index

from .qwen2_vl import TYPICAL_PATCHES, Qwen2VL


class Qwen25VL(Qwen2VL):
    def boundaries(self, grid: torch.Tensor) -> dict[str, Any]:
        order, ends = get_vision_window_index(grid, self.merge, self.vision.window_size, self.vision.patch_size)
        windows = {"window_index": order, "cu_window_seqlens": ends, "max_window_seqlen": int(ends.diff().max())}
        return super().boundaries(grid) | windows

    def work_per_patch(self) -> float:
        vision, width = self.vision, self.vision.hidden_size
        attention = len(vision.fullatt_block_indexes) * 2 * TYPICAL_PATCHES
        return width * (vision.depth * (4 * width + 3 * vision.intermediate_size) + attention)

    def video_extras(self, seconds_per_step: list[float]) -> dict[str, Any]:
        return {"second_per_grid_ts": torch.tensor(seconds_per_step)}
