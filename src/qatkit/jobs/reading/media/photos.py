"""Samples from a folder of images, and each image as its viewer shows it."""

import contextlib
import importlib
import mimetypes
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qatkit.jobs.reading.media import folders, skipping
from qatkit.jobs.reading.samples import Sample
from qatkit.support.errors import QuantizationError

MOST_PIXELS = 250_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
_OTHER_SUFFIXES = {
    ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".jxl", ".jp2", ".j2k", ".svg",
    ".psd", ".tga", ".exr", ".hdr", ".dcm", ".ico", ".pcx", ".qoi",
}  # fmt: skip
_DECODERS = {"HEIF": "to read HEIC, run pip install pillow-heif", "AVIF": "to read AVIF, run pip install -U pillow"}
_LARGE_SIDE = 2048  # A JPEG at least twice as large is decoded at a fraction of its size.


@cache
def _formats() -> list[str]:
    """Return those that have a decoder here."""
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    return [name for name in _FORMATS if name in Image.registered_extensions().values()]


def _missing_decoder(path: Path) -> str | None:
    """Say how to get a phone's photo read. Its start tells its format, since apps convert photos and keep the name."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(32)
        kind = "AVIF" if b"avif" in start or b"avis" in start else "HEIF"
        if start[4:8] == b"ftyp" and kind not in _formats():
            return _DECODERS[kind]
    return None


def _advice(path: Path) -> str | None:
    """Say what to do about an image that is passed over. Return None for any other file."""
    suffix = path.suffix.lower()
    if suffix in folders.SUFFIXES:
        return _missing_decoder(path) if suffix in folders.PHONE_SUFFIXES and path.is_file() else None
    kind = mimetypes.guess_type(f"a{suffix}")[0]
    if suffix in _OTHER_SUFFIXES or (kind or "").startswith("image/"):
        return f"convert {suffix} to JPEG or PNG"
    if kind is None and path.is_file():
        with contextlib.suppress(Exception), Image.open(path, formats=_formats()) as image:
            return f"end the names in .{str(image.format).lower()}"
    return None


def read(folder: Path, classes: Sequence[Sequence[str]] = ()) -> Iterator[Sample]:
    """Yield the images at any depth, and warn of those that are passed over. ``classes`` are the model's."""
    paths = skipping.in_known_formats(folder, folders.files_in(folder), folders.SUFFIXES, _advice, "image")
    return map(folders.ClassFolders(folder, classes).sample, paths)


def _eight_bit(image: Image.Image, kind: str | None, white: int | None) -> Image.Image:
    """A PNG's greys fill their 16 bits. A TIFF holds a sensor's values as they are, so there the values decide."""
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    bits = (16,) if kind != "TIFF" else (1, 8, 10, 12, 14, 16) if image.mode == "F" else (8, 10, 12, 14, 16)
    own = next((2**count - 1 for count in bits if pixels.max() < 2**count - 0.5), int(pixels.max()))
    image = Image.fromarray((pixels * (255 / max(own, white or 0))).round().clip(0, 255).astype(np.uint8))
    image.info["white"] = own if kind == "TIFF" else 0
    return image


def load(path: Path, mode: str, *, side: int = _LARGE_SIDE, white: int | None = None) -> Image.Image:
    """Return an image upright, with 8 bits in each channel of ``mode``, and with white behind what is transparent."""
    Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below what a phone takes.
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_formats()) as file:
            if file.width * file.height > MOST_PIXELS:
                raise ValueError(f"it has {file.width} × {file.height} pixels, and the limit is {MOST_PIXELS:,}")
            file.draft(None, (side, side))
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):
                image = _eight_bit(image, file.format, white)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except Image.UnidentifiedImageError as error:
        advice = _missing_decoder(path) or f"it is damaged, or none of {', '.join(_formats())}"
        raise QuantizationError(f"{path}: {advice}") from error
    except MemoryError:
        raise
    except Exception as error:  # Damaged files raise nearly anything from the decoders.
        raise QuantizationError(f"{path}: {error}") from error


def readable(samples: list[Sample]) -> list[Sample]:
    """Leave out the damaged images. All get one white, so that a dark one stays dark."""
    whites = {0}
    kept = skipping.undamaged(samples, lambda path: whites.add(load(path, "RGB", side=1).info.get("white", 0)), "image")
    return [sample._replace(white=max(whites) or None) for sample in kept]
