"""Where each tensor of a GGUF file comes from. A row of the table and a template are both turned into this."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "plus_one": lambda values: values.float() + 1,
    "minus_exp": lambda values: -values.float().exp(),
}
"""What llama.cpp expects to have been done to the values of some tensors."""


class Part(NamedTuple):
    """Some rows of one of the model's tensors. The matrices of a stack of experts come one below another.

    Attributes:
        path: the tensor's, without the wrappers that PEFT has put around its layer.
        rows: their indices, or None for all in their order.
        turned: whether the model's tensor has them as columns.
    """

    path: str
    rows: Tensor | None = None
    turned: bool = False

    def of(self, tensor: Tensor, width: int) -> Tensor:
        """Return these rows of ``tensor``, each of ``width`` values."""
        matrix = (tensor.detach().mT if self.turned else tensor.detach()).reshape(-1, width)
        return matrix if self.rows is None else matrix[self.rows]


class Origin(NamedTuple):
    """One tensor of the file, which has the rows of its ``parts``, one below another.

    Attributes:
        shape: in PyTorch's order of axes.
        width: the length of a row. In a vector or a bias, each value is a row.
        columns: their order in the file, if that is not the model's.
        change: a key of ``CHANGES``.
        transposes: whether the file has each matrix of ``shape`` transposed.
    """

    name: str
    shape: tuple[int, ...]
    width: int
    parts: tuple[Part, ...]
    columns: Tensor | None = None
    change: str = "none"
    transposes: bool = False

    @property
    def kind(self) -> str:
        """Its name without the block and the suffix, such as "attn_q"."""
        return re.sub(r"^blk\.\d+\.|\.(weight|bias|scale)$", "", self.name)

    @property
    def rows(self) -> Tensor:
        """The indices of the rows of its only part, in those axes of ``shape`` that do not lie in a row."""
        (part,) = self.parts
        rows = torch.arange(math.prod(self.shape) // self.width, device="cpu") if part.rows is None else part.rows
        return rows.view(self.shape[:-1] if self.width > 1 else self.shape)

    def with_rows(self, rows: Tensor, kind: str = "") -> "Origin":
        """Return the tensor that has other ``rows`` of the same part, perhaps as another kind."""
        shape = (*rows.shape, self.width) if self.width > 1 else tuple(rows.shape)
        return self.as_kind(kind)._replace(shape=shape, parts=(self.parts[0]._replace(rows=rows.flatten()),))

    def as_kind(self, kind: str) -> "Origin":
        return self._replace(name=self.name.replace(self.kind, kind or self.kind))

    def keeps_blocks(self, span: int) -> bool:
        """Whether each ``span`` values along a row of the model are also a block of the file's row."""
        if self.transposes or self.change != "none" or self.width % span or self.shape[-1] != self.width:
            return False
        return self.columns is None or bool(
            (self.columns.view(-1, span) % span == self.columns.new_tensor(range(span))).all()
        )

    def changed(self, rows: Tensor) -> Tensor:
        """Return some of the model's rows as the file has them."""
        return CHANGES[self.change](rows if self.columns is None else rows[:, self.columns])

    def arranged(self, pieces: Sequence[Tensor]) -> Tensor:
        """Return the file's tensor, given the rows of each part."""
        rows = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        values = self.changed(rows).reshape(self.shape)
        return values.mT if self.transposes else values


class Layout(NamedTuple):
    """The tensors that a file takes from the model.

    Attributes:
        names: those of all tensors in the file that ``llama-quantize`` would see, which a template may have more of.
        keys: the file's sizes, each by the name of the ``GGUFWriter`` method that adds it, without "add_".
    """

    origins: Sequence[Origin]
    names: Sequence[str]
    keys: Mapping[str, Any]


def block_of(name: str) -> int:
    """Return the number of the block in a tensor's name or path, or -1 if it is in none."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else -1
