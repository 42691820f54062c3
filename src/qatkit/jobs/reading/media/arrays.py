"""Samples from NumPy's files: the rows of a ``.npy`` or ``.npz`` file, or a folder with a ``.npy`` file for each.

A file is mapped and not read, so its size does not matter. Nothing is ever unpickled.
"""

import contextlib
import hashlib
import math
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from qatkit.jobs.reading.columns import plain, quoted
from qatkit.jobs.reading.media import folders, skipping, sounds
from qatkit.jobs.reading.samples import Sample
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError, explained, warn

NO_CLASS = "values"
"""The label of a sample whose target is no class, as in a regression."""
_INPUTS = re.compile(r"(x|data|input|feature|feat|image|img|mfcc|spectrogram|sample|arr0)s?")
_LABELS = re.compile(r"(y|label|target|arr1)s?")
_SPLIT = re.compile(r"(?i:train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval)(?![a-w])")
_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip member's, with the lengths of the two fields that follow it.
_PIECE = 1 << 24


class Stored:
    """An array in a file. Only its header is read until its ``values`` are needed."""

    def __init__(self, path: Path, member: zipfile.ZipInfo | None = None) -> None:
        self.path, self.member = path, member
        self.name = f"{path}, {member.filename.removesuffix('.npy')!r}" if member else str(path)
        with self._opened() as file:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            (self.shape, self.is_fortran, self.dtype), self.start = header(file), file.tell()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with (
            explained(f"{self.name} is damaged, or is no array that numpy.save wrote"),
            zipfile.ZipFile(self.path).open(self.member) if self.member else self.path.open("rb") as file,
        ):
            yield file

    def require(self, kinds: str) -> None:
        """``kinds`` are NumPy's letters for the types that will do."""
        if self.dtype.hasobject:
            raise QuantizationError(
                f"{self.name} holds pickled objects, which are not loaded since that can run code; save an array of "
                "numbers, with samples padded to one shape, and labels as numbers or with astype(str)"
            )
        if self.dtype.kind not in kinds or not math.prod(self.shape):
            raise QuantizationError(f"{self.name} is {self.dtype} {list(self.shape)}, and must hold real numbers")

    @property
    def loaded_type(self) -> Any:
        return np.float32 if self.dtype.kind == "f" else self.dtype.newbyteorder("=")

    @cached_property
    def values(self) -> np.ndarray:
        """A compressed array is unpacked to the disk."""
        start, order = self.start, "F" if self.is_fortran else "C"
        form: dict[str, Any] = {"dtype": self.dtype, "shape": self.shape, "order": order}
        with self._opened() as file:
            if self.member and self.member.compress_type != zipfile.ZIP_STORED:
                unpacked, end = scratch.zeros([self.member.file_size], torch.uint8).numpy(), 0
                while piece := file.read(_PIECE):
                    unpacked[end : (end := end + len(piece))] = np.frombuffer(piece, np.uint8)
                return np.ndarray(**form, buffer=unpacked[:end], offset=start)
            if self.member:
                fields = np.fromfile(self.path, np.uint8, _LOCAL_HEADER.size, offset=self.member.header_offset)
                start += self.member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(fields.tobytes()))
            return np.memmap(self.path, mode="r", offset=start, **form)


class Table(NamedTuple):
    """Arrays whose first axes count the same samples. The inputs are by the names of forward's arguments."""

    inputs: dict[str, Stored]
    labels: Stored | None = None
    is_test: bool = False


class Wanted(NamedTuple):
    """What to take from an ``.npz`` file: forward's ``arguments``, of which so many are ``required``, and a label."""

    arguments: Sequence[str] = ("input",)
    required: int = 1
    label: str | None = None


class Row(NamedTuple):
    """One sample: a row of some arrays or, without a ``place``, the whole of one."""

    inputs: dict[str, Stored]
    place: int | None = None

    def shapes(self) -> list[list[int]]:
        return [list(array.shape[self.place is not None :]) for array in self.inputs.values()]

    def load(self) -> dict[str, np.ndarray]:
        """Return copies, each in its array's ``loaded_type``."""
        found = {}
        for name, array in self.inputs.items():
            # A mapping would keep each file of a folder open.
            with explained(f"{array.name} is damaged"), np.errstate(over="ignore"):
                values = np.load(array.path) if self.place is None else array.values[self.place]
                found[name] = np.array(values, array.loaded_type)
        return found

    def blank(self) -> dict[str, np.ndarray]:
        """Return arrays like those of ``load``, without reading the file."""
        pairs = zip(self.inputs.items(), self.shapes(), strict=True)
        return {name: np.ones(shape, array.loaded_type) for (name, array), shape in pairs}

    @property
    def is_image(self) -> bool:
        """Whether it is bytes, with channels first, last or not at all."""
        (array, *others), shape = self.inputs.values(), self.shapes()[0]
        has_channels = len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3})
        return not others and array.dtype == np.uint8 and (len(shape) == 2 or has_channels)

    @property
    def image_size(self) -> tuple[int, int]:
        shape = self.shapes()[0]
        height, width = shape[:2] if shape[2:] in ([], [1], [3]) else shape[1:]
        return width, height

    def image(self, mode: str) -> Image.Image:
        pixels = np.atleast_3d(*self.load().values())
        pixels = pixels if pixels.shape[2] in (1, 3) else pixels.transpose(1, 2, 0)
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert(mode)


def holds(path: Path | None) -> bool:
    """Whether some data is arrays. Beside images or recordings, they are taken to be made from those."""
    if path is not None and path.is_dir():
        return not folders.has_any(path, {*folders.SUFFIXES, *sounds.SUFFIXES}) and folders.has_any(path, {".npy"})
    return path is not None and path.suffix.lower() in (".npy", ".npz")


