import base64
import io
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from hf_fsdp2_trainer.data.media import images, urls, videos
from hf_fsdp2_trainer.data.media.resolve import resolve
from hf_fsdp2_trainer.data.types import BadRow, Media
from tests.ranks import Ranks
from tests.tiny_vision import picture, write_video


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def seen(source):
    image = images.load(source, "image x")
    assert image.mode == "RGB"
    assert images.size_of(source, "image x") == image.size
    return np.asarray(image).astype(int)


PNG = saved(picture())


def test_every_way_to_give_an_image(tmp_path):
    (tmp_path / "second").mkdir()
    path = tmp_path / "second" / "a b.png"
    path.write_bytes(PNG)
    text = base64.b64encode(PNG).decode()
    values = [
        "a b.png",
        path,
        str(path),
        path.as_uri(),
        f"file://{path}",
        text,
        text.rstrip("="),
        base64.encodebytes(PNG).decode(),
        f"data:image/png;base64,{text}",
        {"url": f"data:image/png;base64,{text}"},
        PNG,
        {"bytes": PNG, "path": "gone.png"},
        {"bytes": None, "path": "a b.png"},
        picture(),
        np.asarray(picture()),
    ]
    for value in values:
        media = resolve(value, "image", [tmp_path, path.parent], tmp_path)
        assert (seen(media.source) == np.asarray(picture())).all()
        assert len(media.name) < 200


def test_the_first_folder_wins(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.png").write_bytes(PNG)
    assert resolve("x.png", "image", [tmp_path / "b", tmp_path / "a"], tmp_path).source == f"{tmp_path}/b/x.png"


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        ("gone.png", "image", "image gone.png is not there .looked in"),
        ("pictures/without/any/ending/0123456789", "image", "is not there"),
        ("videos/without/any/ending/012345678901", "video", "is not there"),
        ("a\0b", "image", "is not there"),
        ("file://[", "image", "is not there"),
        ("s3://bucket/a.png", "image", "only http and https"),
        ("data:image/png;base64,@@@", "image", "not valid base64"),
        (None, "image", "has nothing"),
        (7, "image", "type int"),
        ([], "video", "empty"),
    ],
)
def test_what_is_no_image(tmp_path, value, kind, message):
    with pytest.raises(BadRow, match=message):
        resolve(value, kind, [tmp_path], tmp_path)


def test_modes_come_out_as_a_person_sees_them():
    ramp = np.tile(np.arange(0, 256, 8, dtype=np.uint8), (8, 1))
    grey = Image.fromarray(ramp)
    deep = ramp.astype(np.uint16) * 257
    for source in [
        saved(grey),
        saved(grey.convert("P")),
        saved(grey.convert("CMYK"), "TIFF"),
        saved(Image.fromarray(deep)),
        saved(Image.fromarray(deep), "TIFF"),
        saved(Image.frombytes("I;16B", grey.size, deep.astype(">u2").tobytes()), "TIFF"),
        saved(Image.fromarray(deep), "PPM"),
        saved(Image.fromarray(ramp / np.float32(255)), "TIFF"),
        images.encode(Image.fromarray(deep), "x"),
    ]:
        assert (seen(source) == ramp[..., None]).all()
    assert abs(seen(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")) - [255, 0, 0]).max() <= 2
    assert (seen(saved(Image.fromarray(ramp > 99), "TIFF", compression="group4"))[..., 0] == (ramp > 99) * 255).all()


def test_what_is_transparent_is_white():
    for source in [
        saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))),
        saved(Image.new("LA", (4, 4), (0, 0))),
        saved(Image.new("P", (4, 4), 0), transparency=0),
        saved(Image.new("P", (4, 4), 0), "GIF", transparency=0),
        saved(Image.new("RGB", (4, 4), (1, 2, 3)), transparency=(1, 2, 3)),
        saved(Image.new("I;16", (4, 4), 9), transparency=9),
    ]:
        assert (seen(source) == 255).all()
    assert (seen(saved(Image.new("RGBA", (4, 4), (255, 0, 0, 128)))) == [255, 127, 127]).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_images_are_turned_upright_once(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        source = saved(picture(), kind, exif=exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(source))))
        assert upright.shape[:2] == ((84, 56) if orientation > 4 else (56, 84))
        assert (seen(source) == upright).all()
        assert (seen(images.encode(Image.open(io.BytesIO(source)), "x")) == upright).all()


def test_odd_exif_data_changes_nothing_between_header_and_pixels():
    exif = Image.Exif()
    exif[0x0112] = 6
    source = saved(picture(), exif=exif)
    start, end = source.index(b"eXIf") - 4, source.index(b"IDAT") - 4
    late = source[:start] + source[end:-12] + source[start:end] + source[-12:]
    for odd in (late, saved(picture(), exif=b"Exif\0\0broken")):
        assert (seen(odd) == np.asarray(picture())).all()
    mine = Image.open(io.BytesIO(source))
    assert seen(images.encode(mine, "x")).shape[:2] == (84, 56) and mine.size == (84, 56)


def test_the_header_shows_what_is_wrong():
    for source, message in [
        (b"", "empty"),
        (b"<html>", "damaged"),
        (saved(picture(), "PDF"), "is a PDF"),
        (saved(picture(), "TIFF", save_all=True, append_images=[picture()]), "TIFF of 2 pages"),
        (b"P5 13000 13000 255 ", "13000 x 13000 pixels, above the limit of 150,000,000"),
        (b"P5 90000 90000 255 ", "above the limit of 150,000,000"),
        ("/no/such/file.png", "can't be read"),
    ]:
        with pytest.raises(BadRow, match=f"^image x .*{message}"):
            images.size_of(source, "image x")


