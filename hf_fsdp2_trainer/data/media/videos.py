"""Video files, read with PyAV. Only the frames that are asked for are kept.

The readers in `qwen-vl-utils` can't give a video's length without decoding it, and its default one needs
`torchvision.io.read_video`, which torchvision no longer has.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from ..types import BadRow, Media
from . import images

# Containers that hold their own frames. FFmpeg also knows playlists, which name other files and URLs.
_CONTAINERS = "mov,matroska,avi,gif,apng,mpeg,mpegts,flv,ogg,asf"
# Past this many frames, going to the nearest key frame is quicker than decoding all in between.
_SEEK_BEYOND = 300
# Headers often promise a frame or two more than can be decoded.
_SHORTFALL = 3


@dataclass(frozen=True)
class Clip:
    frames: int
    fps: float
    size: tuple[int, int]
    """Width and height, upright."""


def probe(media: Media, fps_of_lists: float) -> Clip:
    """Reads the header, and the first frame, which alone tells which way is up."""
    if isinstance(media.source, tuple):
        sizes = [images.size_of(frame, _frame_name(media, at)) for at, frame in enumerate(media.source)]
        return Clip(len(sizes), fps_of_lists, sizes[0])
    with _opened(media) as (container, stream):
        images.check_size((stream.width, stream.height), media.name)
        fps = stream.average_rate or stream.guessed_rate
        frames = stream.frames
        first = next(container.decode(stream), None)
        if first is None or not fps:
            raise BadRow(f"{media.name} has no frames.")
        size = (first.height, first.width) if first.rotation % 180 == 90 else (first.width, first.height)
    if not frames:  # Matroska and WebM don't state it
        with _opened(media) as (container, stream):
            frames = sum(packet.size > 0 for packet in container.demux(stream))
    return Clip(frames, float(fps), size)


def read(media: Media, clip: Clip, picks: Sequence[int]) -> Iterator[Image.Image]:
    """The frames with these numbers, which never go down."""
    if isinstance(media.source, tuple):
        for pick in picks:
            yield images.load(media.source[pick], _frame_name(media, pick))
        return
    # PyAV's shared converter keeps threads, and a forked loader worker would wait for them for ever.
    converter = VideoReformatter()
    with _opened(media) as (container, stream):
        start, tick = stream.start_time or 0, float(stream.time_base)
        decoder, frame, at = container.decode(stream), None, -1
        for pick in picks:
            sought = pick - at > _SEEK_BEYOND
            if sought:
                container.seek(start + int(pick / clip.fps / tick), stream=stream)
                decoder = container.decode(stream)
            while at < pick and (following := next(decoder, None)) is not None:
                frame, at = following, at + 1
                if sought and frame.pts is not None:
                    at = round((frame.pts - start) * tick * clip.fps)
            if frame is None or pick - at > max(_SHORTFALL, clip.frames // 100):
                raise BadRow(f"{media.name} is damaged: it ends after {at + 1} of its {clip.frames} frames.")
            colours = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield Image.fromarray(colours).rotate(frame.rotation, expand=True)


def _frame_name(media: Media, index: int) -> str:
    return f"frame {index + 1} of {media.name}"


@contextmanager
def _opened(media: Media) -> Iterator[tuple[Any, Any]]:
    assert not isinstance(media.source, tuple)
    with images.open_source(media.source, media.name) as file:
        try:
            options = {"format_whitelist": _CONTAINERS}
            with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
                if not container.streams.video:
                    raise BadRow(f"{media.name} has no picture in it.")
                container.streams.video[0].thread_count = 1
                yield container, container.streams.video[0]
        except (av.FFmpegError, OSError) as error:
            raise BadRow(f"{media.name} is damaged, or is not a video: {error.strerror}.") from None
