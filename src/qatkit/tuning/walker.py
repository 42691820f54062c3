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

from qatkit.formats.pieces import row_pieces
from qatkit.kernels.cpu import memory
from qatkit.models.offloaded import without_device_map, work_device
from qatkit.models.pretrained import cache_keyword, pretrained_in
from qatkit.models.spec import describe
from qatkit.models.weights import LazyTable, ModelWeights, WeightSource
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call, tensors_in
from qatkit.recording.frames import ScopedForward
from qatkit.recording.inputs import Inputs
from qatkit.run import padding
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.run.runner import Grids, Handler, Runner
from qatkit.snapshots import swapped
from qatkit.support.torch_internals import tensor_tables
from qatkit.tuning.batches import run_batch
from qatkit.tuning.experts import ExpertProducts, QuantizedRows

Source = Handler | WeightSource
Replacements = Mapping[Any, Callable[..., Any]]
"""By module, what runs in place of its ``forward``. It gets that ``forward``, and then the arguments."""

SAVED_BYTES = 3e8  # Backward runs blocks again rather than keep more than about this.
_HALVES = (torch.bfloat16, torch.float16)


class LayerCall(NamedTuple):
    """One use of a weight.

    Attributes:
        name: that of the weight's quantizer, or of the site if the weight has none.
        masks: the batch's padding, as ``run.padding`` takes it.
        experts: for a stack of matrices, the one that each row of the input is multiplied by.
    """

    name: str
    site: Site
    call: Call
    output: Tensor
    masks: list[Tensor]
    experts: Tensor | None = None

    @property
    def input(self) -> Tensor:
        return self.call.get(ROLES[self.call.kind].input)


Watcher = Callable[[LayerCall], Tensor | None]
"""It may return a tensor to take the place of the layer's output."""


class EarlyExit(BaseException):
    """Ends a forward early, with ``args[0]`` as its result. No ``except Exception`` in the model can swallow it."""