def has_test_split(path: Path | None, wanted: Wanted) -> bool:
    """Whether an archive has samples to score beside those to train on."""
    return path is not None and path.suffix.lower() == ".npz" and table(path, wanted, test=True).is_test


def read(path: Path, wanted: Wanted, classes: Sequence[Sequence[str]] = (), *, test: bool = False) -> Iterator[Sample]:
    """With ``test``, take a file's split for testing, if it has one."""
    if path.is_dir():
        layout = folders.ClassFolders(path, classes, {".npy"})
        for file in folders.files_in(path):
            if file.suffix.lower() == ".npy":
                yield layout.sample(file)
        return
    inputs, labels, _ = table(path, wanted, test=test)
    for place in range(next(iter(inputs.values())).shape[0]):
        yield Sample(Row(inputs, place), _label(labels.values[place]) if labels else None, str(place))


def row_of(content: Any, wanted: Wanted) -> Row:
    """Return a sample's content as a row. That of a folder's sample is only a path at first."""
    if isinstance(content, Row):
        return content
    (array := Stored(content)).require("biuf")
    return Row({wanted.arguments[0]: array})


def readable(samples: list[Sample], wanted: Wanted, path: Path) -> list[Sample]:
    """Leave out what is damaged or not finite. The others are known by their values, so that copies stay together."""
    samples, kept = skipping.undamaged(samples, lambda content: row_of(content, wanted).load(), "array"), []
    for sample in samples:
        row = row_of(sample.content, wanted)
        values = row.load().values()
        if all(np.isfinite(x).all() for x in values):
            digest = hashlib.blake2b(b"".join(x.tobytes() for x in values), digest_size=16)
            kept.append(sample._replace(content=row, identity=digest.hexdigest()))
    if not kept:
        raise QuantizationError(f"{path} holds no sample that is readable, and has no NaN or infinity")
    if len(kept) < len(samples):
        warn(f"{path}: skipping {len(samples) - len(kept):,} of {len(samples):,} samples with a NaN or an infinity")
    return kept


def table(path: Path, wanted: Wanted, *, test: bool = False) -> Table:
    with explained(f"{path} is damaged, or is no archive that numpy.savez wrote", (zipfile.BadZipFile,)):
        found = _chosen(path, wanted, test) if path.suffix.lower() == ".npz" else None
    found = found or Table({wanted.arguments[0]: Stored(path)})
    arrays = [*found.inputs.values(), *filter(None, [found.labels])]
    for array in arrays:
        array.require("biufUS" if array is found.labels else "biuf")
    if len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].shape:
        shapes = " and ".join(f"{array.name} has the shape {list(array.shape)}" for array in arrays)
        raise QuantizationError(f"{shapes}; the first axis must count the samples")
    return found


def _chosen(path: Path, wanted: Wanted, test: bool) -> Table:
    """Find the inputs and the labels among the keys of an archive."""
    with zipfile.ZipFile(path) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")}
    splits = defaultdict[str, dict[str, str]](dict)  # By split, the keys by what else their names say.
    for key in members:
        split = None if key in wanted.arguments else _SPLIT.search(key)
        splits[split[0].lower()[:3] if split else ""][plain(key.replace(split[0], "") if split else key)] = key
    order = (*("tes", "val", "dev", "eva") * test, "tra", "", "val", "dev", "eva", "tes")
    split_name = next((name for name in order if any(map(_INPUTS.fullmatch, splits[name]))), None)
    split_name = next((name for name in order if splits[name]), "") if split_name is None else split_name
    keys, known = splits[split_name], quoted([*members], most=12) or "no array"
    inputs = {name: keys.pop(plain(name)) for name in wanted.arguments if plain(name) in keys}
    labels = [key for name, key in keys.items() if _LABELS.fullmatch(name)]
    if wanted.label and not (labels := [key for name, key in keys.items() if name == _without_split(wanted.label)]):
        raise QuantizationError(f"--label-column: {path} has no {wanted.label!r} beside its inputs; it has {known}")
    others = {name: key for name, key in keys.items() if key not in labels}
    usual = [key for name, key in others.items() if _INPUTS.fullmatch(name)] or [*others.values()]
    if len(usual) == 1 and "arr2" not in others:
        inputs = {wanted.arguments[0]: usual[0]} | inputs
    needed = wanted.arguments[: wanted.required]
    if not inputs.keys() >= {*needed} or len(labels) > 1:
        raise QuantizationError(
            f"{path} has {known}, and it is not clear which to take; save the input under the name of forward's "
            f"argument, {quoted(needed)}, and any labels as 'labels', or name those by --label-column"
        )
    stored = {name: Stored(path, members[key]) for name, key in inputs.items()}
    has_both = split_name not in ("tra", "") and bool(splits["tra"])
    return Table(stored, Stored(path, members[labels[0]]) if labels else None, has_both)


def _without_split(key: str) -> str:
    return plain(_SPLIT.sub("", key))


def _label(target: Any) -> str | None:
    if target.size > 1:
        is_one_hot = target.ndim == 1 and target.dtype.kind not in "US" and target.min() >= 0
        return str(target.argmax()) if is_one_hot and abs(target.sum() - 1) < 0.01 else NO_CLASS
    if isinstance(value := target.item(), str | bytes):
        return (value.decode(errors="replace") if isinstance(value, bytes) else value).strip() or None
    return None if math.isnan(value) else str(int(value)) if float(value).is_integer() else NO_CLASS
