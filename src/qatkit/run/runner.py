"""One run of a plan on the user's module. The ``Runner`` finds each call's site and passes it to a ``Handler``."""

import functools
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from qatkit.kernels import Codes, Grid
from qatkit.plan import UNREACHED, Scope, Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import READS_FIRST, ROLES, STACK, WEIGHTED, Call, kind_of, operands_of
from qatkit.recording.equivalents import frozen_norm, is_frozen_norm
from qatkit.recording.frames import Frame, Interceptor, ScopedForward, lookup, named_arguments
from qatkit.run import padding
from qatkit.run.engine import Engine
from qatkit.run.leaves import leaf_for
from qatkit.run.saved_tensors import run_max_pool
from qatkit.support import torch_internals
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.torch_internals import (
    in_backward,
    in_function_forward,
    pop_mode,
    push_mode,
    saved_tensor_hooks,
    version,
)

Write = Literal["never", "may", "must"]
"""Whether a quantizer's result goes into the memory of its input."""
Grids = dict[int, Grid | None]
EXPERT_ROWS = 1
"""Among the inputs of a stack's site, the place of the rows that its matrices multiply. They are no operand of it."""

_UNKNOWN = Scope()
# Autograd does not save the results of these, so the quantizer after them can overwrite them.
_UNSAVED_RESULT = frozenset({
    "conv", "conv_transpose", "batch_norm", "add", "sub", "mul", "cat", "avg_pool", "mean", "hardswish", "gelu",
})  # fmt: skip
_READS_LAYOUT = frozenset({"shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "stride", "data_ptr"})
# Through these a model can write to a tensor and leave its version as it was. ``x.data = y`` is a "set".
_REACHES_MEMORY = frozenset({"data", "set", "numpy", "array", "untyped_storage", "storage", "dlpack"})
_STACKS_IN_A_LAYER = 3
_SPECIAL = WEIGHTED | _REACHES_MEMORY | {"max_pool", "multi_head_attention_forward", "embedding_bag"}
_cached_kind_of = functools.lru_cache(4096)(kind_of)


class OnGrid(NamedTuple):
    """A quantized tensor and its grid; no grid if it was left in float."""

    values: Tensor
    grid: Grid | None = None
    codes: Codes | None = None


class Handler:
    """Decides what happens at a site. This base class computes the float model; subclasses simulate, observe or export.

    Attributes:
        requantizes: whether, in eval, ``activation`` also gets the inputs that an earlier site has already quantized.
        sites: the names of the sites to handle, or None for all. The others run in float.
        op: if set, it is called with the runner and every op, and must pass the op on to ``Runner.dispatch``.
    """

    requantizes = False
    sites: Collection[str] | None = None
    op: Any = None

    def forward(self, run: "Runner", call: Callable[[], Any]) -> Any:
        """Make the outermost call."""
        return call()

    def activation(self, run: "Runner", quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        """Clamp ``x`` to ``clip``, which is a ReLU that the quantizer has absorbed, and quantize it."""
        x = clamp(x, clip, write)
        return OnGrid(run.transformed(quantizer, x, write, quantizing=False))

    def grid_upstream(self, run: "Runner", quantizer: Quantizer, x: Tensor) -> Grid | None:
        """Return the grid that an earlier site put ``x`` on."""
        return None

    def compute(self, run: "Runner", site: Site, call: Call, grids: Grids) -> Any:
        """Run the op on inputs that have been through their quantizers."""
        if any(site.weights) and (quantizer := run.engine.quantizers[site.weight]).transform is not None:
            weight = ROLES[site.kind].weight
            call.set(weight, quantizer.transform(call.get(weight), False))
        return call.run()

    def unplanned(self, run: "Runner", name: str) -> None:
        """Take note of a weighted op that has no site."""
        if not torch.compiler.is_compiling() and name not in run.engine.unplanned:
            run.engine.unplanned.add(name)
            warn(f"{name} runs in float: {UNREACHED}")


FLOAT = Handler()


def clamp(x: Tensor, clip: Clip, write: Write) -> Tensor:
    """Apply the ReLU that a quantizer has absorbed, for when the quantizer itself does not run."""
    if clip is None:
        return x
    if clip == (0.0, math.inf):
        return F.relu(x, inplace=write == "must")
    return F.hardtanh(x, *clip, inplace=write == "must")


def map_expert_rows(call: Call, change: Callable[[Tensor, Tensor], Tensor]) -> None:
    """If a call among experts is a product, put ``change(rows, matrices)`` in the place of its rows."""
    if len(call.args) < 2 or not (call.kind in ("linear", "matmul") or call.kind.startswith("grouped_mm")):
        return
    first, second = call.args[:2]
    if call.kind == "matmul" and second.shape[-1] == 1 and second.dim() > 1:  # Each matrix times one column.
        call.args[1] = change(second.mT, first).mT
    else:
        call.args[0] = change(first, second)


def _batch_norm(result: Tensor, training: bool = True) -> Tensor:
    """Stand in for a ``SyncBatchNorm``'s op, so that its site gets the result. Its name makes it a batch norm."""
    return result


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, torch_internals.BatchNorm) or is_frozen_norm(module)


def _is_matrix(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and weight.dim() > 1


class _LiveFrame(Frame):
    """A frame that logs the keys it gives out, so that a checkpoint's rerun can be given the same."""

    def __init__(self, path: str, module: nn.Module, name: str | None, scope: Scope) -> None:
        super().__init__(path, module, name, scope)
        self.log: list[str] = []
        self.replayed: int | None = None
        self.auxiliary = False  # Whether only training makes this call, which then uses no activation's range.
        self.hooks = None if torch.compiler.is_compiling() else saved_tensor_hooks()

    def next_key(self, what: str, labels: str) -> str:
        if self.replayed is not None and self.replayed < len(self.log):
            self.replayed += 1
            return self.log[self.replayed - 1]
        self.log.append(super().next_key(what, labels))
        return self.log[-1]

    def recorded(self, key: str) -> str:
        """Return the key that this call had in eval, or "" if it had none."""
        keys = self.scope.in_training
        return keys.get(key, key) if keys and self.module.training else key


class Runner(Interceptor):
    """Plays the plan for one outermost call.

    Attributes:
        training: the mode of the outermost module. A batch norm put in eval by itself does not stop the ranges.
        rerun: whether this is a checkpoint's second forward, within a backward.
        step: the ``FastStep``, if this call is on the fast path.
        made: the quantizers that have run on an op's result, so that the ops after it get a tensor on their grid.
        masks: the batch's padding masks (see ``run/padding.py``).
        folded: by id, the results into which a handler has folded the batch norm that follows, which is then skipped.
        extremes: by quantizer, a tensor-parallel weight and its extremes, which were found for all such at once.
    """

    def __init__(self, engine: Engine, handler: Handler, training: bool) -> None:
        super().__init__(engine, engine.root)
        self.engine, self.handler, self.training = engine, handler, training
        self.rerun = not torch.compiler.is_compiling() and in_backward()
        self.step: Any = None
        self.made: set[str] = set()
        self.masks: list[Tensor] = []
        self.folded: dict[int, Tensor] = {}
        self._folding: dict[int, str] = {}
        self.extremes: dict[str, tuple[Tensor, tuple[Tensor, Tensor]]] = {}
        self._on_disk: list[int] = []
        self._notes: dict[int, tuple[Any, Any, Any]] = {}

    def run_outermost(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        def call() -> Any:
            with self:
                result = self.run_module(forward, args, kwargs)
            if self.folded and (forward.module is self.root or torch_internals.is_exporting()):
                raise QuantizationError(
                    f"{self._folding[next(iter(self.folded))]} has a batch norm folded in, but a hook or a layer now "
                    "comes between the two, or the batch norm does not run; make such changes before prepare"
                )
            return result

        if self.training or not self.handler.requantizes:
            self.masks = padding.real_positions(named_arguments(forward.names, args, kwargs))
        try:
            return self.handler.forward(self, call)
        finally:
            self._notes.clear()
            self.step = None

    # The fast path is never compiled, so these two methods can do what ``Interceptor`` does with far fewer calls.

    def run_fast(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a child module on the fast path: as a leaf if it is one, and otherwise in a frame of its own."""
        parent: Any = self.frame
        is_usual = parent is not None and not parent.auxiliary and saved_tensor_hooks() == parent.hooks
        if not is_usual or not torch.is_grad_enabled() or (parent.hooks and not self.step.applies()):
            return self.run_module(forward, args, kwargs)
        x, path, labels = args[0] if args else None, forward.path, parent.labels
        given = labels.get(-id(x), "") if type(x) is Tensor else ""
        if not given and (kwargs or len(args) != 1 or type(x) is not Tensor):
            given = parent.first_label(operands_of(args, {}) or operands_of((), kwargs))
        stem = f"{path}({given})"
        count = parent.counts.get(stem, 0)
        key = f"{stem}#{count}"
        name = parent.scope.calls.get(parent.recorded(key) if parent.scope.in_training else key)
        scope = self.engine.plan.scopes.get(name)
        if scope is None:
            return self.run_module(forward, args, kwargs)
        leaf, result = self.engine.fast_path.leaves.get((forward, name), False), None
        if leaf is False:  # This call takes the plain path, and those of later steps the leaf.
            self.engine.fast_path.leaves[forward, name] = leaf_for(forward, scope, self.engine.quantizers)
        elif leaf is not None and type(x) is Tensor and len(args) == 1 and not kwargs:
            pop_mode()
            try:
                result = leaf(self, x)
            finally:
                push_mode(self)
        parent.counts[stem] = count + 1
        parent.log.append(key)
        if result is None:
            return self.run_frame(_LiveFrame(path, forward.module, name, scope), forward, given, args, kwargs)
        labels[-id(result)] = path if forward.has_weights else given
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = self.frame
        if self.step is None or frame is None or is_dynamo_compiling():
            return Interceptor.__torch_function__(self, func, types, args, kwargs)
        kind, scope = _cached_kind_of(func), frame.scope
        if kind in _SPECIAL or kind in scope.sites or scope.decomposed or STACK in scope.sites:
            return Interceptor.__torch_function__(self, func, types, args, kwargs)
        result = func(*args, **kwargs) if kwargs else func(*args)
        first = args[0] if args else None
        if type(result) is Tensor and (label := frame.labels.get(-id(first))) and isinstance(first, Tensor):
            frame.labels[-id(result)] = label
        elif isinstance(result, Tensor | tuple | list) and type(result) is not torch.Size:
            frame.mark(result, frame.first_label(operands_of(args, kwargs or {})))
        return result

    # Finding the site.

    def open_frame(self, forward: ScopedForward, label: str) -> Frame:
        plan, path, parent, name, auxiliary = self.engine.plan, forward.path, self.frame, None, False
        if forward.method != "forward":
            method = plan.methods[f"{path}:{forward.method}"]
            path, name = method["path"], method["scope"]
            frame = _LiveFrame(path, lookup(self.root, path), name, plan.scopes[name])
            frame.counts, frame.arguments = dict(method["counts"]), method["arguments"]
            return frame
        if isinstance(parent, _LiveFrame):
            self._follow_checkpoints(entering=True)
            key = parent.recorded(parent.next_key(path, label))
            name, auxiliary = parent.scope.calls.get(key), parent.auxiliary or not key
        # A call that was not recorded may use its module's first scope if its weights say which sites these are, or
        # if the user called the module directly and it has no other.
        if name is None and (forward.has_weights or (parent is None and f"{path}@1" not in plan.scopes)):
            name = path
        frame = _LiveFrame(path, forward.module, name, _UNKNOWN if name is None else plan.scopes.get(name, _UNKNOWN))
        frame.auxiliary = auxiliary
        return frame

    def run_forward(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        frame, module = self.frame, forward.module
        if not isinstance(frame, _LiveFrame) or "batch_norm" not in frame.scope.sites:
            return forward.original(*args, **kwargs)
        if is_frozen_norm(module):
            return frozen_norm(module, *args, *kwargs.values())
        if not (isinstance(module, nn.SyncBatchNorm) and module.training):
            return forward.original(*args, **kwargs)
        try:
            vars(module)["training"] = not self.engine.batch_norm_frozen
            result = forward.original(*args, **kwargs)
        finally:
            vars(module)["training"] = True
        # With several ranks it runs an autograd Function that no mode sees, so its result is passed to the site here.
        is_seen = any(key.startswith("batch_norm(") for key in frame.log)
        return result if is_seen else handle_torch_function(_batch_norm, (result,), result)

    def run_op(self, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.handler.op is not None:
            return self.handler.op(self, Call(func, kind, args, kwargs))
        if kind in _REACHES_MEMORY and not self.compiled:
            if self.step is not None:
                self.step.stale = True
            if args and isinstance(args[0], nn.Parameter):
                self._notes.pop(id(args[0]), None)
        sites = _UNKNOWN.sites if self.frame is None else self.frame.scope.sites
        if kind not in sites and kind not in WEIGHTED and STACK not in sites:
            if kind == "max_pool" and torch.is_grad_enabled() and not torch.compiler.is_compiling():
                return run_max_pool(Call(func, kind, args, kwargs))
            return func(*args, **kwargs)
        return self.dispatch(Call(func, kind, args, kwargs))

    def dispatch(self, call: Call) -> Any:
        """Run ``call`` at its site, or as it is if it has none."""
        frame, kind = self.frame, call.kind
        if not isinstance(frame, _LiveFrame):
            return call.run()
        stacks, sites = frame.scope.sites.get(STACK), frame.scope.sites.get(kind)
        if sites is not None or stacks is not None:
            self._follow_checkpoints(entering=False)
        key = "" if sites is None else frame.op_key(call)
        if stacks is not None and kind not in _READS_LAYOUT:
            map_expert_rows(call, lambda rows, matrices: self._expert_rows(stacks.get(frame.label(matrices)), rows))
            call.map_operands(lambda index, x: x if index and kind in READS_FIRST else self._stack(stacks, x))
        if sites is not None:
            site = sites.get(recorded := frame.recorded(key))
            if site is None and kind in WEIGHTED and "()#" not in key:
                # The same weight, used more often than in the example.
                site = sites.get(key.rpartition("#")[0] + "#0")
            if site is None and kind == "batch_norm" and _is_norm(frame.module):
                site = next(iter(sites.values()))  # It has taken the place of another kind of batch norm.
            if site is not None:
                return self.run_site(site, call, frame.auxiliary or not recorded)
        if kind in WEIGHTED and stacks is None and any(_is_matrix(weight) for weight in call.weights()):
            self.handler.unplanned(self, f"{frame.path}:{kind}")
        return call.run()

    def _stack(self, sites: dict[str, Site], x: Tensor) -> Tensor:
        """Return ``x``, quantized if it holds a matrix for each expert. What is made from that has its label too."""
        if self.frame is None or (label := self.frame.label(x)) not in sites:
            return x
        # Under adapters or ``functional_call``, a plain tensor has taken the parameter's place.
        if not isinstance(x, nn.Parameter) and x is not getattr(self.frame.module, label, None):
            return x
        return self.run_site(sites[label], Call(lambda stack: stack, STACK, [x], {}))

    def _expert_rows(self, site: Site | None, rows: Tensor) -> Tensor:
        """Return the rows that a stack's matrices multiply, quantized if its site says so."""
        if site is None or not site.inputs or (self.handler.sites is not None and site.name not in self.handler.sites):
            return rows
        quantizer = self.engine.quantizers[site.inputs[EXPERT_ROWS]]
        return self.handler.activation(self, quantizer, rows, None, "never").values

    def _follow_checkpoints(self, *, entering: bool) -> None:
        """Have each checkpoint that began in the running module's own forward rerun with this frame restored.

        Backward reruns it with that module off the stack. Its ops would run in float and its children could not tell
        which of their calls this is, and the gradients would be wrong without a sign.
        """
        frame = self.frame
        if not isinstance(frame, _LiveFrame) or torch.compiler.is_compiling():
            return
        if saved_tensor_hooks() == frame.hooks and not in_function_forward():
            return
        place, log = (frame.path, frame.module, frame.name, frame.scope), frame.log
        position, settings = len(log) if frame.replayed is None else frame.replayed, (self.handler, self.training)
        engine, made, auxiliary = self.engine, self.made, frame.auxiliary

        def resuming(function: Callable[..., Any]) -> Callable[..., Any]:
            def resumed(*args: Any, **kwargs: Any) -> Any:
                runner, again = Runner(engine, *settings), _LiveFrame(*place)
                runner.frame, runner.made = again, made
                again.log, again.replayed, again.auxiliary = log, position, auxiliary
                with runner:
                    return function(*args, **kwargs)

            return resumed

        # A child that is being entered does not count as running yet.
        for holder, attribute in torch_internals.running_checkpoints(Interceptor.run_module.__code__, 1 + entering):
            if not getattr(holder, "qatkit_wrapped", False):
                setattr(holder, attribute, resuming(getattr(holder, attribute)))
                holder.qatkit_wrapped = True

    # Running it.

    def run_site(self, site: Site, call: Call, auxiliary: bool = False) -> Any:
        """Quantize the op's inputs, have the handler compute it, and quantize its result."""
        handler = self.handler if self.handler.sites is None or site.name in self.handler.sites else FLOAT
        if auxiliary:
            return handler.compute(self, site, call, {})
        in_place = call.is_in_place()
        grids = self._quantize_inputs(handler, site, call, in_place) if site.inputs else {}
        if site.output is None:
            result = self._compute(handler, site, call, grids)
        else:
            result = self._with_output(handler, site, call, grids, in_place)
            self.made.add(site.output)
        return self._observed(handler, site, result, in_place) if site.observers else result

    def _quantize_inputs(self, handler: Handler, site: Site, call: Call, in_place: bool) -> Grids:
        grids: Grids = {}
        changed: dict[int, Tensor] = {}
        is_first = len(site.inputs) == 1 and 0 in site.inputs and bool(call.args) and isinstance(call.args[0], Tensor)
        for index, x in enumerate(call.args[:1] if is_first else call.operands()):
            if index not in site.inputs:
                continue
            quantizer = self.engine.quantizers[site.inputs[index]]
            if quantizer.name in self.made and (self.training or not handler.requantizes):
                grids[index] = handler.grid_upstream(self, quantizer, x)  # Dropout may have scaled it since.
            else:
                write: Write = "must" if in_place and not index else "never"
                changed[index], grids[index], _ = handler.activation(self, quantizer, x, None, write)
        if changed and is_first:
            call.args[0] = changed[0]
        elif changed:
            call.map_operands(lambda index, x: changed.get(index, x))
        return grids

    def _compute(self, handler: Handler, site: Site, call: Call, grids: Grids) -> Any:
        if site.folded and self.folded and id(call.operands()[0]) in self.folded:
            return self.folded.pop(id(call.operands()[0]))
        result = handler.compute(self, site, call, grids)
        if site.fold is not None and self.folded:
            self._folding[id(result)] = site.name
        return result

    def _with_output(self, handler: Handler, site: Site, call: Call, grids: Grids, in_place: bool) -> Tensor:
        """Run an op whose result has a quantizer. If the op is a ReLU, the quantizer does its work."""
        quantizer = self.engine.quantizers[site.output or ""]
        if call.kind in _UNSAVED_RESULT:
            y = self._compute(handler, site, call, grids)
            return handler.activation(self, quantizer, y, None, "must" if in_place else "may").values
        clip, first = call.clip(), call.operands()[0]
        if clip is not None:
            return handler.activation(self, quantizer, first, clip, "must" if in_place else "never").values
        if in_place:
            call.map_operands(lambda index, x: x if index else x.clone())
        y = handler.activation(self, quantizer, self._compute(handler, site, call, grids), None, "never").values
        return first.copy_(y) if in_place else y

    def _observed(self, handler: Handler, site: Site, result: Any, in_place: bool) -> Any:
        leaves, structure = torch_internals.tree_flatten(result)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for index, name in site.observers.items():
            if index < len(places):
                x = leaves[places[index]]
                y = handler.activation(self, self.engine.quantizers[name], x, None, "never").values
                if in_place and y is not x:
                    # Through .data in training: the op may have saved its result, and the gradient is the identity.
                    (x.data if x.requires_grad else x).copy_(y.detach())
                else:
                    leaves[places[index]] = y
        return torch_internals.tree_unflatten(leaves, structure)

    # For handlers.

    def transformed(
        self, quantizer: Quantizer, x: Tensor, write: Write = "never", *, quantizing: bool = True
    ) -> Tensor:
        """Return ``x`` after the quantizer's ``transform``, which only Paddle-style passes set."""
        if quantizer.transform is None:
            return x
        y = self.without_sites(quantizer.transform, x.clone() if write == "must" else x, quantizing)
        return x.copy_(y) if write == "must" else y

    def without_sites(self, function: Callable[..., Any], *args: Any) -> Any:
        """From within a site, let the handler see the calls of code that is no part of the recorded model."""
        frame, self.frame = self.frame, None
        try:
            with self:
                return function(*args)
        finally:
            self.frame = frame

    def real_rows(self, quantizer: Quantizer, x: Tensor) -> Tensor | None:
        """Return which rows of a quantizer's tensor are not padding, or None if all of them count."""
        return padding.real_rows(self.masks, x) if self.masks and quantizer.name in self.engine.by_rows else None

    def remember(self, x: Tensor, key: Any, note: Any) -> None:
        """Keep ``note`` for as long as this run lasts, ``x`` lives and nothing writes to it."""
        if not x.is_inference():
            address, notes = id(x), self._notes
            notes[address] = weakref.ref(x, lambda _: notes.pop(address, None)), (key, version(x)), note

    def remember_briefly(self, x: Tensor, key: Any, note: Any) -> None:
        """Keep only the last few notes of this kind, which are as large as weights on disk. One layer needs no more."""
        self.remember(x, key, note)
        self._on_disk.append(id(x))
        if len(self._on_disk) > _STACKS_IN_A_LAYER:
            self._notes.pop(self._on_disk.pop(0), None)

    def recall(self, x: Tensor, key: Any) -> Any:
        """Return the last note on ``x`` if it was made under ``key``, or else None."""
        found = self._notes.get(id(x))
        return found[2] if found is not None and found[1] == (key, version(x)) else None
