"""The rounded weights of a run. They wait on disk until the run has shown that they are better."""

import contextlib
import os
import tempfile
from collections import defaultdict
from typing import IO

from safetensors.torch import load, save
from torch import Tensor

from qatkit.formats.blocks import BlockScales
from qatkit.quantizers.scale_search import Rounded
from qatkit.support import files

_PARTS = ("levels", "units", "multipliers")  # Checkpoints store these names. The second is the super-blocks' scales.
_FILES = 32  # Few enough for any limit on open files, and enough to keep each far smaller than the model.


class RoundedStore(contextlib.ExitStack):
    """Holds each by the name of its weight. Its files have no names, so they go however the process ends.

    Attributes:
        places: by name, the file, the offset and the size.
    """

    def __init__(self) -> None:
        super().__init__()
        self.places, self._files = dict[str, tuple[IO[bytes], int, int]](), list[IO[bytes]]()

    def put(self, name: str, rounded: Rounded) -> None:
        parts = zip(_PARTS, (rounded.levels, *rounded.scales), strict=True)
        self._write(name, {part: tensor.cpu().contiguous() for part, tensor in parts if tensor is not None})

    def get(self, name: str) -> Rounded:
        tensors = self._read(name)
        levels, *scales = (tensors[part] for part in _PARTS if part in tensors)
        return Rounded(levels, BlockScales(*scales))

    def state(self) -> dict[str, Tensor]:
        """Return all the tensors under keys of the form "name/part", which the command's checkpoints store."""
        return {f"{name}/{part}": tensor for name in self.places for part, tensor in self._read(name).items()}

    def load(self, state: dict[str, Tensor]) -> None:
        by_name = defaultdict[str, dict[str, Tensor]](dict)
        for key, tensor in state.items():
            name, _, part = key.rpartition("/")
            by_name[name][part] = tensor
        for name, tensors in by_name.items():
            self._write(name, tensors)

    def _write(self, name: str, tensors: dict[str, Tensor]) -> None:
        with files.writing(f"to the temporary folder {tempfile.gettempdir()}, which TMPDIR sets"):
            if len(self._files) < _FILES:
                self._files.append(tempfile.TemporaryFile())  # noqa: SIM115
                self.callback(_close, self._files[-1])
            file = self._files[len(self.places) % len(self._files)]
            place = file, file.seek(0, os.SEEK_END), file.write(save(tensors))
            file.flush()
        self.places[name] = place

    def _read(self, name: str) -> dict[str, Tensor]:
        file, offset, size = self.places[name]
        file.seek(offset)
        return load(file.read(size))


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # It tries again to write what the disk has refused.
        file.close()
