"""The rounded weights of a run. They wait on disk until the run has shown that they are better."""

from collections import defaultdict
from collections.abc import Mapping

from qatkit.formats.blocks import BlockScales
from qatkit.quantizers.scale_search import Rounded
from qatkit.support.collectives import from_all_ranks, this_rank
from qatkit.support.store import Store, Tensors

_PARTS = ("levels", "units", "multipliers")  # Checkpoints store these names. The second is the super-blocks' scales.


class RoundedStore:
    """Holds each by the name of its weight."""

    def __init__(self, store: Store) -> None:
        self._store = store.part("rounded")

    def __contains__(self, name: str) -> bool:
        return name in self._store

    def put(self, rounded: Mapping[str, Rounded]) -> None:
        """All ranks call this with the same weights. Those that share the first one's folder write nothing."""
        for is_my_turn in (this_rank() == 0, this_rank() > 0):
            for name, (levels, scales) in rounded.items() if is_my_turn else ():
                if name not in self:
                    parts = zip(_PARTS, (levels, *scales), strict=True)
                    self._store.put(name, {part: tensor for part, tensor in parts if tensor is not None})
            from_all_ranks(None)

    def get(self, name: str) -> Rounded:
        tensors = self._store.get(name)
        levels, *scales = (tensors[part] for part in _PARTS if part in tensors)
        return Rounded(levels, BlockScales(*scales))

    def load(self, state: Tensors) -> None:
        """Take the tensors of a checkpoint of version 1 or 2, whose keys have the form "name/part"."""
        by_name = defaultdict[str, Tensors](dict)
        for key, tensor in state.items():
            name, _, part = key.rpartition("/")
            by_name[name][part] = tensor
        for name, tensors in by_name.items():
            self._store.put(name, tensors)
