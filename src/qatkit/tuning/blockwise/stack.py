"""Running a language model, or one of its blocks, in float32 on weights that are made as they are needed.

The model's own tensors are never written to, and only those of the block at work are on the device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qatkit.models.adapters import adapted_layers, adapter_delta
from qatkit.models.pretrained import cache_keyword
from qatkit.models.reference import plain_name
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.recording.adapters import has_tokens
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import device_of, evaluating
from qatkit.support.torch_internals import tensor_tables

Weights = Callable[[str], Tensor]
"""Returns a parameter by its name, in any float type and on any device."""
Watcher = Callable[[str, Tensor, Tensor], None]
"""Gets the name of a layer's weight, and the layer's input and output."""

_SAVED_BYTES = 3e8  # Backward runs blocks again rather than keep more than about this.
_MISSING = object()
_TRIED_TOKENS, _SAME_LOGITS = 4, 0.03  # The model's own head may compute in 16 bits.


class _Done(BaseException):
    """Ends a forward with its result. No ``except Exception`` in the model can swallow it."""


@contextlib.contextmanager
def _swapped(changes: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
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


class Stack:
    """A causal language model as an embedding, a list of blocks and a head. The engine has to be off while it runs.

    Attributes:
        parameters: by the name of their quantizer, or else by their own.
        layers: for each block, its layers that have a quantizer, by the name of their weight.
        inputs: by the same name, the quantizer of a layer's input.
        embedding: the name of that weight, and ``head`` likewise. They are the same if the two are tied.
        beside_blocks: the names of the head's parameters, and of the others outside the blocks and the embedding.
        fixed: the names of the embedding and the head where these can't be rounded, with the quantizer's name for each.
    """

    def __init__(self, engine: Engine, device: torch.device, floats: dict[str, Tensor] | None = None) -> None:
        """``floats`` are the float model's tensors, where tuning has changed the model's."""
        self.engine, self.model, self.device, self._floats = engine, cast(Any, engine.root), device, floats or {}
        known = {plain_name(name): name for name in engine.quantizers}
        self.parameters = {known.get(plain_name(name), name): p for name, p in self.model.named_parameters()}
        self._adapters = {layer.base_layer: layer for layer in adapted_layers(self.model)}
        self._names: dict[Any, str] = {parameter: name for name, parameter in self.parameters.items()}
        self.quantizers = {n: q for n, q in engine.quantizers.items() if isinstance(q, BlockQuantizer) and q.enabled}
        sites = (site for site in engine.plan.sites() if any(site.weights))
        self.inputs = {site.weight: engine.quantizers[name] for site in sites for name in site.inputs.values()}
        self._first: nn.Module = _holder(self.model.get_input_embeddings())
        self._last: nn.Module = _holder(self.model.get_output_embeddings())
        self._aliases, self.fixed = dict[nn.Module, str](), dict[str, str | None]()
        self._set_ends_apart()
        self._adapted = {self._weight_of(base): layer for base, layer in self._adapters.items()}
        lists = (module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        self.blocks = list(max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters())))
        self.layers = [
            {name: layer for layer in block.modules() if (name := self._weight_of(layer)) in self.quantizers}
            for block in self.blocks
        ]
        self.embedding, self.head = self._weight_of(self._first), self._weight_of(self._last)
        inner = {module for part in (*self.blocks, engine, self._first, self._last) for module in part.modules()}
        self._outer = [module for module in self.model.modules() if module not in inner]
        self.beside_blocks = [name for module in (self._last, *self._outer) for name in self._own(module).values()]
        self._sides = sum(sum(self.parameters[name].shape) for layers in self.layers for name in layers)
        self._count = sum(parameter.numel() for block in self.blocks for parameter in block.parameters())

    def _own(self, module: nn.Module) -> dict[str, str]:
        """Return the names of a module's own parameters, by attribute."""
        names = {key: self._names.get(p, "") for key, p in tensor_tables(module)[0].items() if p is not None}
        return names | ({"weight": self._aliases[module]} if module in self._aliases else {})

    def _weight_of(self, module: nn.Module) -> str:
        return self._own(module).get("weight", "")

    def _set_ends_apart(self) -> None:
        """Give the embedding and the head names of their own, where no value of a parameter puts them on a grid.

        That is so if they share a parameter or a quantizer and yet differ, as under LoRA, or have trained tokens.
        """
        ends = {"embedding": self._first, "head": self._last}
        names = {role: self._weight_of(end) for role, end in ends.items()}
        if not all(names.values()):
            return
        used = {role: _quantizer_of(self.engine, end) for role, end in ends.items()}
        adapters = {role: self._adapters[end] for role, end in ends.items() if end in self._adapters}
        apart = {role for role in ends if used[role] not in (None, names[role])}
        apart |= {role for role, layer in adapters.items() if has_tokens(layer)}
        is_shared = names["embedding"] == names["head"] or used["embedding"] == used["head"] is not None
        quantizers = dict(self.quantizers)
        for role in (role for role in ends if role in apart or (is_shared and (apart or adapters))):
            self._aliases[ends[role]], self.fixed[role] = role, used[role]
            self.parameters[role] = self.parameters[names[role]]
            if (name := used[role]) in quantizers:
                self.quantizers.pop(name, None)
                self.quantizers[role] = quantizers[name]
            if name in self.inputs:
                self.inputs[role] = self.inputs[name]

    def present(self, name: str) -> Tensor:
        """Return a parameter as the model has it now. LoRA's adapters are part of it, and do not run."""
        return self._with_adapters(name, self.parameters[name].detach())

    def original(self, name: str) -> Tensor:
        """Return a parameter as the float model has it."""
        stored = self.parameters[name]
        return self._with_adapters(name, self._floats.get(plain_name(self._names[stored]), stored).detach().to(stored))

    def _with_adapters(self, name: str, values: Tensor) -> Tensor:
        return values + adapter_delta(self._adapted[name]) if name in self._adapted else values

    def without_adapters(self) -> contextlib.AbstractContextManager[None]:
        return _swapped([(vars(layer), "forward", layer.base_layer) for layer in self._adapters.values()])

    def write(self, name: str, values: Tensor) -> None:
        if name in self._adapted:
            values = values.float() - adapter_delta(self._adapted[name]).to(values.device)
        self.parameters[name].copy_(values)

    def here(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None)

    def _on(self, modules: Any, weights: Weights) -> contextlib.AbstractContextManager[None]:
        """Have these modules compute with ``weights``."""
        changes: list[tuple[dict[str, Any], str, Any]] = []
        for module in modules:
            parameters, buffers = tensor_tables(module)
            changes += [(parameters, key, self.here(weights(name))) for key, name in self._own(module).items()]
            changes += [(buffers, key, self.here(buffer)) for key, buffer in buffers.items() if buffer is not None]
        return _swapped(changes)

    @contextlib.contextmanager
    def _rounding_inputs(self, layers: dict[str, nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in layers.keys() & self.inputs.keys():
                stack.enter_context(layers[name].register_forward_pre_hook(lambda _, x, q=self.inputs[name]: q(x[0])))
            yield

    def run(
        self,
        inputs: Inputs,
        weights: Weights,
        *,
        rounds: bool = False,
        embedded: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return what the head takes, with quantized activations if it ``rounds``.

        ``embedded`` sees the embedding's result, and may replace it.
        """
        tokens = next(iter(inputs.tensors())).numel()
        room = _SAVED_BYTES if self.parameters[self.embedding].device == self.device else 0
        kept = len(self.blocks) * room / (4 * (tokens * self._sides + self._count))

        def block(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            def call(*args: Any) -> Any:
                layers = self.layers[index] if rounds else {}
                with self._on(self.blocks[index].modules(), weights), self._rounding_inputs(layers):
                    return forward(*args, **kwargs)

            reruns = torch.is_grad_enabled() and index + 1 > kept
            return checkpoint(call, *args, use_reentrant=False) if reruns else call(*args)

        hidden = self._forward(inputs, weights, block, embedded)
        return self.inputs[self.head](hidden) if rounds and self.head in self.inputs else hidden

    def first_input(self, inputs: Inputs, weights: Weights) -> Tensor:
        """Return what the first block takes."""

        def block(index: int, forward: Any, hidden: Tensor, /, *_: Any, **__: Any) -> Any:
            raise _Done(hidden)

        return self._forward(inputs, weights, block)

    @contextlib.contextmanager
    def block(self, index: int, weights: Weights) -> Iterator[Callable[[Inputs, Tensor], Tensor]]:
        """Yield the function from a batch and what one block takes of it to what the block gives.

        The model's own forward makes the block's other arguments, such as masks.
        """

        def run(inputs: Inputs, hidden: Tensor) -> Tensor:
            def block(at: int, forward: Any, given: Tensor, /, *args: Any, **kwargs: Any) -> Any:
                if at < index:
                    return given
                raise _Done(forward(self.here(hidden), *args, **kwargs))

            return self._forward(inputs, self.original, block)

        with self._on(self.blocks[index].modules(), weights):
            yield run

    def _forward(
        self, inputs: Inputs, weights: Weights, block: Callable[..., Any], embedded: Any = None, head: Any = None
    ) -> Any:
        """Return what a ``head`` of the caller's leads to. Without one, end at the model's, and return its input."""
        look_up = self._first.forward

        def embedding(ids: Tensor) -> Tensor:
            table = weights(self.embedding)
            rows = self.here(table[ids.flatten().to(table.device)])
            with _swapped([(tensor_tables(self._first)[0], "weight", rows), (vars(self._first), "padding_idx", None)]):
                result = look_up(torch.arange(ids.numel(), device=self.device).view(ids.shape))
            return result if embedded is None else embedded(result)

        def end(hidden: Tensor) -> None:
            raise _Done(hidden)

        forwards: dict[Any, Any] = {
            b: functools.partial(block, index, b.forward) for index, b in enumerate(self.blocks)
        }
        forwards |= {self._first: embedding, self._last: head or end}
        inputs = inputs.map(lambda tensor: tensor.to(self.device))
        given = {key: value for key, value in inputs.kwargs.items() if key != "labels"}
        try:
            swaps = [(vars(module), "forward", forward) for module, forward in forwards.items()]
            with self._on(self._outer, weights), self.without_adapters(), _swapped(swaps):
                return Inputs(inputs.args, given | {"use_cache": cache_keyword(self.model) in given}).run(
                    self.model, "the model rejected a batch"
                )
        except _Done as done:
            return done.args[0]

    def logits(self, hidden: Tensor, weights: Weights, note: Callable[[Tensor], None] | None = None) -> Tensor:
        """Take rows of the last hidden state the model's own way to their logits, with any bias, factor or cap.

        The model's forward runs on one token for each row, skips the blocks, and hands the rows to the head. In
        backward, ``note`` gets the gradient at the head's result.
        """
        layer = self._last.forward

        def head(_: Tensor) -> Tensor:
            with self._on([self._last], weights):
                result = layer(hidden.unsqueeze(1))
            if note is not None:
                result.register_hook(note)
            return result

        def skipped(index: int, forward: Any, given: Tensor, /, *_: Any, **__: Any) -> Tensor:
            return given

        inputs = Inputs((), {"input_ids": torch.zeros(len(hidden), 1, dtype=torch.int64, device=self.device)})
        with self.engine.running(None):
            return self._forward(inputs, weights, skipped, head=head)[0][:, 0]

    def follows_forward(self) -> bool:
        """Whether ``logits`` gives those of a real forward, from what the model's own head takes there."""
        ids, taken = torch.arange(_TRIED_TOKENS, device=device_of(self.model)).unsqueeze(0), list[Tensor]()
        hook = self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0]))
        with hook, evaluating(self.model), self.engine.running(None):
            wanted = self.here(self.model(input_ids=ids, use_cache=False)[0])[0].nan_to_num(0, 0, 0)
            hook.remove()
            if len(taken) != 1 or taken[0].shape[:-1] != ids.shape:
                return False
            found = self.logits(self.here(taken[0][0]), self.present).nan_to_num(0, 0, 0)
        return found.shape == wanted.shape and bool((found - wanted).norm() <= _SAME_LOGITS * wanted.norm())

    @contextlib.contextmanager
    def watching(self, layers: dict[str, nn.Module], watcher: Watcher) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, layer in layers.items():
                stack.enter_context(layer.register_forward_hook(lambda _, x, y, name=name: watcher(name, x[0], y)))
            yield

    def real(self, inputs: Inputs) -> Tensor:
        """Return, flat, 1 for each token of a batch and 0 for padding."""
        mask = inputs.kwargs.get("attention_mask", inputs.args[1] if len(inputs.args) > 1 else None)
        ids: Any = inputs.kwargs.get("input_ids", inputs.args[0] if inputs.args else None)
        return self.here((torch.ones_like(ids) if mask is None else mask != 0).float().flatten())


