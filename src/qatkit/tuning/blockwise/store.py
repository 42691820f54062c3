"""The rounded weights of a run. They wait on disk until the run has shown that they are better."""

from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from qatkit import files
from qatkit.formats.blocks import BlockScales
from qatkit.quantizers.block_rounding import Rounded


class Store:
    """Holds each by the name of its weight, which ``paths`` lists."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.paths = folder, dict[str, Path]()

    def put(self, name: str, rounded: Rounded) -> None:
        parts = zip(("levels", *BlockScales._fields), (rounded.levels, *rounded.scales), strict=True)
        self.write(name, {part: tensor.cpu().contiguous() for part, tensor in parts if tensor is not None})

    def get(self, name: str) -> Rounded:
        tensors = self.read(name)
        return Rounded(tensors.pop("levels"), BlockScales(**tensors))

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        path = self.paths.get(name, self.folder / str(len(self.paths)))
        with files.writing(f"to the temporary folder {self.folder.parent}, which TMPDIR sets"):
            path.write_bytes(save(tensors))
        self.paths[name] = path

    def read(self, name: str) -> dict[str, Tensor]:
        return load(self.paths[name].read_bytes())
