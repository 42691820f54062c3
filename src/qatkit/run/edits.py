"""Noticing changes to a model after ``prepare``. The plan follows those that it can, and the user hears of the rest.

Each outermost call compares the modules' children and hooks with those of the last. That is cheap, and the check itself
runs only if they differ.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from qatkit.plan import Scope, module_of
from qatkit.recording.adapters import merge_adapters
from qatkit.recording.calls import tensors_in
from qatkit.recording.frames import ScopedForward, lookup
from qatkit.run.engine import Engine
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.torch_internals import children, hook_tables, version

Modules = dict[str, nn.Module]

_ADVICE = "calibrate again, or better make the change before prepare"


class Edits:
    """Watches the model of one engine.

    Attributes:
        seen: the children and the hooks of every module at the last check, or None to have the next call check.
        paths: for each prepared module, the path that the plan knows it by. Wrappers such as LoRA's move a module.
        late_hooks: the hooks that came after the first check and are yet to be watched, by path, table and key.
    """

    def __init__(self, engine: Engine, wrap: Callable[[nn.Module, str], ScopedForward]) -> None:
        self.engine, self.wrap = engine, wrap
        self.seen: list[Any] | None = None
        self.paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._tables: list[tuple[Any, ...]] = []
        self._hooks: set[int] | None = None
        self._reported: set[str] = set()
        self.late_hooks: list[tuple[str, dict[int, Any], int]] = []

    def _now(self) -> list[Any]:
        return [(*parts.values(), *after, *before) for parts, after, before in self._tables]

    def check(self) -> None:
        if self.seen is not None and self.seen == self._now():
            return
        engine, ours = self.engine, set(self.engine.modules())
        modules = {path: module for path, module in engine.root.named_modules() if module not in ours}
        merge_adapters(engine.root)
        for module in modules.values():
            for forward in vars(module).values():
                if isinstance(forward, ScopedForward) and self._is_lost_copy(forward.owner, modules):
                    forward.owner = engine
                if isinstance(forward, ScopedForward) and forward.owner is engine and forward.method == "forward":
                    self.paths[module] = forward.path
                    engine.layers.setdefault(forward.path, (_class_of(module), forward.has_weights))
        prepared = {self.paths[module]: module for module in modules.values() if module in self.paths}
        fresh = {path: module for path, module in modules.items() if module not in self.paths}
        replaced = {path: module for path, module in fresh.items() if path in engine.layers and path not in prepared}
        self._check_folds(prepared | replaced)
        changes = [change for change in self._changes(prepared, fresh, replaced) if change not in self._reported]
        self._reported.update(changes)
        for path, module in replaced.items():
            self.paths[module], self.wrap(module, path).has_weights = path, engine.layers[path][1]
        self._follow_parametrizations(prepared | replaced)
        engine.mount()
        engine.fast_path = None
        self._tables = [(children(module), *hook_tables(module)[:2]) for module in modules.values()]
        hooks = [(path, table, key) for path, m in modules.items() for table in hook_tables(m)[:2] for key in table]
        self.late_hooks += [entry for entry in hooks if self._hooks is not None and entry[2] not in self._hooks]
        self._hooks, self.seen = {key for *_, key in hooks}, self._now()
        if changes:
            more = f" (and {len(changes) - 1} more changes)" * (len(changes) > 1)
            warn(f"{changes[0]}{more}; {_ADVICE}")

    def _is_lost_copy(self, owner: Any, modules: Modules) -> bool:
        """Whether ``owner`` is a stray copy of our engine, as arises when PEFT copies a layer to save it."""
        is_other = isinstance(owner, Engine) and owner is not self.engine
        return is_other and owner.plan.scopes == self.engine.plan.scopes and owner.root not in modules.values()

    def _scopes(self) -> Iterator[tuple[str, Scope]]:
        return ((module_of(name, self.engine.layers), scope) for name, scope in self.engine.plan.scopes.items())

    def _check_folds(self, present: Modules) -> None:
        for path, scope in self._scopes():
            for site in scope.all_sites():
                if path not in present or site.fold is None:
                    continue
                try:
                    norm, mean = present[site.fold.module], lookup(self.engine.root, site.fold.mean)
                except (KeyError, AttributeError):
                    mean = None
                is_its_own = site.fold.mean.rpartition(".")[0] == site.fold.module
                if not isinstance(mean, Tensor) or (is_its_own and not _holds(norm, mean)):
                    raise QuantizationError(
                        f"the batch norm {site.fold.module}, which is folded into {site.name}, was moved, removed or "
                        "replaced after prepare. export folds it by itself; make other changes before prepare"
                    )
                if site.fold.eps_name is None:
                    names = [name for name, held in vars(norm).items() if type(held) is float and held == site.fold.eps]
                    site.fold.eps_name = next((name for name in names if "eps" in name.lower()), "")

    def _changes(self, prepared: Modules, fresh: Modules, replaced: Modules) -> Iterator[str]:
        """Yield a message for each change after which a range may no longer fit."""
        engine = self.engine
        sites = [(path, site) for path, scope in self._scopes() for site in scope.all_sites()]
        read = {name for path, site in sites if path in prepared or path in replaced for name in site.inputs.values()}
        for path, module in replaced.items():
            before, now = engine.layers[path][0], _class_of(module)
            names = [name for owner, site in sites if owner == path for name in site.quantizers()]
            is_alike = before == now or ("BatchNorm" in before and "BatchNorm" in now)
            if any(engine.quantizers[name].learned is not None and name not in read for name in names) and is_alike:
                yield f"{path} was replaced after prepare, and its learned steps are still those of the old layer"
            elif not is_alike and (now != "Identity" or any(s.output in read for p, s in sites if p == path)):
                yield f"{path} was replaced after prepare, a {before} by a {now}, so the ranges after it no longer fit"
        for path, site in sites:
            if site.output in read and path not in prepared and path not in replaced:
                yield f"{path} was removed after prepare, so the ranges after it no longer fit"
        for path, module in fresh.items():
            is_new = path not in replaced and not any(part in self.paths for part in module.modules())
            holder = lookup(engine.root, path.rpartition(".")[0])
            if is_new and holder in self.paths and isinstance(holder, nn.Sequential | nn.ModuleList):
                yield f"{path} was added after prepare, so it runs in float and the ranges after it no longer fit"

    def _follow_parametrizations(self, present: Modules) -> None:
        """Relabel the weights that have gained or lost a parametrization, so that their sites are still found."""
        root = self.engine.root
        for path, scope in self._scopes():
            for read in list(scope.reads) if path in present else ():
                owner, _, name = read[1:].rpartition(".") if read[0] == "/" else (path, "", read)
                if owner in present and parametrize.is_parametrized(present[owner], name):
                    chain = f"{owner}.parametrizations.{name}".lstrip(".")
                    scope.reads.remove(read)
                    scope.relabel(read, chain)
                    scope.calls[f"{chain}()#0"] = chain
                    if (module := lookup(present[owner], f"parametrizations.{name}")) not in self.paths:
                        self.paths[module], self.wrap(module, chain).has_weights = chain, True
            for chain in {key.rpartition("(")[0] for key in scope.calls if "parametrizations." in key}:
                owner, _, name = f".{chain}".rpartition(".parametrizations.")
                owner = owner.removeprefix(".")
                if "." not in name and owner in present and not parametrize.is_parametrized(present[owner], name):
                    read = f"/{owner}.{name}".replace("/.", "/")
                    if read not in scope.reads and isinstance(lookup(root, read[1:]), Tensor):
                        scope.reads.append(read)
                        scope.relabel(chain, read)

    @contextlib.contextmanager
    def watching_late_hooks(self) -> Iterator[None]:
        """For one call, see whether the hooks that have come since the last check only look, or change something."""
        late = [(path, table, key, table[key]) for path, table, key in self.late_hooks if key in table]
        self.late_hooks = []
        late = [entry for entry in late if not getattr(entry[3], "__module__", "").startswith("torch.")]

        def watched(path: str, hook: Any) -> Any:
            def call(module: nn.Module, *given: Any) -> Any:
                tensors = [tensor for tensor in tensors_in(given) if not tensor.is_inference()]
                before, result = list(map(version, tensors)), hook(module, *given)
                is_new = any(all(tensor is not other for other in tensors_in(given)) for tensor in tensors_in(result))
                if path and (is_new or before != list(map(version, tensors))):
                    warn(f"a hook that came after prepare changes what {path} takes or gives; {_ADVICE}")
                return result

            return call

        try:
            for path, table, key, hook in late:
                table[key] = watched(path, hook)
            yield
        finally:
            for _, table, key, hook in late:
                if key in table:
                    table[key] = hook


def _holds(module: nn.Module, tensor: Tensor) -> bool:
    """Whether a module has this tensor as a buffer or, as in a converted model, as a plain attribute."""
    return any(tensor is held for held in (*module.buffers(), *vars(module).values()))


def _class_of(module: nn.Module) -> str:
    return parametrize.type_before_parametrizations(module).__name__