class Head:
    """``Stack.logits`` with weights that are made once.

    Attributes:
        tokens: the size of the vocabulary.
    """

    def __init__(self, stack: Stack, weights: Weights) -> None:
        self._stack, self._own = stack, {name: stack.here(weights(name).detach()) for name in stack.beside_blocks}
        self.tokens = len(self._own[stack.head])

    def _weights(self, name: str) -> Tensor:
        return self._own[name] if name in self._own else self._stack.parameters[name].detach()

    def __call__(self, hidden: Tensor, note: Callable[[Tensor], None] | None = None) -> Tensor:
        return self._stack.logits(hidden, self._weights, note)


def _quantizer_of(engine: Engine, layer: nn.Module) -> str | None:
    """Return the name of the quantizer that a layer's weight goes through."""
    scope = engine.plan.scopes.get(getattr(vars(layer).get("forward"), "path", ""))
    sites = (site for keyed in (scope.sites.values() if scope else ()) for site in keyed.values())
    return next((site.weight for site in sites if any(site.weights)), None)


def _holder(layer: Any) -> nn.Module:
    """Return the layer that holds this one's weight. PEFT wraps those that it adapts or replaces."""
    layer = getattr(layer, "token_adapter", layer)
    weight = getattr(getattr(layer, "base_layer", layer), "weight", None)
    return next((inner for inner in layer.modules() if tensor_tables(inner)[0].get("weight") is weight), layer)
