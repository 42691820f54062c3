"""What a writer returns: its files, and where in them verification finds the model's layers."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.deploy.runtimes.runtime import KernelChoice, Tensors, WeightNames


class Tap(NamedTuple):
    """Where a runtime shows an activation, or the result of a layer.

    Attributes:
        output: the name of the output that holds it.
        zero_point: the code of zero, if that output holds codes and not values.
        scale: that of the codes, or the name of the output that holds their scales.
        columns: its part of the last axis, if the file computes several layers as one.
    """

    output: str
    zero_point: int | None = None
    scale: Tensor | str | float = 1.0
    columns: slice | None = None

    def read(self, outputs: Tensors) -> Tensor:
        found = outputs[self.output].float()
        if self.zero_point is not None:
            found = (found - self.zero_point) * (outputs[self.scale] if isinstance(self.scale, str) else self.scale)
        return found if self.columns is None else found[..., self.columns]


class TappedFile(NamedTuple):
    """A file that also returns what its layers compute. ``taps`` go by the indices of the frozen model's uses."""

    path: Path
    taps: dict[int, Tap]


class StoredWeight(NamedTuple):
    """A tensor that has to read back as it was meant.

    Attributes:
        values: yields what the model computes with, in pieces and in the order of the file.
        sites: the quantized ops that use it.
    """

    values: Callable[[], Iterable[Tensor]]
    sites: tuple[str, ...] = ()
    is_matrix: bool = True


@dataclass
class Written:
    """A model on disk. Only ``files`` and ``inputs`` are needed; each further field lets an export say or check more.

    Attributes:
        files: all in one folder, with the model's own last.
        inputs: each input's shape by name. A dynamic axis is a name.
        outputs: their names, if they are not the model's.
        types: by name, the type of each input that does not have the example's.
        forms: by name, what else a caller has to know of an input.
        scales: by name, the scale and the zero point of each input that is codes.
        folded_inputs: the inputs in uint8 whose normalization is an integer op.
        warnings: for the user, once the file has passed.
        notes: files that are published beside the model, and do not count in its size.
        projector: the one of those that holds the model's vision tower.
        violation: a node that breaks a rule of the runtime, and a sentence on that.
        output_keys: what the runtime calls the model's outputs, if it does not know their names.
        tapped: writes the copy of the file that shows its layers' results.
        shown_by: for a layer whose result goes straight into an activation, the index of that.
        weight_names: by the index of a layer, where its weight is, if the file keeps names.
        kernels: what the runtime will compute in float, if that shows only while the file is written.
    """

    files: list[Path]
    inputs: dict[str, tuple[int | str, ...]]
    _: KW_ONLY
    outputs: tuple[str, ...] | None = None
    types: dict[str, str] = field(default_factory=dict)
    forms: dict[str, str] = field(default_factory=dict)
    scales: dict[str, tuple[float, int]] = field(default_factory=dict)
    folded_inputs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[Path] = field(default_factory=list)
    projector: Path | None = None
    violation: tuple[str, str] | None = None
    output_keys: tuple[str, ...] | None = None
    tapped: Callable[[], TappedFile] | None = None
    shown_by: dict[int, int] = field(default_factory=dict)
    weight_names: dict[int, WeightNames] | None = None
    kernels: KernelChoice | None = None


@dataclass(kw_only=True)
class WrittenWeights(Written):
    """A language model on disk.

    Attributes:
        tokenizer: the one that it holds.
        longest_run: the most tokens that the runtime may be given to compare it with the model.
        stored: by name, the tensors that the runtime can read back.
        prompt_prefix: what a plain prompt has to start with, since the file's tokenizer does not add it.
        runtime_options: for the runtime's ``session``.
        untried: how the target's runtime may differ from what can be tried here.
        embedding_gain_type: the type to which the runtime rounds Gemma's factor on its embeddings while it is verified,
            if that is not the model's own.
    """

    tokenizer: Any
    longest_run: int
    stored: dict[str, StoredWeight] = field(default_factory=dict)
    prompt_prefix: str = ""
    runtime_options: dict[str, Any] = field(default_factory=dict)
    untried: tuple[str, ...] = ()
    embedding_gain_type: torch.dtype | None = None
