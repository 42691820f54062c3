"""Finished work on disk, as named groups of tensors. In a folder it outlasts the process, and another takes it up."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self
from urllib.parse import quote

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from qatkit.support import files, scratch
from qatkit.support.collectives import from_all_ranks, this_rank
from qatkit.support.errors import explained

Tensors = dict[str, Tensor]


class Store:
    """A group is written whole or not at all, and is read by mapping it. Without a folder, its file has no name."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self.prefix, self.branch_prefix, self._unnamed = folder, "", "", dict[str, Tensors]()

    def part(self, name: str) -> Self:
        """Return the same store, in which all names get this one before them."""
        inner = copy.copy(self)
        inner.prefix = f"{self.prefix}{name}-"
        return inner

    def branch(self, prefix: str) -> Self:
        """Return the part of a whole store for one of several quantized versions of a model."""
        inner = copy.copy(self)
        inner.prefix = inner.branch_prefix = prefix
        return inner

    @property
    def shared(self) -> Self:
        """The same part outside any branch, for what the float model gives, which all versions can use."""
        outer = copy.copy(self)
        outer.prefix, outer.branch_prefix = self.prefix.removeprefix(self.branch_prefix), ""
        return outer

    @property
    def own(self) -> Self:
        """The part that belongs to this rank alone. Ranks may share a folder."""
        return self.part(f"rank{this_rank()}")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._unnamed if self.folder is None else self._path(name).exists()

    def put(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        if self.folder is None:
            self._unnamed[self.prefix + name] = scratch.copies(tensors)
            return
        with files.writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        files.write_tensors(plain, {"format": "pt"}, self._path(name))

    def get(self, name: str) -> Tensors:
        if self.folder is None:
            return self._unnamed[self.prefix + name]
        with explained(f"{self._path(name)} is damaged; delete the checkpoint to start afresh", (SafetensorError,)):
            return load_file(self._path(name))

    def drop(self, name: str) -> None:
        self._unnamed.pop(self.prefix + name, None)
        if self.folder is not None:
            with contextlib.suppress(OSError):  # Windows deletes no file that is still mapped.
                self._path(name).unlink()

    def once(self, name: str, make: Callable[[], Mapping[str, Tensor]]) -> Tensors:
        """Return this rank's group, which ``make`` gives unless every rank has it already. All ranks call this."""
        own = self.own
        if not all(from_all_ranks(name in own)):
            own.put(name, make())
        return own.get(name)

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{quote(self.prefix + name, safe='')}.safetensors"
