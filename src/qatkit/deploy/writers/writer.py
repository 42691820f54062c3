"""The two kinds of writer. A graph writer takes a trace of the model, and a weight writer its tensors by name."""

import contextlib
import itertools
import math
import pkgutil
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.export import ExportedProgram

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.byte_inputs import ByteFolding, folds_bytes
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.deploy.writers.tracing import Lowering, trace
from qatkit.deploy.writers.written import Written, WrittenWeights
from qatkit.formats.format import Format, type_of
from qatkit.models.provenance import Provenance
from qatkit.support import files
from qatkit.support.errors import warn
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import Target


class Description(NamedTuple):
    """What a job has to say in a file's metadata: the model or its adapter and base, and texts by their keys."""

    sources: list[Provenance]
    texts: dict[str, str]


job_description: ContextVar[Description | None] = ContextVar("job_description", default=None)


class Writer:
    """Turns a frozen model into a file, and never runs one. A new format derives from one of the two subclasses.

    Attributes:
        resizes: whether it takes ``dynamic_shapes``, although its target's are static by default.
        transposes_bytes: whether its file takes a uint8 input that is channels-last in memory in the shape of that.
    """

    resizes = False
    transposes_bytes = False

    def write(self, frozen: FrozenModel, path: Path) -> Written:
        """For a target without a suffix, ``path`` is an empty folder."""
        raise NotImplementedError

    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        """Return what a file stores for ``count`` weights of an op of this kind, with so many ``scales``."""
        scale = 2 if format.short_scales and format.block_size else type_of(format).scale_dtype.itemsize
        grid = scale + (not format.symmetric) * format.bits / 8
        return math.ceil(count * format.bits / 8 + scales * grid)

    def graph_bytes(self, path: Path) -> int:
        """Return how many bytes of a file are not the values of tensors."""
        return 0


class GraphWriter(Writer):
    """Writes a file that holds the model's ops. A subclass defines ``write_trace``."""

    def write(self, frozen: FrozenModel, path: Path) -> Written:
        lowering = self.lowering(frozen)
        program = trace(frozen, lowering)
        if not folds_bytes(frozen):
            return self.write_trace(frozen, program, lowering, path)
        folding = ByteFolding(frozen, lowering.activation_at)
        written = self.write_trace(folding.frozen, *folding.fold(program, self.lowering), path)
        names = written.weight_names
        written.weight_names = names and {index: names[index] for index in names if index < len(frozen.uses)}
        written.folded_inputs = folding.folded
        return written

    def lowering(self, frozen: FrozenModel) -> Lowering:
        """Return the ops that stand for activations and weights in the trace. Raise if the format has none."""
        return Lowering(frozen)

    def write_trace(self, frozen: FrozenModel, program: ExportedProgram, lowering: Any, path: Path) -> Written:
        raise NotImplementedError


class WeightWriter(Writer):
    """Writes a language model for a runtime that knows its architecture. A subclass defines ``write_weights``.

    Nothing is traced, so the model is frozen in its own type and on its own device.

    Attributes:
        description: what messages call the file.
    """

    description: str

    def write(self, frozen: FrozenModel, path: Path) -> WrittenWeights:
        model = find_language_model(frozen.model, frozen.target.name)
        tokenizer = generating.fitting_tokenizer(model.module, frozen.tokenizer, self.description)
        if texts := generating.without_rows(model.module, tokenizer):
            warn(
                f"the model's embedding has no row for {', '.join(texts[:5])}{' and others' * (len(texts) > 5)}, so "
                "keep those out of prompts, or call model.resize_token_embeddings(len(tokenizer)) before prepare and "
                "train them"
            )
        layers = NamedLayers(frozen)
        if model.steps is not None:  # What comes after the pooling has files of its own.
            layers.left = {name: layer for name, layer in layers.left.items() if name.startswith(model.prefix)}
        return self.write_weights(layers, model, tokenizer, path)

    def write_weights(self, layers: NamedLayers, model: LanguageModel, tokenizer: Any, path: Path) -> WrittenWeights:
        raise NotImplementedError

    def most_other_bytes(self, model: nn.Module, quantized: list[Tensor], floats: list[Tensor]) -> int:
        """Return a bound on the bytes beside the blocks of the ``quantized`` weights: headers, card and ``floats``."""
        raise NotImplementedError

    def without_weights(self, model: LanguageModel, tokenizer: Any) -> contextlib.AbstractContextManager[Any]:
        """Return a context that gives a temporary file with only the tokenizer, or None if there can be none."""
        return contextlib.nullcontext()


def writer_of(target: Target) -> Writer:
    return pkgutil.resolve_name(target.writer) if isinstance(target.writer, str) else target.writer


@contextlib.contextmanager
def naming_a_full_disk(folder: Path, size: int = 0) -> Iterator[None]:
    """NumPy, safetensors and llama.cpp do not pass on why they could not write a file, so try again to see.

    ``size`` is that of a file which its library deletes when it fails.
    """
    try:
        yield
    except Exception:
        with (folder / "filler").open("wb") as file:
            file.writelines(itertools.repeat(bytes(1 << 16), size >> 16))
        files.require_room(folder)
        raise
