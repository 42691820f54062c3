"""What a runtime's folder has to offer: writing a frozen model as its file, and running that."""

import functools
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult
from qatkit.formats.format import Format, type_of
from qatkit.targets.target import Target


@dataclass
class Written:
    """A model on disk.

    Attributes:
        files: all in one folder, with the model's own last.
        inputs: each input's shape by name. A dynamic axis is a name.
        fault: a node that breaks a rule of the runtime, and a sentence on that.
        shown_by: for a layer whose result goes straight into an activation, the index of that.
        outputs: their names, if they are not the model's.
        types: by name, the type of each input that does not have the example's.
        forms: by name, what else a caller has to know of an input.
        warnings: for the user, once the file has passed.
        notes: small files that are published beside the model, and do not count in its size.
    """

    files: list[Path]
    inputs: dict[str, tuple[int | str, ...]]
    fault: tuple[str, str] | None = None
    shown_by: dict[int, int] = field(default_factory=dict)
    outputs: tuple[str, ...] | None = field(default=None, kw_only=True)
    types: dict[str, str] = field(default_factory=dict, kw_only=True)
    forms: dict[str, str] = field(default_factory=dict, kw_only=True)
    warnings: list[str] = field(default_factory=list, kw_only=True)
    notes: list[Path] = field(default_factory=list, kw_only=True)


class Outputs(NamedTuple):
    """What a runtime computed.

    Attributes:
        shipped: the outputs by name, with the runtime's default settings.
        probed: the same from the run that gave ``activations``.
        activations: the values of as many of the frozen model's activations, and of its layers' results, as the
            runtime can show, by index.
    """

    shipped: dict[str, Tensor]
    probed: dict[str, Tensor]
    activations: dict[int, Tensor]


class Writer:
    """A subclass has to define ``write`` and ``run``.

    Attributes:
        stand_in: the runtime that runs the file in place of the target's own, if one does.
        traces: whether the file holds a graph. If not, the model is frozen in its own type and on its own device, and
            the subclass defines ``judged`` in place of ``run``.
        resizes: whether it takes ``dynamic_shapes``, although its target's are static by default.
        slack: for a runtime whose kernels approximate, by how many 256ths of its range a result may be off. With 0 it
            may be off by one step, and only where rounding is close.
    """

    stand_in: str | None = None
    traces, resizes, slack = True, False, 0

    def require_runtime(self) -> None:
        """Raise if ``run`` lacks a package, before any work is done."""

    def check(self, model: nn.Module, tokenizer: Any) -> None:
        """Raise what follows from the model's config and its tokenizer (None for its own), before any work is done."""

    def write(self, frozen: FrozenModel, path: Path) -> Written:
        """For a target without a suffix, ``path`` is an empty folder."""
        raise NotImplementedError

    def run(self, frozen: FrozenModel, written: Any, inputs: dict[str, Tensor]) -> Outputs:
        raise NotImplementedError

    def runner(self, frozen: FrozenModel, written: Any) -> Callable[[dict[str, Tensor]], Outputs]:
        """Return ``run`` for one file. A runtime that is slow to load a file defines this in its place."""
        return functools.partial(self.run, frozen, written)

    def judged(self, result: ExportResult, frozen: FrozenModel, written: Any) -> ExportResult:
        """Return the result with its evidence, or raise ``VerificationError``."""
        raise NotImplementedError

    def runtime_name(self) -> str | None:
        """Return the name and version of what runs the file."""
        return None

    def probe(self, index: int, result: Tensor) -> Tensor:
        """In a trace, mark a layer's result so that ``run`` can show it."""
        return result

    def first_output(self, path: Path) -> Callable[[dict[str, Any]], Any]:
        """For ``qatkit quantize``: load a file once, and return the function from its inputs to its first output."""
        raise NotImplementedError

    def all_outputs(self, path: Path) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """Likewise, for all outputs by name."""
        raise NotImplementedError

    def tokens_per_second(self, path: Path, count: int) -> float | None:
        """For ``qatkit quantize``: time a language model's runtime on this machine, if it runs here."""
        return None

    def float_kernels(self, frozen: FrozenModel, written: Any) -> dict[int, str | None] | None:
        """Return for each layer why the runtime computes it in float, or None if it does not; None if it can't say."""
        return None

    def float_ops(self, written: Any) -> dict[str, int] | None:
        """Count the ops that the runtime computes in float between integer layers; None if it can't say."""
        return None

    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        """Return what a file stores for ``count`` weights of an op of this kind, with so many ``scales``."""
        grid = type_of(format).scale_dtype.itemsize + (not format.symmetric) * format.bits / 8
        return math.ceil(count * format.bits / 8 + scales * grid)

    def graph_bytes(self, path: Path) -> int:
        """Return how many bytes of a file are not the values of tensors."""
        return 0


def writer_of(target: Target) -> Writer:
    return pkgutil.resolve_name(target.writer) if isinstance(target.writer, str) else target.writer
