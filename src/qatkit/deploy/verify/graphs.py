"""A traced file against what it should compute: the model as it was trained, with its quantizers."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from qatkit import kernels
from qatkit.deploy import metrics
from qatkit.deploy.freeze import state
from qatkit.deploy.freeze.frozen import Cursor, FrozenModel
from qatkit.deploy.runtimes.runtime import Tensors, runtime_of
from qatkit.deploy.verify.layers import Fault, LayerComparison, difference
from qatkit.deploy.writers.written import TappedFile, Written
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import Call, tensors_in
from qatkit.run.runner import Grids, OnGrid, Runner, Write
from qatkit.run.simulation import Simulate
from qatkit.support.errors import explained


class Outputs(NamedTuple):
    """What a runtime has computed for one input.

    Attributes:
        shipped: the outputs of the file itself, with the runtime's default settings.
        tapped: the same from the copy that has given ``uses``.
        uses: by index, as many of the frozen model's activations, and of its layers' results, as that copy shows.
    """

    shipped: Tensors
    tapped: Tensors
    uses: dict[int, Tensor]


class GraphRun:
    """The file and its tapped copy in their runtime."""

    def __init__(self, frozen: FrozenModel, written: Written, path: Path) -> None:
        self.frozen, self.runtime = frozen, runtime_of(frozen.target)
        self.keys = dict(zip(frozen.outputs, written.output_keys or frozen.outputs, strict=True))
        tapped, self.taps = written.tapped() if written.tapped else TappedFile(path, {})
        with explained(f"{self.runtime.name} could not load the exported model"):
            self.sessions = self.runtime.load(path), self.runtime.load(tapped, float_inputs=True)

    def outputs(self, inputs: Tensors) -> Outputs:
        with explained(f"{self.runtime.name} could not run the exported model"):
            # A tensor whose memory NumPy has shared can never be resized again, so the runtime gets copies.
            runs = [session({name: x.clone() for name, x in inputs.items()}) for session in self.sessions]
        shipped, tapped = ({name: found[key] for name, key in self.keys.items()} for found in runs)
        return Outputs(shipped, tapped, {index: tap.read(runs[1]) for index, tap in self.taps.items()})

    @functools.cached_property
    def on_example(self) -> Outputs:
        return self.outputs(self.frozen.inputs)

    def compare_layers(self) -> LayerComparison:
        comparison = self.compare(self.frozen.inputs, self.on_example)
        self.on_example.uses.clear()  # They take more memory than anything else, and are done with.
        return comparison

    def compare(self, inputs: Tensors, found: Outputs | None) -> LayerComparison:
        """Compare, layer by layer, what the runtime made of ``inputs``. Without that, see that the model takes them."""
        slacks = self.runtime.slack, self.runtime.wide_slack
        comparison = LayerComparison(self.frozen, {} if found is None else found.uses, *slacks)
        with state.kept(self.frozen.model), self.frozen.engine.running(follower := _Follower(self.frozen, comparison)):
            outputs = self.frozen.run(inputs)
        follower.cursor.finish()
        if found is None:
            return comparison
        for name, ours in outputs.items():
            if detail := difference(ours, found.tapped[name]):
                comparison.faults.append(Fault(name, detail))
            elif (shipped := found.shipped[name]).shape != ours.shape or shipped.isnan().any() > ours.isnan().any():
                comparison.faults.append(Fault(name, "has NaN or another shape once the runtime optimizes the file"))
        return comparison

    def compare_outputs(self) -> tuple[Fault | None, dict[str, Any]]:
        """Returning the codes can keep the runtime from an optimization, so the file as it ships has to be as good."""
        expected, shipped, tapped = (list(found.values()) for found in (self.frozen.outputs, *self.on_example[:2]))
        snr, fault = metrics.snr(expected, shipped), None
        if snr < min(metrics.snr(expected, tapped) - 10, 20):
            detail = f"is only {snr:.1f} dB from the model's once the runtime optimizes it"
            fault = Fault(next(iter(self.frozen.outputs)), detail)
        shapes = ({name: tuple(x.shape) for name, x in self.frozen.inputs.items()},)
        return fault, {"compared_shapes": shapes, "snr": snr, "agreement": metrics.agreement(expected[0], shipped[0])}


class _Follower(Simulate):
    """Follows a run of the model, and gives each activation and each layer's result to ``comparison``.

    Attributes:
        unfolded: by id, each result whose batch norm the file has folded and is yet to run, with the layer's index.
    """

    def __init__(self, frozen: FrozenModel, comparison: LayerComparison) -> None:
        super().__init__()
        self.cursor, self.layers = Cursor(frozen), frozen.layers
        self.compare, self.compared = comparison.compare, comparison.compared
        self.as_trained, self.unfolded = frozen.as_trained(), dict[int, tuple[Tensor, int]]()

    def op(self, run: Runner, call: Call) -> Any:
        result = run.dispatch(call)
        if call.func is kernels.fake_quantize:
            self.compare(self.cursor.next(None), result, call.args[1])
        return result

    def unplanned(self, run: Runner, name: str) -> None:
        pass

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        self.as_trained(site, call)
        uses = [self.cursor.next(site.name) for name in site.weights if name and run.engine.quantizers[name].rounds]
        waiting = self.unfolded.pop(id(call.operands()[0]), None) if site.folded else None
        result = super().compute(run, site, call, grids)
        if uses and self.layers[uses[0]].site.fold is not None:
            self.unfolded[id(result)] = result, uses[0]
        elif uses:
            self.compare(uses[0], next(tensors_in(result)))
            self.compared.update(uses if uses[0] in self.compared else ())
        elif waiting is not None:
            self.compare(waiting[1], result)
        return result

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        unrounded = x.detach().clone()
        result = super().activation(run, quantizer, x, clip, write)
        if result.grid is not None:
            grid = result.grid.map(lambda scales: quantizer.groups.expand(scales, result.values.shape))
            self.compare(self.cursor.next(quantizer.name), result.values, grid, unrounded)
        return result
