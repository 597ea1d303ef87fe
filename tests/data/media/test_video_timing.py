"""Frames are taken evenly in time from those that a player shows."""

import bisect
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

from hf_fsdp2_trainer.data.media import videos
from hf_fsdp2_trainer.data.types import BadRow, Media

STEADY = [n * 40 for n in range(120)]
SCREEN = [n * 40 for n in range(50)] + [2000 + n * 500 for n in range(40)]


def write(path, milliseconds, **options):
    """Frame n shows n in binary, as eight stripes."""
    with av.open(str(path), "w", options=options) as out:
        stream = out.add_stream("libx264", rate=25, options={"g": "30", "sc_threshold": "0", "qp": "1"})
        stream.width = stream.height = 32
        stream.thread_count = 1
        if path.suffix != ".avi":
            stream.codec_context.time_base = Fraction(1, 1000)
        for n, when in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(np.tile(255 * np.unpackbits(np.uint8(n)).repeat(4), (32, 1)), "gray")
            frame = VideoReformatter().reformat(frame, format="yuv420p", threads=1)
            frame.pts, frame.time_base = when, Fraction(1, 1000)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return path


def trimmed(source, milliseconds):
    """As `ffmpeg -ss -c copy` does it: an edit list hides the frames before the cut."""
    path = source.with_name("trimmed.mp4")
    with av.open(str(source)) as whole, av.open(str(path), "w") as out:
        stream = out.add_stream_from_template(whole.streams.video[0])
        for packet in whole.demux(video=0):
            if packet.size:
                shift = int(Fraction(milliseconds, 1000) / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                out.mux(packet)
    return path


@pytest.mark.parametrize("seek_beyond", [300, 5])
@pytest.mark.parametrize(
    ("name", "times", "start"),
    [
        *((name, STEADY, 0) for name in ("a.mp4", "a.mkv", "a.avi", "a.flv")),
        *((name, SCREEN, 0) for name in ("a.mp4", "a.mkv")),
        *(("a.mp4", times, start) for times in (STEADY, SCREEN) for start in (400, 1520)),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, list) else None,
)
def test_each_pick_is_the_frame_on_screen_at_its_time(name, times, start, seek_beyond, tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "_SEEK_BEYOND", seek_beyond)
    path = write(tmp_path / name, times)
    media = Media("video", str(trimmed(path, start) if start else path), "video x")
    clip = videos.probe(media, 2)
    assert clip.frames == sum(time >= start for time in times)
    assert clip.frames / clip.fps == pytest.approx((times[-1] - start) / 1000, abs=0.55)
    picks = np.linspace(0, clip.frames - 1, 9).round().astype(int).tolist()
    for pick, frame in zip(picks, videos.read(media, clip, picks), strict=True):
        shown = int(np.packbits(np.asarray(frame)[0, 2::4, 0] > 127)[0])
        wanted = start + 1000 * pick / clip.fps
        on_screen = bisect.bisect_right(times, wanted + 1e-3) - 1
        about_to_start = shown == on_screen + 1 and times[shown] - wanted < min(
            wanted - times[on_screen], 500 / clip.fps
        )
        assert shown == on_screen or (times is SCREEN and about_to_start)


def test_a_video_that_was_cut_short_is_still_damaged(tmp_path):
    whole = write(tmp_path / "a.mp4", SCREEN, movflags="faststart").read_bytes()
    media = Media("video", whole[: len(whole) * 5 // 6], "video x")
    with pytest.raises(BadRow, match="video x is damaged"):
        clip = videos.probe(media, 2)
        list(videos.read(media, clip, [0, clip.frames - 1]))
