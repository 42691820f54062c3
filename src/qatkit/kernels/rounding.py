"""What GPTQ hands to its inner loop, which each device has in its own form: a matrix at work, and some of its tiles."""

from typing import NamedTuple

from torch import Tensor

from qatkit.kernels.grid import Levels


class Search(NamedTuple):
    """How a block's scale and shift are chosen.

    Attributes:
        limits: the least and the greatest code, then the same of a multiplier.
        shifts: whether blocks have a shift.
        signs: whether a scale may be negative.
        mantissa: how many of float16's ten bits a scale may use.
    """

    limits: tuple[int, int, int, int] = (0, 0, 0, 0)
    shifts: bool = False
    signs: bool = False
    mantissa: int = 0


class Work(NamedTuple):
    """A matrix in the order in which it is rounded. The inner loop changes its tiles in place.

    Its shape is ``[groups, side, items, width]``. A group has its own input Hessian. An item is a block of the output
    Hessian, with ``side`` rows, and depends on no other. All tensors are contiguous, and float32 but for ``pruned``.

    Attributes:
        weights: with any feedback, each is replaced by its error, which is the weight less its rounded value.
        own: what the errors of a row's earlier weights ask of each. Its own error is added. None without feedback.
        codes: at first, with ``outputs``, what the errors of earlier rows ask of each weight.
        pruned: bytes that mark the weights that get the level nearest to zero.
        step: of a fixed grid. Like the least and the greatest code after it, it may have a width of one.
        scales: ``[groups, side, items, blocks, 2]``, for each block's scale and shift, if they are searched.
        super_scales: likewise, what they must be multiples of. Without them both are float16.
        costs: of a squared error, ``[groups, width]``.
        inputs: the unit upper triangles by which an error spreads along its row, ``[groups, width, width]``.
        outputs: those by which ``own`` spreads to later rows, ``[groups, items, side, side]``.
        tries: ``[2, candidates]``: scales in units of a block's signed peak or, with shifts, of its range; and shifts
            from its low end, in units of its range.
        block: how many weights of a row are taken at a time.
    """

    weights: Tensor
    own: Tensor | None
    codes: Tensor
    pruned: Tensor | None
    step: Tensor | None
    lowest: Tensor | None
    highest: Tensor | None
    scales: Tensor | None
    super_scales: Tensor | None
    costs: Tensor
    inputs: Tensor | None
    outputs: Tensor | None
    tries: Tensor | None
    levels: Levels
    block: int
    search: Search

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:-3]

    def check(self) -> None:
        """The loops check no bounds, and trust these shapes."""
        groups, side, items, width = whole = self.weights.shape
        allowed = [[whole]] * 4 + [[whole, (*whole[:3], 1)]] * 3 + [[(*whole[:3], width / self.block, 2)]] * 2
        allowed += [[(groups, width)], [(groups, width, width)], [(groups, items, side, side)]]
        for tensor, shapes in zip(self.tensors(), allowed, strict=False):
            assert tensor is None or (tuple(tensor.shape) in shapes and tensor.device == self.weights.device)
            assert tensor is None or tensor.is_contiguous()

    def tile(self, down: slice, across: slice) -> "Work":
        """Return one tile as a work of its own, made of views that need not be contiguous."""
        blocks = slice(across.start // self.block, across.stop // self.block)
        places = dict.fromkeys(self._fields[:7], (slice(None), down, slice(None), across))
        places |= dict.fromkeys(("scales", "super_scales"), (slice(None), down, slice(None), blocks))
        views = {"costs": self.costs[:, across]}
        for name, place in places.items():
            if (tensor := getattr(self, name)) is not None:
                views[name] = tensor[:, down] if tensor.shape[3] == 1 else tensor[place]
        if self.inputs is not None:
            views["inputs"] = self.inputs[:, across, across]
        if self.outputs is not None:
            views["outputs"] = self.outputs[..., down, down]
        return self._replace(**views)  # type: ignore[arg-type]


class Wave(NamedTuple):
    """Tiles that do not depend on each other. Each is one to the right of the last and, if there is room, one up."""

    top: int
    left: int
    tiles: int
    height: int
    width: int

    def places(self) -> list[tuple[slice, slice]]:
        """Return the rows and the columns of each tile."""
        corners = [(max(self.top - tile * self.height, 0), self.left + tile * self.width) for tile in range(self.tiles)]
        return [(slice(top, top + self.height), slice(left, left + self.width)) for top, left in corners]
