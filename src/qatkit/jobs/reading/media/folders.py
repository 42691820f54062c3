"""Which folders of a set of images, recordings or arrays are its classes, and which only hold them."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from qatkit.jobs.reading.columns import plain
from qatkit.jobs.reading.samples import Sample

PHONE_SUFFIXES = {".heic", ".heif", ".hif", ".avif"}
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", *PHONE_SUFFIXES
}  # fmt: skip
_SYSTEM = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_FILLER = r"(set|data|dataset|split|seg|images?|imgs?)?"
_SPLIT = re.compile(rf"{_FILLER}(train(ing|val)?|val(id(ation)?)?|dev|eval|test(ing)?|holdout){_FILLER}\d*")


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith(".") and entry.name not in _SYSTEM)


def files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A link may lead back up.
        for entry in _entries(folder):
            yield from files_in(Path(entry.path), above | {real}) if entry.is_dir() else [Path(entry.path)]


def has_any(folder: Path, suffixes: Collection[str], above: frozenset[Path] = frozenset()) -> bool:
    return any(path.suffix.lower() in suffixes for path in files_in(folder, above))


class ClassFolders:
    """A sample's label is the first folder on the way to it, below any wrappers and splits.

    Attributes:
        root: the folder inside those that unpacking an archive puts around the data.
        depths: for each split, how many folders lie between the root and its classes.
    """

    def __init__(self, folder: Path, classes: Sequence[Sequence[str]], suffixes: Collection[str] = SUFFIXES) -> None:
        self.folder, self.root, self.suffixes = folder, folder, suffixes
        self.classes = {plain(name) for names in classes for name in names}
        while len(inner := self._folders(self.root)) == 1 and self._is_wrapper(inner[0]):
            self.root = inner[0]
        self.depths = {split.name: self._depth(split) for split in inner} if self._are_splits(inner) else {}

    def sample(self, path: Path) -> Sample:
        inside = path.relative_to(self.root if path.is_relative_to(self.root) else self.folder)
        label = next(iter(inside.parts[self.depths.get(inside.parts[0], 0) : -1]), None)
        return Sample(path, label, inside.with_suffix("").as_posix())

    def _folders(self, parent: Path) -> list[Path]:
        """Return those that hold a sample. Others, such as one of annotations, say nothing of the layout."""
        above = frozenset(folder.resolve() for folder in (parent, *parent.parents))
        inner = (Path(entry.path) for entry in _entries(parent) if entry.is_dir())
        return [folder for folder in inner if has_any(folder, self.suffixes, above)]

    def _is_class(self, folder: Path) -> bool:
        return plain(folder.name) in self.classes

    def _is_wrapper(self, folder: Path) -> bool:
        inner = self._folders(folder)
        if self._is_class(folder):
            return any(map(self._is_class, inner))
        own = (Path(entry.name) for entry in _entries(folder) if not entry.is_dir())
        return len(inner) > 1 or not any(path.suffix.lower() in self.suffixes for path in own)

    def _are_splits(self, folders: list[Path]) -> bool:
        """The model's names settle it where they can, since "train" may be a class. Otherwise the shape does."""
        named = {folder: self._folders(folder) for folder in folders if _SPLIT.fullmatch(plain(folder.name))}
        others, nested = [f for f in folders if f not in named], [inner for inner in named.values() if inner]
        if len(nested) < 2 and any(map(self._is_class, others)):
            return False
        below = [inner for folder in others for inner in self._folders(folder)]
        if any(self._is_class(folder) for inner in (*nested, below) for folder in inner):
            return True
        if all(map(self._is_class, named)):
            return False
        return not others or any(len(named) > 1 or (len(inner) > len(others) and not below) for inner in nested)

    def _depth(self, split: Path) -> int:
        """A split that came in an archive of its own is there twice, as in train/train/cat."""
        inner = self._folders(split)
        return 1 + (len(inner) == 1 and inner[0].name in (split.name, "images") and not self._is_class(inner[0]))
