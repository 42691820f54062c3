"""Samples from a folder of images, and each image as its viewer shows it."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from qatkit.cli.reading.samples import Sample, warn
from qatkit.errors import QuantizationError
from qatkit.progress import track

MOST_PIXELS = 250_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".heic", ".heif",
}  # fmt: skip
_LARGE_SIDE = 2048  # A JPEG at least twice as large is decoded at a fraction of its size.
_MOST_NAMED = 20


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (e for e in entries if not e.name.startswith(".") and e.name not in ("__MACOSX", "@eaDir"))


def _is_image(entry: os.DirEntry[str]) -> bool:
    return os.path.splitext(entry.name)[1].lower() in _SUFFIXES and not entry.is_dir()


def _images(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A link may lead back up.
        for entry in _entries(folder):
            if _is_image(entry):
                yield Path(entry.path)
            elif entry.is_dir():
                yield from _images(Path(entry.path), above | {real})


def _unwrapped(folder: Path) -> Path:
    """Step into the one folder that unpacking an archive puts around the classes."""
    inner = []
    for entry in _entries(folder):
        inner += [Path(entry.path)] * entry.is_dir()
        if _is_image(entry) or len(inner) > 1:
            return folder
    return inner[0] if inner and not any(map(_is_image, _entries(inner[0]))) else folder


def read(folder: Path) -> Iterator[Sample]:
    """Yield the images at any depth. The first folder on the way to each is its label."""
    folder = _unwrapped(folder)
    for path in _images(folder):
        inside = path.relative_to(folder)
        yield Sample(path, inside.parts[0] if len(inside.parts) > 1 else None, inside.with_suffix("").as_posix())


def load(path: Path, mode: str, *, side: int = _LARGE_SIDE) -> Image.Image:
    """Return an image upright, with 8 bits in each channel of ``mode``, and with white behind what is transparent."""
    Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below what a phone takes.
    Image.init()
    try:
        if not path.is_file():
            raise OSError("it is not a regular file")
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as file:
            if file.width * file.height > MOST_PIXELS:
                raise ValueError(f"it has {file.width} × {file.height} pixels, and the limit is {MOST_PIXELS:,}")
            file.draft(None, (side, side))
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):
                image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except Image.UnidentifiedImageError as error:
        raise QuantizationError(f"{path}: it is damaged, or none of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Damaged files raise nearly anything from the decoders.
        raise QuantizationError(f"{path}: {error}") from error


def readable(samples: list[Sample]) -> list[Sample]:
    """Name and leave out the images that can't be decoded."""
    kept, skipped = [], 0
    for sample in track(samples, "Checking images"):
        try:
            assert isinstance(sample.content, Path)
            load(sample.content, "RGB", side=1)
            kept.append(sample)
        except QuantizationError as error:
            skipped += 1
            if skipped <= _MOST_NAMED:
                warn(f"skipping {error}")
    if skipped > _MOST_NAMED:
        warn(f"skipping {skipped - _MOST_NAMED:,} more images that can't be read")
    return kept
