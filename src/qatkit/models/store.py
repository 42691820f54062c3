"""The rounded weights of a run. They wait on disk until the run has shown that they are better."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from qatkit.formats.blocks import BlockScales
from qatkit.formats.types import NumberType
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.quantizers.scale_search import Rounded
from qatkit.support.collectives import from_all_ranks, this_rank
from qatkit.support.store import Store, Tensors

_PARTS = ("levels", "units", "multipliers")  # Checkpoints store these names. The second is the super-blocks' scales.

Types = Mapping[str, Mapping[str, NumberType]]
"""By the name of a weight, the types to round it to. Each is under the name of its entry in a ``RoundedStore``."""


def types_of(models: Sequence[Mapping[str, BlockQuantizer]], names: Iterable[str]) -> Types:
    """Return the distinct types that the quantizers of some models give these weights."""
    return {name: {_entry(name, own[name]): own[name].number for own in models} for name in names}


def _entry(name: str, quantizer: BlockQuantizer) -> str:
    format = quantizer.format
    return f"{name}-{format.type}-{format.bits}-{quantizer.blocks.size}-{format.range}-{quantizer.blocks.shifts}"


class RoundedStore:
    """Gives each weight in the type of its quantizer. It may hold other types too, for other recipes."""

    def __init__(self, store: Store, quantizers: Mapping[str, BlockQuantizer]) -> None:
        self._store, self._quantizers = store.part("rounded"), quantizers

    def entry(self, name: str) -> str:
        return _entry(name, self._quantizers[name])

    def __contains__(self, name: str) -> bool:
        return self.entry(name) in self._store

    def lacking(self, types: Types) -> set[str]:
        """Return the weights that it does not have in all of their types."""
        return {name for name, entries in types.items() if not all(entry in self._store for entry in entries)}

    def put(self, by_entry: Mapping[str, Rounded]) -> None:
        """All ranks call this with the same weights. Those that share the first one's folder write nothing."""
        for is_my_turn in (this_rank() == 0, this_rank() > 0):
            for entry, (levels, scales) in by_entry.items() if is_my_turn else ():
                if entry not in self._store:
                    parts = zip(_PARTS, (levels, *scales), strict=True)
                    self._store.put(entry, {part: tensor for part, tensor in parts if tensor is not None})
            from_all_ranks(None)

    def get(self, name: str) -> Rounded:
        tensors = self._store.get(self.entry(name))
        levels, *scales = (tensors[part] for part in _PARTS if part in tensors)
        return Rounded(levels, BlockScales(*scales))

    def put_output_hessian(self, name: str, blocks: Tensor) -> None:
        """Keep it for a weight that training will round again."""
        self._store.own.put(f"outputs-{name}", {"": blocks.to(torch.bfloat16)})

    def output_hessian(self, name: str) -> Tensor | None:
        return self._store.own.get(f"outputs-{name}")[""] if f"outputs-{name}" in self._store.own else None

    def load(self, state: Tensors) -> None:
        """Take the tensors of a checkpoint of version 1 or 2, whose keys have the form "name/part"."""
        by_name = defaultdict[str, Tensors](dict)
        for key, tensor in state.items():
            name, _, part = key.rpartition("/")
            by_name[name][part] = tensor
        for name, tensors in by_name.items():
            self._store.put(self.entry(name), tensors)
