"""Images and videos for the Qwen families, sized and sampled by `qwen-vl-utils`."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from qwen_vl_utils.vision_process import MAX_RATIO, smart_nframes, smart_resize
from torchvision.transforms import functional as transforms

from ...data.media import images, videos
from ...data.types import BadRow, Media, MediaKind
from ...recipe.data_config import DataConfig
from ...runtime import console
from ...runtime.errors import UserError
from .base import CHANGED, room_for_media
from .qwen2_vl import Qwen2VL


class QwenCodec:
    def __init__(self, family: Qwen2VL, processor: Any, data: DataConfig) -> None:
        self.family = family
        self.fps = data.video_fps
        self.step: int = family.vision.temporal_patch_size
        self.max_frames = data.max_frames // self.step * self.step
        if not self.max_frames:
            raise UserError(f"data.max_frames must be at least {self.step}: the model reads frames in pairs.")
        self.video_token, video = processor.video_token, family.video_placeholder(processor)
        self.placeholders: dict[MediaKind, str] = {"image": processor.image_token, "video": video}
        self._limit_images(processor.image_processor, data)
        self._limit_videos(processor, data)
        self.images = copy.deepcopy(processor.image_processor)
        self.videos = copy.deepcopy(processor.video_processor)
        self.image_limits = self.images.size["shortest_edge"], self.images.size["longest_edge"]
        limits = [self.image_limits, *(family.frame_limits(self.videos, n) for n in (2, self.max_frames))]
        shape = (family.config.model_type, family.factor, family.merge, self.step)
        self.fingerprint = repr((shape, limits, float(self.fps), self.max_frames, self.placeholders))

    def _limit_images(self, processor: Any, data: DataConfig) -> None:
        token = self.family.factor**2
        if data.max_pixels and data.max_pixels < token:
            raise UserError(f"data.max_pixels is {data.max_pixels}, and one token covers {token} pixels. Raise it.")
        own = processor.size["longest_edge"]
        most = data.max_pixels or min(own, max(room_for_media(data), 1) * token)
        if data.min_pixels and data.min_pixels > most:
            raise UserError(
                f"data.min_pixels is {data.min_pixels:,}, but an image may have only {most:,} pixels.\n"
                "Lower it, or set data.max_pixels and a data.max_length that holds such an image."
            )
        if most < own and not data.max_pixels:
            console.say(
                f"max_pixels is lowered from {own:,} to {most:,} ({most // token:,} tokens), so that one "
                f"image and its text fit data.max_length ({data.max_length:,})."
            )
        least = data.min_pixels or min(processor.size["shortest_edge"], most)
        processor.size = type(processor.size)(shortest_edge=least, longest_edge=most)

    def _limit_videos(self, processor: Any, data: DataConfig) -> None:
        family, video, token = self.family, processor.video_processor, self.family.factor**2
        least, own = family.frame_limits(video, self.max_frames)
        room = room_for_media(data) // (self.max_frames // self.step) - family.tokens_between_frames(processor)
        most = max(min(room, (data.max_pixels or own) // token), 1) * token
        family.set_frame_limits(video, min(data.min_pixels or least, most), most, self.max_frames)
        video.fps, video.max_frames = self.fps, self.max_frames

    def expand(self, media: Media) -> tuple[str, int]:
        patch = self.family.vision.patch_size
        if media.kind == "image":
            height, width = self._fit(media, images.size_of(media.files[0], media.name), self.image_limits)
            patches = height * width // patch**2
            return self.placeholders["image"] * (patches // self.family.merge**2), patches
        clip, picks, (height, width) = self._sample(media)
        grid = (len(picks) // self.step, height // patch, width // patch)
        times = [pick / clip.fps for pick in picks]
        return self.family.video_text(self.video_token, grid, times), math.prod(grid)

    def decode(self, input_ids: np.ndarray, media: Sequence[Media]) -> dict[str, Any]:
        ids = torch.tensor(input_ids, dtype=torch.long)[None]
        decoded: dict[str, Any] = {}
        if pictures := [self._picture(one) for one in media if one.kind == "image"]:
            decoded |= self.images(pictures, do_resize=False, return_tensors="pt")
        if clips := [self._frames(one) for one in media if one.kind == "video"]:
            frames, seconds = zip(*clips, strict=True)
            options = {"do_resize": False, "do_sample_frames": False, "input_data_format": "channels_first"}
            decoded |= self.videos(list(frames), return_tensors="pt", **options)
            decoded |= self.family.video_extras(list(seconds))
        types = self.family.token_types(ids)
        for number, key in enumerate(self.family.pixel_keys, start=1):
            if len(decoded.get(key, ())) != (types == number).sum() * self.family.merge**2:
                raise BadRow(f"{', '.join(one.name for one in media) or 'this row'}: {CHANGED}")
        grids = {key: value for key, value in decoded.items() if key not in self.family.pixel_keys}
        return {**decoded, "mm_token_type_ids": types, "position_ids": self.family.positions(ids, grids)}

    def collate(self, decoded: Sequence[dict[str, Any]], *, packed: bool) -> dict[str, Any]:
        if not packed:
            return {key: value for key, value in decoded[0].items() if key != "position_ids"}
        inputs = {"position_ids": torch.cat([one["position_ids"] for one in decoded], dim=-1)}
        for key in (*self.family.pixel_keys, "image_grid_thw", "video_grid_thw"):
            if pieces := [one[key] for one in decoded if key in one]:
                inputs[key] = torch.cat(pieces)
        return inputs

    def _fit(self, media: Media, size: tuple[int, int], limits: tuple[int, int]) -> tuple[int, int]:
        """The height and width that the model sees, from the file's width and height."""
        width, height = size
        if max(size) > MAX_RATIO * min(size):
            raise BadRow(
                f"{media.name} is {width} x {height} pixels, and Qwen takes nothing that is over {MAX_RATIO} "
                "times as long as it is wide."
            )
        factor = self.family.factor
        height, width = smart_resize(height, width, factor, *limits)
        # The short side of a thin strip can be rounded down to nothing.
        return max(height, factor), max(width, factor)

    def _picture(self, media: Media) -> Any:
        picture = images.load(media.files[0], media.name)
        height, width = self._fit(media, picture.size, self.image_limits)
        return picture.resize((width, height))

    def _sample(self, media: Media) -> tuple[videos.Clip, list[int], tuple[int, int]]:
        """A video's header, the frames to take from it, and their size for the model."""
        clip = videos.probe(media, self.fps)
        count = min(clip.frames, self.max_frames)
        if not isinstance(media.source, tuple) and clip.frames >= self.step:
            # Asking for more frames a second than there are only makes the library log a warning.
            asked = {"fps": min(self.fps, clip.fps), "max_frames": self.max_frames}
            count = smart_nframes(asked, clip.frames, clip.fps)
        picks = torch.linspace(0, clip.frames - 1, count).round().long().tolist()
        picks += picks[-1:] * (-len(picks) % self.step)
        return clip, picks, self._fit(media, clip.size, self.family.frame_limits(self.videos, len(picks)))

    def _frames(self, media: Media) -> tuple[torch.Tensor, float]:
        """A video's frames, and the seconds from one pair of them to the next."""
        clip, picks, size = self._sample(media)
        bicubic = transforms.InterpolationMode.BICUBIC
        frames = [
            transforms.resize(transforms.pil_to_tensor(frame), list(size), bicubic)
            for frame in videos.read(media, clip, picks)
        ]
        return torch.stack(frames), self.step / (min(len(picks), clip.frames) / clip.frames * clip.fps)
