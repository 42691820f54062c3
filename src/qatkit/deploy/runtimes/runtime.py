"""What a runtime offers: it takes a file and inputs, and gives outputs. It never sees the model that the file is of."""

import importlib.metadata
import pkgutil
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qatkit.deploy.quiet import silenced
from qatkit.support.errors import QuantizationError, import_extra
from qatkit.targets.target import Target

TIMED_SECONDS = 2.0
"""A language model is timed for about so long at most, or else for a few tokens."""

Tensors = dict[str, Tensor]
Session = Callable[[Tensors], Tensors]
"""A loaded file: the function from its inputs to its outputs, which are in the file's order."""


class WeightNames(NamedTuple):
    """The initializer that holds a weight's codes, and the value that holds it dequantized."""

    codes: str
    values: str


class KernelChoice(NamedTuple):
    """What a runtime computes in float.

    Attributes:
        float_ops: how many of each op.
        float_weights: the keys of the weights that reach no integer kernel.
        unnamed_layers: for a runtime that keeps no names, how many of ``float_ops`` are layers with weights.
    """

    float_ops: dict[str, int]
    float_weights: frozenset[int] = frozenset()
    unnamed_layers: int = 0


class Runtime:
    """A subclass has to define ``name`` and ``load``. All else is optional.

    Attributes:
        modules: what has to import, if it is an optional package.
        extra: the extra of qatkit that installs those.
        stands_in: whether it runs the files in place of the target's own runtime.
        slack: for a runtime whose kernels approximate, by how many 256ths of its range a result may be off. With 0 it
            may be off by one step, and only where rounding is close.
        wide_slack: by how many steps a result of 16 bits may be off, if its kernels for those are not exact.
    """

    name: str
    modules: tuple[str, ...] = ()
    extra: str = ""
    stands_in: bool = False
    slack: int = 0
    wide_slack: int = 0

    def require(self) -> None:
        """Raise if a package is missing, so that this shows before any work is done."""
        with silenced():
            for module in self.modules:
                import_extra(module, self.extra)

    def version(self) -> str:
        """Return its name and its version."""
        return self.name

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        """Load a file as a user would, on as many threads as PyTorch uses.

        Some runtimes round the inputs of layers that have only their weights quantized. ``float_inputs`` forbids that.
        """
        raise NotImplementedError

    def load_for_scoring(self, path: Path) -> Session:
        """Load a file that is to run a whole data set."""
        return self.load(path)

    def kernels(self, path: Path, weights: Mapping[int, WeightNames]) -> KernelChoice | None:
        """Return what it computes in float of a file with these weights, or None if it can't say."""
        return None

    def arena_size(self, path: Path) -> int | None:
        """Return how many bytes it needs to run a file, if the caller has to provide those."""
        return None

    def tokens_per_second(self, path: Path, count: int) -> float | None:
        """Time a language model as it writes up to ``count`` tokens. Return None if this machine can't do that."""
        return None


class VendorRuntime(Runtime):
    """ExecuTorch or LiteRT, whose extra also installs a converter. Its sessions name outputs by ``output_name``.

    Attributes:
        distribution: whose version it has.
        layers: its names for the ops that have weights.
    """

    distribution: str
    layers: frozenset[str]

    def version(self) -> str:
        return f"{self.name} {importlib.metadata.version(self.distribution)}"

    def kernels_from(self, float_ops: dict[str, int]) -> KernelChoice:
        """The converters keep no names, so the layers in float can only be counted."""
        return KernelChoice(float_ops, unnamed_layers=sum(float_ops.get(op, 0) for op in self.layers))


def output_name(place: int) -> str:
    return f"output_{place}"


def by_place(outputs: Iterable[Tensor]) -> Tensors:
    return {output_name(place): y for place, y in enumerate(outputs)}


class FileRejectedError(QuantizationError):
    """A runtime has found a file to be wrong. ``where`` names the part of it, and ``detail`` says what is wrong."""

    def __init__(self, where: str, detail: str) -> None:
        super().__init__(f"{where} {detail}")
        self.where, self.detail = where, detail


class Predictions(NamedTuple):
    """A language model's logits for some rows of tokens.

    Attributes:
        calls: the shape of the tokens in each call that the runtime has made.
        places: the positions in a row that ``logits`` are for. Counted from its end, they spare computing the others.
        depth: how far below the greatest the logits are cut off, if they are.
        mask: which tokens are no padding, if ``logits`` has one result for each row: an embedding, or scores.
    """

    tokens: Tensor
    logits: Tensor
    calls: tuple[tuple[int, ...], ...]
    places: slice = slice(None)
    depth: float | None = None
    mask: Tensor | None = None