def exit_after(forward: Any, /, *args: Any, **kwargs: Any) -> None:
    """Replace a module's ``forward`` with this, to end the run with that module's result."""
    raise EarlyExit(forward(*args, **kwargs))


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
        tables: the token embedding and any other table that is large or has searched scales, by the weight's name.
        outer_names: the parameters of the head, and the others that a run reads outside the blocks and the tables.
        block_names: for each block, the names of all its parameters.
        idle_names: the parameters that a run does not read, such as those of a vision tower.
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
        self.engine, self.model, self.device = engine, engine.root, device or work_device(engine.root)
        self.spec = spec = describe(engine, example)
        self.weights = weights = ModelWeights(engine, spec, floats, self.device)
        self.layers = [
            {name: layer for name, layer in block.layers.items() if self._is_rounded(name, layer)}
            for block in spec.blocks
        ]
        heads = [] if spec.head is None else [spec.head]
        inner = {module for part in (*(b.module for b in spec.blocks), *heads, engine) for module in part.modules()}
        outer = [module for module in self.model.modules() if module not in inner and module not in spec.idle]
        tables = (m for m in outer if isinstance(m, nn.Embedding) and weights.weight_of(m) in weights.quantizers)
        self.tables = {weights.weight_of(m): m for m in (*tables, *spec.tables, spec.embedding) if m is not None}
        self._outer = [module for module in outer if module not in self.tables.values()]
        self.outer_names = [name for module in (*heads, *self._outer) for name in weights.names_in(module).values()]
        self.block_names = [
            {name for module in block.module.modules() for name in weights.names_in(module).values()}
            for block in spec.blocks
        ]
        self.idle_names = {name for module in spec.idle for name in weights.names_in(module).values()}
        self._masks: list[Tensor] = []
        self._has_device_map = any("_hf_hook" in vars(module) for module in self.model.modules())
        self._widths = sum(sum(weights.parameters[name].shape) for layers in self.layers for name in layers)
        self._block_values = sum(p.numel() for block in spec.blocks for p in block.module.parameters())

    def _is_rounded(self, name: str, layer: nn.Module) -> bool:
        weights = self.weights
        return name in weights.quantizers and (name == weights.weight_of(layer) or weights.is_stack(name))

    def to_device(self, tensor: Tensor | LazyTable) -> Tensor:
        """Return a tensor on the walker's device, and in float32 if it is a float. It crosses in its own type."""
        if isinstance(tensor, LazyTable):
            whole = torch.empty(tensor.shape, dtype=torch.float32, device=self.device)
            for some in row_pieces(tensor.shape):
                whole[some] = tensor[some]
            return whole
        if tensor.is_cpu and self.device.type == "cpu" and tensor.dtype in _HALVES and not tensor.requires_grad:
            return memory.empty_like(tensor, torch.float32).copy_(tensor)  # Fresh pages would take most of the time.
        return tensor.to(self.device).float() if tensor.is_floating_point() else tensor.to(self.device)

    def real_tokens(self, inputs: Inputs) -> Tensor:
        """Return, flat and on the device, 1.0 for each token of a language model's batch and 0.0 for its padding."""
        masks = padding.input_masks(self.model, inputs)
        return self.to_device(padding.token_mask(masks, token_ids(inputs).unsqueeze(-1)).float())

    @contextlib.contextmanager
    def watching(self, source: Source, names: Collection[str], watcher: Watcher) -> Iterator[Source]:
        """Yield a source that computes what ``source`` does, and shows ``watcher`` each use of the named weights."""

        def show(name: str, site: Site, call: Call, output: Tensor, experts: Tensor | None = None) -> Tensor:
            other = watcher(LayerCall(name, site, call, output, self._masks, experts))
            return output if other is None else other

        if isinstance(source, Handler):
            yield _Watching(source, names, show)
            return

        def hook(name: str, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return show(name, sites[name], Call(F.linear, "linear", (args[0], layer.weight), {}), output)

        def product(name: str, x: Tensor, experts: Tensor, output: Tensor) -> Tensor:
            return show(name, sites[name], Call(F.linear, "linear", (x,), {}), output, experts)

        def with_stacks(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            own = {name: getattr(layer, key) for key, name in keys[layer].items() if name in stacks}
            with ExpertProducts(own, product):
                return forward(*args, **kwargs)

        # With a weight source the engine is off and sees no site, so the layers themselves report.
        sites = {site.weight: site for site in self.engine.plan.sites() if any(site.weights)}
        watched = {name: layer for layers in self.layers for name, layer in layers.items() if name in names}
        stacks = {name: watched.pop(name) for name in list(watched) if self.weights.is_stack(name)}
        keys = {layer: self.weights.names_in(layer) for layer in stacks.values()}  # A run swaps these parameters.
        with contextlib.ExitStack() as stack:
            stack.enter_context(_replacing({layer: functools.partial(with_stacks, layer) for layer in stacks.values()}))
            for name, layer in watched.items():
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
        recomputes: bool = True,
    ) -> Any:
        """Run one batch, whose ``index`` is for error messages, and return the model's result.

        With a weight source the result is the last hidden state, since the logits of a whole batch are large. The
        inputs of the layers then stay in float, unless it ``quantizes_inputs``. If it ``recomputes``, a backward runs
        blocks again rather than keep all their activations.
        """
        self._masks = padding.input_masks(self.model, inputs)
        try:
            if isinstance(source, Handler):
                with _replacing(replacements or {}), self.engine.running(source):
                    return run_batch(self.model, inputs, index)

            inputs = inputs.map(lambda tensor: tensor.to(self.device))
            given = {key: value for key, value in inputs.kwargs.items() if key != "labels"}
            if self.spec.head is not None:
                given["use_cache"] = cache_keyword(self.model) in given
            inputs = Inputs(inputs.args, given)
            with (
                self.using(source, self._outer),
                _replacing(self._loaders(inputs, source, quantizes_inputs, recomputes)),
                _replacing({**self._ending(quantizes_inputs), **(replacements or {})}),
            ):
                return inputs.run(self.model, "the model rejected a batch")
        except EarlyExit as stop:
            return stop.args[0]

    def _ending(self, quantizes_inputs: bool) -> Replacements:
        """End a run with what the head takes or, in an embedder, with what the transformer itself returns."""
        quantizer = self.weights.input_quantizers.get(self.weights.head) if quantizes_inputs else None

        def before_head(forward: Any, hidden: Tensor) -> None:
            hidden = hidden.float()  # Mamba narrows it to the type of the head's own weight.
            raise EarlyExit(hidden if quantizer is None else quantizer(hidden))

        def after_transformer(forward: Any, /, *args: Any, **kwargs: Any) -> None:
            raise EarlyExit(next(tensors_in(forward(*args, **kwargs))))

        if self.spec.head is None:
            return {pretrained_in(self.model).base_model: after_transformer}
        return {self.spec.head: before_head}

    @contextlib.contextmanager
    def using(self, source: WeightSource, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Have these modules compute with the weights of ``source``, and turn the engine off."""
        changes: list[tuple[dict[str, Any], str, Any]] = []
        for module in modules:
            parameters, buffers = tensor_tables(module)
            names = self.weights.names_in(module)
            changes += [(parameters, key, self.to_device(source(name))) for key, name in names.items()]
            changes += [(buffers, key, self.to_device(buffer)) for key, buffer in buffers.items() if buffer is not None]
        with swapped(changes), self.without_adapters(), self._without_hooks(), self.engine.running(None):
            yield

    def _without_hooks(self) -> contextlib.AbstractContextManager[None]:
        return without_device_map(self.model) if self._has_device_map else contextlib.nullcontext()

    def without_adapters(self) -> contextlib.AbstractContextManager[None]:
        """Have PEFT's layers run only the layer that they wrap. A weight source has the adapters in its weights."""
        return swapped([(vars(layer), "forward", base) for base, layer in self.weights.adapters.items()])

    def _loaders(self, inputs: Inputs, source: WeightSource, quantizes_inputs: bool, recomputes: bool) -> Replacements:
        """Have each table and each block fetch their weights when they run, and let go of them afterwards."""
        saved = len(self.layers) * SAVED_BYTES / (4 * (inputs.tensors()[0].numel() * self._widths + self._block_values))

        def block(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            def call(*args: Any) -> Any:
                layers = self.layers[index] if quantizes_inputs else {}
                with self.using(source, self.spec.blocks[index].module.modules()), self._quantizing_inputs(layers):
                    return forward(*args, **kwargs)

            runs_again = recomputes and torch.is_grad_enabled() and index + 1 > saved
            return checkpoint(call, *args, use_reentrant=False) if runs_again else call(*args)

        loaders = {each.module: functools.partial(block, index) for index, each in enumerate(self.spec.blocks)}
        return loaders | {table: functools.partial(self._look_up, source, name) for name, table in self.tables.items()}

    def _look_up(self, source: WeightSource, name: str, forward: Any, ids: Tensor) -> Tensor:
        """Run an embedding on only the rows that ``ids`` need, so that its table stays where it is."""
        table, layer = source(name), self.tables[name]
        rows = self.to_device(table[ids.flatten().to(table.device)])
        with swapped([(tensor_tables(layer)[0], "weight", rows), (vars(layer), "padding_idx", None)]):
            return forward(torch.arange(ids.numel(), device=self.device).view(ids.shape))

    @contextlib.contextmanager
    def _quantizing_inputs(self, layers: dict[str, nn.Module]) -> Iterator[None]:
        quantizers = self.weights.input_quantizers
        names = layers.keys() & quantizers.keys()
        experts = {layers[name]: QuantizedRows(quantizers[name]).run for name in filter(self.weights.is_stack, names)}
        with _replacing(experts), contextlib.ExitStack() as stack:
            for name in (name for name in names if layers[name] not in experts):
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
    return swapped(changes)
