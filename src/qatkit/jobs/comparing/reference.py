"""The float model's predictions, which are computed once and kept on disk for all files."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qatkit.deploy.metrics import kl_divergence
from qatkit.deploy.runtimes.float32 import Float32
from qatkit.deploy.runtimes.runtime import scored_places
from qatkit.models.offloaded import filled
from qatkit.models.pretrained import exact_rotary
from qatkit.models.reference import float_model, float_weights, unknown
from qatkit.models.spec import token_example
from qatkit.passes.graph import capture
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine, engine_of, find_engine
from qatkit.snapshots import copy_model, device_of, evaluating
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.logits import Head, chunk_rows, why_not_blockwise
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker

_AT_THE_FLOOR = 1e-4  # Less than a step of llama-perplexity's codes.


def walkable(model: nn.Module) -> Engine:
    """Return the engine of a prepared model, or of a stand-in that shares the parameters and quantizes nothing."""
    if (engine := find_engine(model)) is None:
        with filled(stand_in := copy_model(model, share_parameters=True)):
            return engine_of(capture(stand_in, token_example(stand_in).kwargs).module())
    if float_weights(engine) is None:
        raise unknown("compare", "pass the float model")
    return engine


def _goes_by_blocks(engine: Engine) -> bool:
    with contextlib.suppress(QuantizationError):  # A model may fail where its blocks are skipped.
        return why_not_blockwise(engine) is None
    return False


class Reference:
    """Keeps what the head takes at each scored place, which is far smaller than the logits.

    A model that can't go block by block runs whole, where it is, and its logits are kept.
    """

    def __init__(self, engine: Engine, rows: list[Tensor], device: torch.device | None) -> None:
        self.engine, self.rows, self._head = engine, rows, None
        batches = [Inputs((), {"input_ids": row[None, :-1]}) for row in rows]
        with self.running(), exact_rotary(engine.root):
            if not _goes_by_blocks(engine):
                outputs = self._whole(batches)
            else:
                walker = Walker(engine, device=device, floats=float_weights(engine))
                walk = Walk(walker, batches, walker.weights.original, on_disk=True)
                for place in track(range(len(walker.spec.blocks)), "Running the float model", piped=True):
                    walk.finish(place + 1)
                outputs, self._head = walk.outputs(), Head(walker, walker.weights.original)
            self._kept = [scratch.copy(y[0, scored_places(y.shape[1] + 1)]) for y in outputs]
        self._device = torch.device("cpu") if self._head is None else walker.device

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with evaluating(self.engine.root), full_precision():
            yield

    def _whole(self, batches: list[Inputs]) -> Iterator[Tensor]:
        model: Any = self.engine.root
        with float_model(self.engine):
            for inputs in track(batches, "Running the float model", piped=True):
                with Float32():
                    logits = model(input_ids=inputs.kwargs["input_ids"].to(device_of(model)), use_cache=False)[0]
                yield logits

    def measure(self, index: int, logits: Tensor, depth: float | None) -> np.ndarray:
        """Return four values for each scored place of a row, given a file's logits. Call it while ``running``.

        They are the divergence, whether the top tokens agree, the file's loss, and the float model's. Where the file's
        log-probabilities are cut off at ``depth``, each is taken to be the float model's, as far as that is below it.
        """
        row, size, values = self.rows[index], chunk_rows(logits.shape[1]), []
        parts = (self._kept[index], logits, row[1:][scored_places(len(row)), None])
        for chunks in zip(*(part.split(size) for part in parts), strict=True):
            kept, found, following = (chunk.to(self._device) for chunk in chunks)
            wanted = (kept if self._head is None else self._head(kept)).float().log_softmax(1)
            own_loss = -wanted.gather(1, following)[:, 0]
            wanted, found = wanted[:, : found.shape[1]], found[:, : wanted.shape[1]]  # Either may have spare rows.
            if depth is not None:
                is_cut = found < found.amax(1, keepdim=True) - depth + _AT_THE_FLOOR
                found = torch.where(is_cut, torch.minimum(wanted, found), found)
            loss = found.logsumexp(1) - found.gather(1, following)[:, 0]
            values.append(
                torch.stack([kl_divergence(wanted, found), wanted.argmax(1) == found.argmax(1), loss, own_loss])
            )
        return torch.cat(values, 1).cpu().double().numpy()
