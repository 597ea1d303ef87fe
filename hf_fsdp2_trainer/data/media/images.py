"""Image files, as a person sees them: upright, 8-bit RGB, on white."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from ..types import BadRow

MAX_PIXELS = 150_000_000
"""In a file, before it is scaled down. An A0 sheet at 300 dpi has 139 million."""

# Pillow knows more, but hands some of them to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


def size_of(source: str | bytes, name: str) -> tuple[int, int]:
    """The width and height that `load` will give, from the header alone."""
    with _opened(source, name) as image:
        return (image.height, image.width) if _lies_on_its_side(image) else image.size


def load(source: str | bytes, name: str) -> Image.Image:
    with _opened(source, name) as image:
        return _as_seen(image)


def encode(image: Image.Image | np.ndarray, name: str) -> bytes:
    """A file, without loss, from an image in memory."""
    file = io.BytesIO()
    with _blamed_on(name):
        picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        check_size(picture.size, name)
        _as_seen(picture.copy()).save(file, "PNG", compress_level=1)
    return file.getvalue()


def open_source(source: str | bytes, name: str) -> BinaryIO:
    try:
        return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")
    except OSError as error:
        raise BadRow(f"{name} can't be read: {error.strerror}.") from None


def check_size(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise BadRow(f"{name} is {size[0]} x {size[1]} pixels, above the limit of {MAX_PIXELS:,}. Scale it down.")


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # Pillow's limit is below ours, and its notes on odd metadata name no file.
            warnings.simplefilter("ignore")
            yield
    except (BadRow, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadRow(f"{name} is above the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"{name} is damaged, or is in none of the formats {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise BadRow(f"{name} is damaged: {str(error).rstrip('.')}.") from None


@contextmanager
def _opened(source: str | bytes, name: str) -> Iterator[Image.Image]:
    with open_source(source, name) as file, _blamed_on(name):
        start = file.read(5)
        if not start:
            raise BadRow(f"{name} is an empty file.")
        if start == b"%PDF-":
            raise BadRow(f"{name} is a PDF. Render each page to an image, with pdftoppm for example.")
        file.seek(0)
        Image.init()
        with Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN]) as image:
            check_size(image.size, name)
            if image.format == "TIFF" and (pages := _pages(image)) > 1:
                raise BadRow(f"{name} is a TIFF of {pages} pages. Save each page as an image of its own.")
            yield image


def _pages(tiff: Any) -> int:
    pages = 0
    for index in reversed(range(tiff.n_frames)):
        tiff.seek(index)
        pages += not tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1  # the bit marks a thumbnail
    return pages


def _lies_on_its_side(image: Image.Image) -> bool:
    with suppress(Exception):  # viewers ignore broken metadata too
        # A PNG's own method would decode the whole file to look for a late EXIF block. Pillow turns TIFFs itself.
        return image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return False


def _as_seen(image: Image.Image) -> Image.Image:
    _lies_on_its_side(image)  # Pillow keeps the EXIF data that it reads first, so this agrees with `size_of`.
    image.load()
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns nearly all of a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image).astype(np.float32), posinf=0)
    white = 65535.0
    if not image.mode.startswith("I;16"):
        # 32-bit samples have no fixed range: take the smallest usual one that holds them.
        top = float(values.max())
        white = next((usual for usual in (1.0, 255.0, 65535.0) if top <= usual), top)
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
