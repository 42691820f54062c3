"""A model's parameters by name, as they are now and as the float model has them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.models.adapters import adapted_layers, adapted_parameter, adapter_delta
from qatkit.models.reference import plain_name
from qatkit.models.spec import ModelSpec
from qatkit.quantizers.block_quantizer import BlockQuantizer, KeptQuantizer
from qatkit.recording.adapters import has_tokens
from qatkit.run.engine import Engine
from qatkit.support import scratch
from qatkit.support.torch_internals import tensor_tables

WeightSource = Callable[[str], Tensor]
"""Returns a parameter's values by its name, in any float type and on any device."""


@dataclass
class LazyTable:
    """Stands for a table whose rows are made only as they are read. Gemma 4 has half its weights in one.

    Attributes:
        device: where the indices have to be.
    """

    rows: Callable[[Tensor | slice], Tensor]
    shape: torch.Size
    device: torch.device

    def __getitem__(self, ids: Tensor | slice) -> Tensor:
        return self.rows(ids)


class ModelWeights:
    """Names a model's parameters. Its methods ``present``, ``original`` and ``quantized`` are weight sources.

    LoRA's adapters count as a part of the weight that they add to.

    Attributes:
        parameters: by the name of their quantizer, or else by their own.
        quantizers: those of the weights whose scales are searched block by block, as for a language model's runtime.
        kept: the names of the weights that keep the codes of their checkpoint.
        input_quantizers: by the name of a layer's weight, the quantizer of its input.
        adapters: PEFT's layers, by the layer that each one wraps.
        embedding: the name of that weight, or "", and ``head`` likewise. They are the same if the two are tied.
        tables: the names of the embedding, the head and other large tables, which a source may give as ``LazyTable``.
        fixed: the names of the embedding and the head where these can't be rounded, with the quantizer's name for each.
    """

    def __init__(self, engine: Engine, spec: ModelSpec, floats: dict[str, Tensor] | None, device: torch.device) -> None:
        """``floats`` are the float model's tensors, where tuning has changed the model's. ``device`` quantizes."""
        self._device = device
        known = {plain_name(name): name for name in engine.quantizers}
        self.parameters = {known.get(plain_name(name), name): p for name, p in engine.root.named_parameters()}
        self.quantizers = {n: q for n, q in engine.quantizers.items() if isinstance(q, BlockQuantizer) and q.enabled}
        self.kept = {name for name, quantizer in self.quantizers.items() if isinstance(quantizer, KeptQuantizer)}
        sites = (site for site in engine.plan.sites() if any(site.weights))
        self.input_quantizers = {s.weight: engine.quantizers[name] for s in sites for name in s.inputs.values()}
        self.adapters = {layer.base_layer: layer for layer in adapted_layers(engine.root)}
        self.fixed: dict[str, str | None] = {}
        self._floats, self._aliases = floats or {}, dict[nn.Module, str]()
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in self.parameters.items()}
        if spec.embedding is not None and spec.head is not None:
            self._set_ends_apart(engine, {"embedding": spec.embedding, "head": spec.head})
        places = {layer: adapted_parameter(layer) for layer in self.adapters.values()}
        self._adapted = {self.names_in(base).get(key, ""): layer for layer, (base, key) in places.items()}
        self.embedding, self.head = self.weight_of(spec.embedding), self.weight_of(spec.head)
        ends = (spec.embedding, *[spec.head] * isinstance(spec.head, nn.Linear))
        self.tables = {self.weight_of(table) for table in (*spec.tables, *ends)}

    def names_in(self, module: nn.Module) -> dict[str, str]:
        """Return the names of a module's own parameters, by attribute."""
        names = {key: self._names.get(p, "") for key, p in tensor_tables(module)[0].items() if p is not None}
        return names | ({"weight": self._aliases[module]} if module in self._aliases else {})

    def weight_of(self, module: nn.Module | None) -> str:
        """Return the name of a layer's weight, or "" if it has none of its own."""
        return "" if module is None else self.names_in(module).get("weight", "")

    def is_stack(self, name: str) -> bool:
        """Whether a quantized weight holds a matrix for each expert."""
        return name in self.quantizers and name in self.parameters and self.parameters[name].dim() == 3

    def matrix_count(self, name: str) -> int:
        return len(self.parameters[name]) if self.is_stack(name) else 1

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """Return how many outputs and inputs a quantized weight has, or each expert's matrix in it."""
        rows, inputs = self.quantizers[name].as_rows(self.parameters[name].to("meta")).shape
        return rows // self.matrix_count(name), inputs

    def _set_ends_apart(self, engine: Engine, ends: dict[str, nn.Module]) -> None:
        """Give the embedding and the head names of their own, where no value of a parameter puts them on a grid.

        That is so if they share a parameter or a quantizer and yet differ, as under LoRA, or have trained tokens.
        """
        names = {role: self.weight_of(end) for role, end in ends.items()}
        if not all(names.values()):
            return
        used = {role: _quantizer_of(engine, end) for role, end in ends.items()}
        adapters = {role: self.adapters[end] for role, end in ends.items() if end in self.adapters}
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
            if name in self.input_quantizers:
                self.input_quantizers[role] = self.input_quantizers[name]

    def present(self, name: str) -> Tensor:
        """Return a parameter as the model has it now."""
        return self._with_adapters(name, self.parameters[name].detach())

    def original(self, name: str) -> Tensor:
        """Return a parameter as the float model has it."""
        stored = self.parameters[name]
        return self._with_adapters(name, self._floats.get(plain_name(self._names[stored]), stored).detach().to(stored))

    @torch.no_grad()
    def quantized(self, name: str) -> Any:
        """Return a parameter as the model has it now, through its quantizer if it has one."""
        weight, quantizer = self.present(name), self.quantizers.get(name)
        if quantizer is None:
            return weight
        grid = quantizer.grid(weight)

        def part(some: Tensor | slice) -> Tensor:
            own = grid.map(lambda x: x[some].to(self._device))
            return quantizer.quantize(weight[some].to(self._device).float(), own)

        return LazyTable(part, weight.shape, weight.device) if name in self.tables else part(slice(None))

    def _with_adapters(self, name: str, values: Tensor) -> Tensor:
        return values + adapter_delta(self._adapted[name]) if name in self._adapted else values

    def write(self, values: Iterable[tuple[str, Tensor]]) -> None:
        """Change parameters so that ``present`` gives these values.

        One that is mapped from a file gets another file. All of those are written first, since the disk may run full.
        """
        ready: Iterable[tuple[Tensor, Tensor]]
        ready = ((self.parameters[name], self._without_adapters(name, tensor)) for name, tensor in values)
        if any(map(scratch.is_mapped, self.parameters.values())):
            ready = [(parameter, scratch.copy(tensor.to(parameter.dtype))) for parameter, tensor in ready]
        for parameter, tensor in ready:
            if scratch.is_mapped(parameter):
                parameter.data = tensor
                torch.autograd.graph.increment_version(parameter)
            else:
                parameter.copy_(tensor)

    def _without_adapters(self, name: str, values: Tensor) -> Tensor:
        if name not in self._adapted:
            return values
        return values.float() - adapter_delta(self._adapted[name]).to(values.device)


def has_block_scales(engine: Engine) -> bool:
    """Whether any weight has searched scales in blocks, as those for a language model's runtime have."""
    return any(isinstance(quantizer, BlockQuantizer) for quantizer in engine.quantizers.values())


def _quantizer_of(engine: Engine, layer: nn.Module) -> str | None:
    """Return the name of the quantizer that a layer's weight goes through."""
    scope = engine.plan.scopes.get(getattr(vars(layer).get("forward"), "path", ""))
    sites = (site for keyed in (scope.sites.values() if scope else ()) for site in keyed.values())
    return next((site.weight for site in sites if any(site.weights)), None)