def test_a_cut_file_passes_the_header_and_fails_at_decoding():
    assert images.size_of(PNG[:-400], "image x") == (84, 56)
    with pytest.raises(BadRow, match="image x is damaged"):
        images.load(PNG[:-400], "image x")


@given(st.sampled_from(["PNG", "JPEG", "TIFF", "GIF", "WEBP"]), st.integers(0, 300), st.binary(max_size=3))
def test_a_damaged_file_is_an_image_or_a_bad_row(kind, at, noise):
    source = saved(picture(24, 16), kind)
    try:
        seen(source[:at] + noise + source[at + len(noise) :])
    except BadRow as error:
        assert str(error).startswith("image x")


def shade(width, height, index):
    return Image.new("RGB", (width, height), (index % 25 * 10,) * 3)


@pytest.mark.parametrize(
    ("name", "codec", "frames"), [("a.mp4", "mpeg4", 1000), ("a.mp4", "h264", 1000), ("a.mkv", "mpeg4", 30)]
)
def test_the_frames_asked_for_come_back(tmp_path, name, codec, frames):
    path = write_video(tmp_path / name, frames, fps=25, size=(32, 16), codec=codec, draw=shade)
    picks = [0, 7, 7, frames * 2 // 3, frames - 1]
    for media in (resolve(value, "video", [], tmp_path) for value in (path, path.read_bytes())):
        clip = videos.probe(media, 2)
        assert clip == videos.Clip(frames, 25, (32, 16))
        shades = [round(np.asarray(frame).mean() / 10) for frame in videos.read(media, clip, picks)]
        assert shades == [pick % 25 for pick in picks]


def test_a_forked_worker_decodes_after_its_parent_has(tmp_path):
    media = resolve(write_video(tmp_path / "a.mp4"), "video", [], tmp_path)
    with av.open(media.source) as container:
        wanted = next(container.decode(video=0)).to_image().tobytes()
    worker = Ranks(0, lambda: next(videos.read(media, videos.probe(media, 2), [0])).tobytes())
    assert worker.results(timeout=60) == [wanted]


def test_a_video_filmed_on_its_side_is_turned(tmp_path):
    frame = Image.new("RGB", (64, 32))
    frame.paste("white", (32, 0, 64, 32))
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=4, width=64, height=32)
        stream.set_display_rotation(90)  # anticlockwise, so the right half goes to the top
        container.mux([*stream.encode(av.VideoFrame.from_image(frame)), *stream.encode()])
    media = resolve("a.mp4", "video", [tmp_path], tmp_path)
    clip = videos.probe(media, 2)
    (shown,) = videos.read(media, clip, [0])
    assert shown.size == clip.size == (32, 64)
    assert shown.getpixel((16, 8))[0] > 240 > 15 > shown.getpixel((16, 56))[0]


def test_bad_videos(tmp_path):
    whole = write_video(tmp_path / "a.avi", 40).read_bytes()
    playlist = b"ffconcat version 1.0\nfile a.avi\n"
    for source in (b"", b"not a video", PNG, playlist):
        with pytest.raises(BadRow, match=r"^video x"):
            videos.probe(Media("video", source, "video x"), 2)
    cut = Media("video", whole[: len(whole) // 2], "video x")
    clip = videos.probe(cut, 2)
    with pytest.raises(BadRow, match=r"^video x is damaged"):
        list(videos.read(cut, clip, [0, 39]))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hits = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = self.path.partition("?")[0]
            hits[page] += 1
            self.send_response(404 if page == "/gone" else 200)
            if page in ("/stated", "/cut"):
                self.send_header("Content-Length", str(10**9 if page == "/stated" else len(PNG) + 9))
            if page == "/page":
                self.send_header("Content-Type", "text/html")
            self.end_headers()
            try:
                self.wfile.write(PNG)
                while page in ("/endless", "/trickle"):
                    self.wfile.write(bytes(2**16 if page == "/endless" else 1))
                    time.sleep(0.01)
                if page == "/silent":
                    self.rfile.read(1)
            except OSError:
                pass

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{httpd.server_port}", hits
        httpd.shutdown()


def test_a_url_is_fetched_once(server, tmp_path):
    host, hits = server
    first, second = (resolve(f"http://{host}/a.png", "image", [], tmp_path) for _ in range(2))
    assert first == second
    assert hits == {"/a.png": 1}
    assert (seen(first.source) == np.asarray(picture())).all()


def test_a_damaged_download_is_fetched_again(server, tmp_path, capsys):
    path = urls.fetch(f"http://{server[0]}/a.png", "image", tmp_path)
    path.write_bytes(PNG[:-400])
    assert urls.fetch(f"http://{server[0]}/a.png", "image", tmp_path).read_bytes() == PNG
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("gone", "answered 404"),
        ("page", "a web page"),
        ("stated", "larger than"),
        ("endless", "larger than"),
        ("cut", "request failed"),
        ("trickle", "more than 0.3 seconds"),
        ("silent", "silent for 0.3 seconds"),
    ],
)
def test_a_failed_fetch_leaves_nothing_and_tells_no_secret(server, tmp_path, monkeypatch, page, message):
    monkeypatch.setitem(urls.MAX_BYTES, "image", 2**17)
    if page == "trickle":
        monkeypatch.setitem(urls.MAX_SECONDS, "image", 0.3)
    if page == "silent":
        monkeypatch.setattr(urls, "MAX_SILENCE", 0.3)
    with pytest.raises(BadRow, match=message) as caught:
        resolve(f"http://me:secret@{server[0]}/{page}?key=secret", "image", [], tmp_path)
    assert "secret" not in str(caught.value)
    assert not list((tmp_path / "urls").iterdir())
