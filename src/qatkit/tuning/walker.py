"""The walker, which runs any model for a tuning method. ``walk.Walk`` uses it to go through the blocks in order.

It always calls the model's own forward, which makes the masks and whatever else a block takes, and replaces only the
``forward`` of blocks. What the model computes with is a ``Source``, which is one of two things:

- A ``Handler``, such as ``FLOAT`` or ``Simulate()``, computes with the model's own tensors, where they are.
- A ``WeightSource`` gives a language model other weights by name, such as smoothed ones, or rounded ones from disk.
  They go to the walker's device in float32, one block at a time, and the model's own are never written to.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qatkit.models.pretrained import cache_keyword
from qatkit.models.spec import describe
from qatkit.models.weights import ModelWeights, WeightSource
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call
from qatkit.recording.frames import ScopedForward
from qatkit.recording.inputs import Inputs
from qatkit.run import padding
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.run.runner import Grids, Handler, Runner
from qatkit.snapshots import device_of
from qatkit.support.torch_internals import tensor_tables
from qatkit.tuning.batches import run_batch

Source = Handler | WeightSource
Replacements = Mapping[Any, Callable[..., Any]]
"""By module, what runs in place of its ``forward``. It gets that ``forward``, and then the arguments."""

_SAVED_BYTES = 3e8  # Backward runs blocks again rather than keep more than about this.
_MISSING = object()


class LayerCall(NamedTuple):
    """One use of a weight.

    Attributes:
        name: that of the weight's quantizer, or of the site if the weight has none.
        masks: the batch's padding, as ``run.padding`` takes it.
    """

    name: str
    site: Site
    call: Call
    output: Tensor
    masks: list[Tensor]

    @property
    def input(self) -> Tensor:
        return self.call.get(ROLES[self.call.kind].input)


Watcher = Callable[[LayerCall], Tensor | None]
"""It may return a tensor to take the place of the layer's output."""


class EarlyExit(BaseException):
    """Ends a forward early, with ``args[0]`` as its result. No ``except Exception`` in the model can swallow it."""


class _Watching(Observe):
    """Computes what ``inner`` does, and passes the outputs of the named layers through ``show``."""

    def __init__(self, inner: Handler, names: Collection[str], show: Callable[..., Tensor]) -> None:
        super().__init__(inner)
        self.names, self.show = names, show

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        name = site.weight if any(site.weights) else site.name
        if site.kind not in ROLES or name not in self.names:
            return super().compute(run, site, call, grids)
        given = Call(call.func, call.kind, call.args, call.kwargs)  # The handler changes the call's arguments.
        return self.show(name, site, given, super().compute(run, site, call, grids))


