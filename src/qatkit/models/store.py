"""The rounded weights of a run. They wait on disk until the run has shown that they are better."""

import contextlib
import os
import tempfile
from typing import IO

from safetensors.torch import load, save
from torch import Tensor

from qatkit.formats.blocks import BlockScales
from qatkit.quantizers.scale_search import Rounded
from qatkit.support import files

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
        parts = zip(("levels", *BlockScales._fields), (rounded.levels, *rounded.scales), strict=True)
        self.write(name, {part: tensor.cpu().contiguous() for part, tensor in parts if tensor is not None})

    def get(self, name: str) -> Rounded:
        tensors = self.read(name)
        return Rounded(tensors.pop("levels"), BlockScales(**tensors))

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        with files.writing(f"to the temporary folder {tempfile.gettempdir()}, which TMPDIR sets"):
            if len(self._files) < _FILES:
                self._files.append(tempfile.TemporaryFile())  # noqa: SIM115
                self.callback(_close, self._files[-1])
            file = self._files[len(self.places) % len(self._files)]
            place = file, file.seek(0, os.SEEK_END), file.write(save(tensors))
            file.flush()
        self.places[name] = place

    def read(self, name: str) -> dict[str, Tensor]:
        file, offset, size = self.places[name]
        file.seek(offset)
        return load(file.read(size))


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # It tries again to write what the disk has refused.
        file.close()
