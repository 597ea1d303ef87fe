"""Qwen3-VL: features from several depths of the tower, and a time stamp before each pair of frames."""

from statistics import fmean
from typing import Any

from .qwen2_vl import TYPICAL_PATCHES, Qwen2VL

_START, _END = "<|vision_start|>", "<|vision_end|>"


class Qwen3VL(Qwen2VL):
    def select(self, output: Any, pick: Any) -> Any:
        deepstack = [pick(features) for features in output.deepstack_features]
        return type(output)(pooler_output=pick(output.pooler_output), deepstack_features=deepstack)

    def work_per_patch(self) -> float:
        width = self.vision.hidden_size
        return self.vision.depth * width * (4 * width + 2 * self.vision.intermediate_size + 2 * TYPICAL_PATCHES)

    def video_placeholder(self, processor: Any) -> str:
        # Each pair of frames brings its own start and end, so the template's go too.
        return _START + processor.video_token + _END

    def video_text(self, token: str, grid: tuple[int, int, int], times: list[float]) -> str:
        step = self.vision.temporal_patch_size
        picture = _START + token * (grid[1] * grid[2] // self.merge**2) + _END
        return "".join(f"<{fmean(times[at : at + step]):.1f} seconds>{picture}" for at in range(0, len(times), step))

    def tokens_between_frames(self, processor: Any) -> int:
        return len(processor.tokenizer.tokenize(f"<1000.0 seconds>{_START}{_END}"))

    # This family's video processor has limits for all frames together, and a cap for one.

    def frame_limits(self, videos: Any, frames: int) -> tuple[int, int]:
        most = videos.size["longest_edge"] // frames
        if videos.cap_pixels_per_frame:
            most = min(most, videos.max_video_tokens * self.factor**2)
        return min(videos.size["shortest_edge"] // frames, most), most

    def set_frame_limits(self, videos: Any, least: int, most: int, max_frames: int) -> None:
        # The processor lifts its cap to a little over `shortest_edge`.
        shortest = min(least * max_frames, int(most / 1.05))
        videos.size = type(videos.size)(shortest_edge=shortest, longest_edge=most * max_frames)
        videos.cap_pixels_per_frame = True
        videos.max_video_tokens = most // self.factor**2
