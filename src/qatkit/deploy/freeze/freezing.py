"""Freezing a model: one eager run of its example, which writes down every scale and every integer weight."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatkit import kernels
from qatkit.deploy.freeze import hand_placed, signature, source, state
from qatkit.deploy.freeze.frozen import FrozenActivation, FrozenModel
from qatkit.deploy.freeze.streaming import PRODUCTS, StreamedLayers
from qatkit.formats.tensor import QuantizedTensor
from qatkit.kernels import Grid
from qatkit.models.pretrained import exact_rotary
from qatkit.passes.freezing import FrozenLayer, freeze_layer
from qatkit.plan import DISABLED, UNREACHED, Plan, Site, module_of
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import READS_FIRST, READS_VALUES, ROLES, STACK, WEIGHTED, Call, output_axis, tensors_in
from qatkit.recording.frames import unwrap, wrap
from qatkit.recording.inputs import as_inputs
from qatkit.run.attachment import PlannedForward
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.run.parallel import start_learned_weights
from qatkit.run.runner import Grids, OnGrid, Runner
from qatkit.run.simulation import SIMULATE, Simulate
from qatkit.run.weights import within_norm
from qatkit.snapshots import evaluating
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_sharded
from qatkit.targets import target_named

_INPUT = frozenset({0})  # Among a tensor's sources, it stands for the model's inputs.


@contextlib.contextmanager
def freeze(
    model: nn.Module, example_inputs: Any, dynamic_shapes: Any = None, *, needs_outputs: bool = True
) -> Iterator[FrozenModel]:
    """Yield the frozen form of a prepared model, or of one with hand-placed layers. Afterwards it is as it was.

    A language model's codes are made on demand, within this context. Without ``needs_outputs`` its quantized matrices
    are not even read, and only the names and shapes of its outputs are right.
    """
    model, example = source.unwrapped(model), as_inputs(example_inputs)
    engine = source.engine_for(model)
    # A weight writer traces nothing, so the model can stay in its own type and on its own device.
    as_is = engine is not None and target_named(engine.plan.target).is_for_language_models and not is_sharded(model)
    model, trained = (model, {}) if as_is or source.is_float32_on_cpu(model) else source.float32_copy(model, example)
    example = source.moved_to(model, example, None if as_is else torch.float32)
    with contextlib.ExitStack() as stack:
        if (engine := source.engine_for(model)) is None:
            engine = Engine(model, Plan())
            stack.callback(unwrap, model, engine)
            wrap(model, engine, PlannedForward)
        stack.enter_context(evaluating(model, keep_buffers=False))  # ``state.kept`` sees to those.
        stack.enter_context(exact_rotary(model))
        stack.enter_context(state.kept(model))
        if engine.plan.fused:  # What they share has to be settled before the first of them is frozen.
            start_learned_weights(engine)
        target = target_named(engine.plan.target)
        frozen = FrozenModel(model=model, engine=engine, target=target, example=example, dynamic_shapes=dynamic_shapes)
        frozen.trained, frozen.buffers = trained, {name: t.clone() for name, t in state.buffers(model).items()}
        _Freezer(frozen, needs_outputs).fill()
        yield frozen


class _OnDemand(Simulate):
    """Simulates, but runs the layers whose codes are made on demand without a copy of their weights."""

    def __init__(self, frozen: FrozenModel, needs_outputs: bool) -> None:
        super().__init__()
        self.uses, self.needs_outputs, self.streamed = frozen.uses, needs_outputs, StreamedLayers(frozen.is_mapped)

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        layer = self.uses[-1] if self.uses else None
        if not (isinstance(layer, FrozenLayer) and layer.site is site and layer.weight.make_rows):
            return super().compute(run, site, call, grids)
        stored = call.weights()[0]
        if site.kind == STACK:
            return self.streamed.stack(layer.weight, stored, stored.dtype) if self.needs_outputs else stored
        x = call.get(ROLES[site.kind].input)
        if site.kind in PRODUCTS and stored.dim() == 2 and not self.needs_outputs:
            return x.new_zeros((*x.shape[:-1], layer.weight.matrix_shape[0]))
        return self.streamed.layer(site, call, layer.weight, x, stored.dtype)


class _Freezer:
    """Follows each parameter and buffer until a layer takes it, or until it has a part in an activation.

    Attributes:
        sources: for each tensor, the ids of the stored ones that it is computed from.
        taken: the operands of the running op that its frozen layer stands for.
        normalized: the results that have their batch norm folded in, as that of the running op has if it ``folds``.
        needed: the ids of the stored tensors whose float values something reads.
        coded: by the name of its quantizer and its id, each parameter whose codes are made on demand.
        ran: the paths of the modules that have run an op.
    """

    def __init__(self, frozen: FrozenModel, needs_outputs: bool) -> None:
        self.frozen, self.engine = frozen, frozen.engine
        self.handler = _OnDemand(frozen, needs_outputs) if frozen.target.is_for_language_models else SIMULATE
        self.coded: dict[tuple[str, int], QuantizedTensor] = {}
        self.sources, self.normalized = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.taken: list[Tensor] = []
        self.needed: set[int] = set()
        self.ran: set[str] = set()
        self.parameters = {id(parameter) for parameter in frozen.model.parameters()}
        self.path, self.hand_placed, self.folds = "", 0, False
        self.as_trained = frozen.as_trained()
        for tensor in (*frozen.model.parameters(), *frozen.model.buffers()):
            self.sources[tensor] = frozenset({id(tensor)})

    def fill(self) -> None:
        frozen = self.frozen

        def forward(*args: Any, **kwargs: Any) -> Any:
            self.note((args, kwargs), _INPUT)
            return frozen.model(*args, **kwargs)

        frozen.float_layers = {name: why for name, why in self.engine.plan.floats.items() if self.holds(name)}
        with self.engine.running(Observe(self.handler, self.activation, self.site, self.unplanned, self.op)):
            result = frozen.example.run(forward)
        if frozen.model is not self.engine.root:  # It may end before some sites. Idle parameters stay listed.
            floats, ran = frozen.float_layers.items(), set(map(self.module, self.ran))
            frozen.float_layers = {name: why for name, why in floats if ":" not in name or self.module(name) in ran}
        frozen.replaced -= self.needed | self.sources_of(result)
        frozen.inputs = dict(signature.named_inputs(frozen.model, frozen.example))
        frozen.outputs = {name: y.clone() for name, y in signature.named_outputs(result, list(frozen.inputs))}

    def holds(self, *names: str) -> bool:
        """Whether these sites or modules lie in the part of the prepared model that is being frozen."""
        return source.is_part(self.frozen.model, self.engine, *map(self.module, names))

    def module(self, name: str) -> str:
        """Return the path of a site's module, or a module's own."""
        return module_of(name.partition(":")[0], self.engine.layers)

    def sources_of(self, value: Any) -> frozenset[int]:
        return frozenset().union(*(self.sources.get(tensor, ()) for tensor in tensors_in(value)))

    def note(self, value: Any, sources: frozenset[int]) -> None:
        for tensor in tensors_in(value):
            self.sources[tensor] = sources | self.sources_of(tensor)

    def op(self, run: Runner, call: Call) -> Any:
        self.path = self.path if run.frame is None else run.frame.path
        self.ran.add(self.path)
        if call.func is kernels.fake_quantize:
            self.placed_by_hand(*call.args[:2])
        operands = call.operands()[: 1 if call.kind in READS_FIRST else None]
        for stored in {*map(id, operands), *self.sources_of(operands)}:
            self.frozen.readers.setdefault(stored, set()).add(call.kind)
        outer, self.taken, given = self.taken, [], call.weights() if call.kind in ROLES else []
        result = run.dispatch(call)
        taken, self.taken = self.taken, outer
        if not taken and given and given[0].dim() == 2 and self.sources_of(given) & self.parameters:
            self.float_layer(call, given[0])
        self.engine.cache.clear()  # It would hold a float copy of every weight.
        self.frozen.replaced |= self.sources_of(taken)
        for tensor in taken:
            del operands[next(index for index, operand in enumerate(operands) if operand is tensor)]
        read, written = self.sources_of(operands), operands[:1] if call.kind == "setitem" else list(tensors_in(result))
        if taken or read >= _INPUT or call.is_in_place() or (call.kind in {*READS_VALUES, "index"} and not written):
            self.needed |= read
        is_activation = taken or read >= _INPUT or call.kind in WEIGHTED - {"matmul"}
        self.note(written, _INPUT | (read - self.needed) if is_activation else read)
        if self.folds:
            self.normalized[result], self.folds = True, False
        return result

    def float_layer(self, call: Call, weight: Tensor) -> None:
        takes_data = call.kind == "embedding" or self.sources_of(call.get(ROLES[call.kind].input)) >= _INPUT
        if takes_data and not self.sources_of(weight) >= _INPUT:
            self.frozen.float_weights[self.path] = weight.t() if output_axis(call.kind) else weight

    def unplanned(self, name: str) -> None:
        self.frozen.float_layers[name] = UNREACHED if self.engine.plan.scopes else "it has no quantizer"

    def activation(self, quantizer: Quantizer, result: OnGrid, clip: Clip) -> None:
        self.note(result.values, _INPUT)
        if result.grid is None and quantizer.rounds and quantizer.keeps_range:
            raise QuantizationError(
                f"{quantizer.name} has no range, since no data reached it; calibrate on data that does, or skip it"
            )
        if (grid := result.grid) is not None:
            constant = None if quantizer.dynamic else grid if quantizer.keeps_range else hand_placed.as_constant(grid)
            grid, per_token = (constant or grid).map(_copied), quantizer.format.granularity == "token"
            self.frozen.uses.append(FrozenActivation(quantizer.name, grid, clip, constant is not None, per_token))

    def site(self, site: Site, call: Call, input_grid: Grid | None) -> None:
        self.as_trained(site, call)
        if site.folded and call.operands()[0] in self.normalized:
            self.taken += call.operands()[1:]
        for name, weight in zip(site.weights, call.weights(), strict=False):
            quantizer = self.engine.quantizers.get(name or "")
            if quantizer is None or not quantizer.rounds:
                if quantizer is not None and not quantizer.enabled and site.kind in ROLES:
                    self.frozen.float_layers[site.name] = DISABLED
                continue
            if site.fold is not None and not self.holds(site.name, site.fold.module):
                if not quantizer.commutes_with_fold:
                    raise QuantizationError(
                        f"the weight of {site.name} is quantized with its batch norm {site.fold.module} folded in; "
                        "export a module that holds both"
                    )
                site = dataclasses.replace(site, fold=None)
            bias = call.get(ROLES[site.kind].bias) if site.kind in ROLES else None
            limited = within_norm(call, weight)
            layer = self.on_demand(quantizer, site, limited) or freeze_layer(
                quantizer, self.engine.root, site, limited, bias, input_grid
            )
            self.folds = site.fold is not None
            self.frozen.sources[len(self.frozen.uses)] = self.sources_of(weight)
            self.frozen.uses.append(layer)
            self.taken += [weight, bias] if layer.own_bias and bias is not None else [weight]

    def on_demand(self, quantizer: Quantizer, site: Site, weight: Tensor) -> FrozenLayer | None:
        """Return a language model's layer without its codes, unless that would keep a computed weight in memory."""
        is_plain = site.kind in (*ROLES, STACK) and site.fold is None and not site.integer_bias
        if not (self.frozen.target.is_for_language_models and isinstance(quantizer, BlockQuantizer) and is_plain):
            return None
        if id(weight) in self.parameters:
            if (key := (quantizer.name, id(weight))) not in self.coded:
                self.coded[key] = quantizer.codes_on_demand(weight)
                self.frozen.coded.add(id(weight))
            return FrozenLayer(site, self.coded[key])
        if self.frozen.is_mapped and weight.is_cpu:  # An adapter has been added to it.
            return FrozenLayer(site, quantizer.codes_on_demand(scratch.copy(weight)))
        return None

    def placed_by_hand(self, x: Tensor, grid: Grid) -> None:
        name, sources = f"{self.path}:fake_quantize#{self.hand_placed}", self.sources_of(x)
        self.hand_placed += 1
        is_fixed, is_weight = not self.sources_of(grid) >= _INPUT, sources & self.parameters and not sources >= _INPUT
        if is_fixed and is_weight and (weight := hand_placed.as_codes(name, x, grid)):
            self.frozen.uses.append(FrozenLayer(Site(name, "layer"), weight, hand_placed=True))
        else:
            constant = hand_placed.as_constant(grid) if is_fixed else None
            use = FrozenActivation(name, (constant or grid).map(_copied), None, constant is not None, hand_placed=True)
            self.frozen.uses.append(use)


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