def scored_places(length: int) -> slice:
    """Return the places in a row whose predictions are scored. llama-perplexity gives no others."""
    return slice(length // 2, length - 1)


def as_generated(tokens: Tensor, steps: int) -> tuple[Tensor, ...]:
    """Split rows into a prompt of at least one token, and up to so many ``steps`` of one token each."""
    steps = max(min(steps, tokens.shape[1] - 1), 0)
    return tokens.split([tokens.shape[1] - steps, *[1] * steps], 1)


class LanguageSession:
    """A language model's file in a runtime. A subclass defines ``predict``, and what else its runtime offers.

    Attributes:
        tokenizer: the model's own, of transformers.
        depth: how far below the greatest its logits are cut off, if they are.
    """

    depth: float | None = None

    def __init__(self, path: Path, tokenizer: Any) -> None:
        self.path, self.tokenizer = path, tokenizer

    def missing_programs(self) -> str | None:
        """If this kind of file needs a program that is not installed, say what to install."""
        return None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights by name, as the runtime decodes them. A large one comes in pieces, one after another."""
        return iter(())

    def token_ids(self, text: str, *, add_special_tokens: bool) -> list[int] | None:
        """Return the ids that the runtime's own tokenizer gives, or None if that is not installed."""
        return None

    def expected_ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return what ``token_ids`` should."""
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids

    def layer_results(self, tapped: Path, tokens: Tensor) -> Tensors:
        """Run one row of tokens through a file that shows each layer's result, and return those by name."""
        raise NotImplementedError

    def predict(self, text: str, length: int) -> Predictions:
        """Run a text, which is repeated or cut to fill rows of ``length`` tokens."""
        raise NotImplementedError

    def logits(self, tokens: Tensor) -> Tensor:
        """Run one row of tokens in one call, as a prompt is run."""
        raise NotImplementedError

    def scored_logits(self, texts: Sequence[Tensor]) -> Generator[Tensor, None, None]:
        """Yield the logits at the ``scored_places`` for each row of some matrices of tokens."""
        return (self.logits(row[None, :-1])[0, scored_places(len(row))] for rows in texts for row in rows)

    def row_of(self, text: str, length: int) -> Tensor:
        """Return a text as one row of ``length`` tokens."""
        ids = self.tokenizer(text, verbose=False).input_ids
        return torch.tensor([(ids * (length // len(ids) + 1))[:length]], device="cpu")


class LanguageRuntime(Runtime):
    """A runtime that generates text. A subclass names its ``session`` in place of defining ``load``.

    Attributes:
        session: opens a file, given its path, its tokenizer and the options that its writer has noted.
        sample_length: how many tokens a verification runs, unless the model takes fewer.
        rounds_blocks: whether it gives the inputs of weights in blocks 8 bits in those blocks.
        shows_quantized_inputs: whether the inputs of layers go through their quantizers in ``layer_results``.
        has_tokenizer: whether its sessions have ``token_ids``.
        takes_only_text: whether it can't be given token ids, so that its tokenizer has to be right.
        token_advice: the end of the warning that its tokenizer gives other ids.
    """

    session: Callable[..., LanguageSession]
    sample_length = 88
    rounds_blocks, shows_quantized_inputs = True, True
    has_tokenizer, takes_only_text = True, False
    token_advice = "; give it ids from transformers' tokenizer"

    def missing_programs(self) -> str | None:
        """If it can only read files on this machine and not run them, say what to install."""
        return None


def steps_per_second(steps: Iterable[Any]) -> float:
    """Time the steps, until they or ``TIMED_SECONDS`` are over."""
    begin, count = time.perf_counter(), 0
    for _ in steps:
        count += 1
        if time.perf_counter() - begin > TIMED_SECONDS:
            break
    return count / (time.perf_counter() - begin)


def runtime_of(target: Target) -> Runtime:
    return pkgutil.resolve_name(target.runtime) if isinstance(target.runtime, str) else target.runtime


def on_arrays(run: Callable[[dict[str, np.ndarray]], Mapping[str, Any]]) -> Session:
    """Return the session for a runtime that takes and gives NumPy's arrays."""

    def session(inputs: Tensors) -> Tensors:
        outputs = run({name: x.contiguous().numpy() for name, x in inputs.items()})
        return {name: torch.from_numpy(np.asarray(y)) for name, y in outputs.items()}

    return session
