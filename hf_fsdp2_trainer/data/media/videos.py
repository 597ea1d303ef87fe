"""Video files, read with PyAV. Only the frames that are asked for are kept.

The readers in `qwen-vl-utils` can't give a video's length without decoding it, and its default one needs
`torchvision.io.read_video`, which torchvision no longer has.
"""

import itertools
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
    """The mean, where frames are not evenly spaced."""
    size: tuple[int, int]
    """Width and height, upright."""


def probe(media: Media, fps_of_lists: float) -> Clip:
    """Decodes the first frame, which alone tells which way is up."""
    if isinstance(media.source, tuple):
        sizes = [images.size_of(frame, _frame_name(media, at)) for at, frame in enumerate(media.source)]
        return Clip(len(sizes), fps_of_lists, sizes[0])
    with _opened(media) as (container, stream):
        images.check_size((stream.width, stream.height), media.name)
        frames, fps = stream.frames, stream.average_rate or stream.guessed_rate
        # An MP4's header also counts the frames that an edit list hides. Matroska's and WebM's count none.
        listed = list(stream.index_entries) if "mp4" in container.format.name else []
        is_plain = not listed or (len(listed) == frames and _is_steady(listed))
        first = next(container.decode(stream), None)
        if first is None or not fps:
            raise BadRow(f"{media.name} has no frames.")
        size = (first.height, first.width) if first.rotation % 180 == 90 else (first.width, first.height)
        if frames and is_plain:
            return Clip(frames, float(fps), size)
    return Clip(*_count_frames(media, float(fps), len(listed)), size)


def _is_steady(entries: list[Any]) -> bool:
    """No frame is hidden, and none lasts much longer than another."""
    steps = [after.timestamp - before.timestamp for before, after in itertools.pairwise(entries)] or [0]
    return max(steps) <= 2 * min(steps) and not any(entry.is_discard for entry in entries)


def _count_frames(media: Media, stated_fps: float, listed: int) -> tuple[int, float]:
    """The frames that are shown and their mean rate. Reads the whole file, and decodes nothing."""
    with _opened(media) as (container, stream):
        tick = float(stream.time_base)
        packets = [(one.pts, one.duration or 0, one.is_discard) for one in container.demux(stream) if one.size]
    if listed - len(packets) > max(_SHORTFALL, listed // 100):
        raise BadRow(f"{media.name} is damaged: it ends after {len(packets)} of its {listed} frames.")
    shown = [(start, duration) for start, duration, hidden in packets if not hidden]
    starts = {start for start, _ in shown} - {None}
    if len(starts) < max(len(shown), 2):  # Some have no time of their own.
        return len(shown), stated_fps
    seconds = (sum(max(shown)) - min(starts)) * tick
    return len(shown), stated_fps if abs(seconds * stated_fps - len(shown)) < 1.5 else len(shown) / seconds


def read(media: Media, clip: Clip, picks: Sequence[int]) -> Iterator[Image.Image]:
    """For each pick, the frame that is on screen after `pick / clip.fps` seconds. Picks never go down."""
    if isinstance(media.source, tuple):
        for pick in picks:
            yield images.load(media.source[pick], _frame_name(media, pick))
        return
    # PyAV's shared converter keeps threads, and a forked loader worker would wait for them for ever.
    converter = VideoReformatter()
    with _opened(media) as (container, stream):
        per_tick = float(stream.time_base) * clip.fps  # Times are counted in mean frames, as picks are.
        decoder = _timed_frames(container, stream, per_tick)
        coming = next(decoder, None)
        origin, frame = coming or (0.0, None)
        at = origin
        for wanted in (origin + pick for pick in picks):
            if coming and wanted - coming[0] > _SEEK_BEYOND:
                for lead in (0, 4, 32, 256):  # Seeking goes by the time of decoding, and can land too late.
                    container.seek(int(max(wanted - lead, origin) / per_tick), stream=stream)
                    decoder = _timed_frames(container, stream, per_tick)
                    if (landed := next(decoder, None)) and landed[0] <= wanted:
                        break
                at, frame = landed or (at, frame)
                coming = next(decoder, None)
            # Time stamps are rounded, so a frame that is about to start counts if it is the nearer one.
            while coming and coming[0] - wanted <= max(min(wanted - at, 0.5), 0):
                (at, frame), coming = coming, next(decoder, None)
            missing = wanted - at - (frame.duration or 0) * per_tick if frame else 0
            if frame is None or (coming is None and missing >= max(_SHORTFALL, clip.frames // 100)):
                raise BadRow(
                    f"{media.name} is damaged: it ends after {at - origin + 1:.0f} of its {clip.frames} frames."
                )
            colours = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield Image.fromarray(colours).rotate(frame.rotation, expand=True)


def _timed_frames(container: Any, stream: Any, per_tick: float) -> Iterator[tuple[float, Any]]:
    """A frame with no time, or one that goes back, as in files that were joined, follows the one before."""
    last, shift = None, 0.0
    for frame in container.decode(stream):
        stamp = frame.dts if container.format.name == "avi" else frame.pts  # AVI stores no time of showing.
        time = (stamp or 0) * per_tick + shift
        if last is not None and time <= last:
            shift += 0 if stamp is None else last + 1 - time
            time = last + 1
        yield (last := time), frame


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
