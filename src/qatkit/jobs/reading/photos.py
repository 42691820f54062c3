"""Samples from a folder of images, and each image as its viewer shows it."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qatkit.errors import QuantizationError
from qatkit.jobs.reading.samples import Sample, warn
from qatkit.progress import track

MOST_PIXELS = 250_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif",
    ".heic", ".heif",
}  # fmt: skip
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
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

    def some_folders(parent: Path) -> list[Path]:
        filled = (Path(e.path) for e in _entries(parent) if e.is_dir() and any(_entries(Path(e.path))))
        return list(itertools.islice(filled, 2))

    inner = some_folders(folder)
    if len(inner) != 1:
        return folder
    return inner[0] if len(some_folders(inner[0])) > 1 or not any(map(_is_image, _entries(inner[0]))) else folder


def read(folder: Path) -> Iterator[Sample]:
    """Yield the images at any depth. The first folder on the way to each, below any split, is its label."""
    root = _unwrapped(folder)
    # Beside other folders, "train" is a class.
    depth = int(all(entry.name.casefold() in _SPLITS for entry in _entries(root) if entry.is_dir()))
    for path in _images(folder):
        inside = path.relative_to(root if path.is_relative_to(root) else folder)
        label = next(iter(inside.parts[depth:-1]), None)
        yield Sample(path, label, inside.with_suffix("").as_posix())


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit greys by their type. Wider types imply no range, so there the values decide."""
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((white for white in whites if pixels.max() <= white), pixels.max())
    return Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))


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
            if image.mode.startswith(("I", "F")):
                image = _eight_bit(image)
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