class Walker:
    """Runs a prepared model with a ``Source``. Call it in eval mode.

    Attributes:
        spec: the model's description.
        weights: its parameters by name, and the usual weight sources.
        device: where a weight source's tensors go.
        layers: for each block, the layers whose weights have searched scales, by the weight's name.
        outer_names: the parameters of the head, and the others that lie outside the blocks and the embedding.
    """

    def __init__(
        self,
        engine: Engine,
        example: Inputs | None = None,
        *,
        device: torch.device | None = None,
        floats: dict[str, Tensor] | None = None,
    ) -> None:
        """``example`` is as for ``describe``, and ``floats`` as for ``ModelWeights``."""
        self.engine, self.model, self.device = engine, engine.root, device or device_of(engine.root)
        self.spec = spec = describe(engine, example)
        self.weights = weights = ModelWeights(engine, spec, floats)
        self.layers = [
            {n: layer for n, layer in block.layers.items() if n in weights.quantizers and n == weights.weight_of(layer)}
            for block in spec.blocks
        ]
        ends = [end for end in (spec.head, spec.embedding) if end is not None]
        inner = {module for part in (*(b.module for b in spec.blocks), *ends, engine) for module in part.modules()}
        self._outer = [module for module in self.model.modules() if module not in inner]
        self.outer_names = [name for module in (*ends[:1], *self._outer) for name in weights.names_in(module).values()]
        self._masks: list[Tensor] = []
        self._widths = sum(sum(weights.parameters[name].shape) for layers in self.layers for name in layers)
        self._block_values = sum(p.numel() for block in spec.blocks for p in block.module.parameters())

    def to_device(self, tensor: Tensor) -> Tensor:
        """Return a tensor on the walker's device, and in float32 if it is a float."""
        return tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None)

    def real_tokens(self, inputs: Inputs) -> Tensor:
        """Return, flat and on the device, 1.0 for each token of a language model's batch and 0.0 for its padding."""
        masks = padding.input_masks(self.model, inputs)
        return self.to_device(padding.token_mask(masks, token_ids(inputs).unsqueeze(-1)).float())

    @contextlib.contextmanager
    def watching(self, source: Source, names: Collection[str], watcher: Watcher) -> Iterator[Source]:
        """Yield a source that computes what ``source`` does, and shows ``watcher`` each use of the named weights."""

        def show(name: str, site: Site, call: Call, output: Tensor) -> Tensor:
            other = watcher(LayerCall(name, site, call, output, self._masks))
            return output if other is None else other

        if isinstance(source, Handler):
            yield _Watching(source, names, show)
            return

        def hook(name: str, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return show(name, sites[name], Call(F.linear, "linear", (args[0], layer.weight), {}), output)

        # With a weight source the engine is off and sees no site, so the layers themselves report.
        sites = {site.weight: site for site in self.engine.plan.sites() if any(site.weights)}
        with contextlib.ExitStack() as stack:
            for name, layer in (item for layers in self.layers for item in layers.items() if item[0] in names):
                stack.enter_context(layer.register_forward_hook(functools.partial(hook, name)))
            yield source

    def run(
        self,
        inputs: Inputs,
        source: Source,
        *,
        index: int = 0,
        quantizes_inputs: bool = False,
        replacements: Replacements | None = None,
    ) -> Any:
        """Run one batch, whose ``index`` is for error messages, and return the model's result.

        With a weight source the result is the last hidden state, since the logits of a whole batch are large. The
        inputs of the layers then stay in float, unless it ``quantizes_inputs``.
        """
        self._masks = padding.input_masks(self.model, inputs)
        try:
            if isinstance(source, Handler):
                with _replacing(replacements or {}), self.engine.running(source):
                    return run_batch(self.model, inputs, index)

            def end(forward: Any, hidden: Tensor) -> None:
                quantizer = self.weights.input_quantizers.get(self.weights.head) if quantizes_inputs else None
                raise EarlyExit(hidden if quantizer is None else quantizer(hidden))

            inputs = inputs.map(lambda tensor: tensor.to(self.device))
            given = {key: value for key, value in inputs.kwargs.items() if key != "labels"}
            inputs = Inputs(inputs.args, given | {"use_cache": cache_keyword(self.model) in given})
            with (
                self.using(source, self._outer),
                _replacing(self._loaders(inputs, source, quantizes_inputs)),
                _replacing({self.spec.head: end, **(replacements or {})}),
            ):
                return inputs.run(self.model, "the model rejected a batch")
        except EarlyExit as stop:
            return stop.args[0]

    @contextlib.contextmanager
    def using(self, source: WeightSource, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Have these modules compute with the weights of ``source``, and turn the engine off."""
        changes: list[tuple[dict[str, Any], str, Any]] = []
        for module in modules:
            parameters, buffers = tensor_tables(module)
            names = self.weights.names_in(module)
            changes += [(parameters, key, self.to_device(source(name))) for key, name in names.items()]
            changes += [(buffers, key, self.to_device(buffer)) for key, buffer in buffers.items() if buffer is not None]
        with _swapped(changes), self.without_adapters(), self.engine.running(None):
            yield

    def without_adapters(self) -> contextlib.AbstractContextManager[None]:
        """Have PEFT's layers run only the layer that they wrap. A weight source has the adapters in its weights."""
        return _swapped([(vars(layer), "forward", base) for base, layer in self.weights.adapters.items()])

    def _loaders(self, inputs: Inputs, source: WeightSource, quantizes_inputs: bool) -> Replacements:
        """Have the embedding and each block fetch their weights when they run, and let go of them afterwards."""
        room = _SAVED_BYTES if self.weights.parameters[self.weights.embedding].device == self.device else 0
        saved = len(self.layers) * room / (4 * (inputs.tensors()[0].numel() * self._widths + self._block_values))

        def block(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            def call(*args: Any) -> Any:
                layers = self.layers[index] if quantizes_inputs else {}
                with self.using(source, self.spec.blocks[index].module.modules()), self._quantizing_inputs(layers):
                    return forward(*args, **kwargs)

            runs_again = torch.is_grad_enabled() and index + 1 > saved
            return checkpoint(call, *args, use_reentrant=False) if runs_again else call(*args)

        loaders = {each.module: functools.partial(block, index) for index, each in enumerate(self.spec.blocks)}
        return loaders | {self.spec.embedding: functools.partial(self._look_up, source)}

    def _look_up(self, source: WeightSource, forward: Any, ids: Tensor) -> Tensor:
        """Run the embedding on only the rows that ``ids`` need, so that its table stays where it is."""
        table, layer = source(self.weights.embedding), self.spec.embedding
        assert layer is not None
        rows = self.to_device(table[ids.flatten().to(table.device)])
        with _swapped([(tensor_tables(layer)[0], "weight", rows), (vars(layer), "padding_idx", None)]):
            return forward(torch.arange(ids.numel(), device=self.device).view(ids.shape))

    @contextlib.contextmanager
    def _quantizing_inputs(self, layers: dict[str, nn.Module]) -> Iterator[None]:
        quantizers = self.weights.input_quantizers
        with contextlib.ExitStack() as stack:
            for name in layers.keys() & quantizers.keys():
                stack.enter_context(layers[name].register_forward_pre_hook(lambda _, x, q=quantizers[name]: q(x[0])))
            yield


def token_ids(inputs: Inputs) -> Tensor:
    """Return the tokens of a language model's batch."""
    return inputs.kwargs["input_ids"] if "input_ids" in inputs.kwargs else inputs.args[0]


def _replacing(replacements: Replacements) -> contextlib.AbstractContextManager[None]:
    """Replace each ``forward`` inside the engine's wrapper, so that the engine still sees the module being called."""
    changes: list[tuple[Any, str, Any]] = []
    for module, replacement in replacements.items():
        if isinstance(wrapper := vars(module).get("forward"), ScopedForward):
            changes.append((vars(wrapper), "replaced", functools.partial(replacement, wrapper.__wrapped__)))
        else:
            changes.append((vars(module), "forward", functools.partial(replacement, module.forward)))
    return _swapped(changes)


@contextlib.contextmanager
def _swapped(changes: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Set each ``table[key] = value`` for a while."""
    before = [(table, key, table.get(key, _MISSING)) for table, key, _ in changes]
    try:
        for table, key, value in changes:
            table[key] = value
        yield
    finally:
        for table, key, value in reversed(before):
            if value is _MISSING:
                table.pop(key, None)
            else:
                table[key] = value
