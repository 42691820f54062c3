"""The one module that ``prepare`` adds to a model: the plan, the quantizers and the step count."""

import contextlib
import copy
import dataclasses
import itertools
import json
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from qatkit.plan import Plan
from qatkit.quantizers.bank import Bank, advance, banks_of
from qatkit.quantizers.block_quantizer import BlockQuantizer, quantizer_for
from qatkit.quantizers.quantizer import KeepsPrecision, Quantizer, arguments_of
from qatkit.recording.frames import lookup
from qatkit.run.clock import StepClock
from qatkit.snapshots import device_of
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.pickling import State, Versioned, class_of
from qatkit.support.sharding import reshard, whole
from qatkit.support.torch_internals import children, version

ATTRIBUTE = "qatkit"
_CHECKSUMS = 26  # The most characters that a parameter takes in ``Plan.tuned``, beside its name.
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_WATCHED_STEPS = (1, 4, 16, 64, 256, 1024)  # With gradient accumulation, the first update can be many steps away.

ENGINES: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()
"""Every engine by its number, which is all that an operator in a compiled graph can hold."""
_numbers = itertools.count()


class Engine(Versioned, KeepsPrecision):
    """Holds a plan for ``root``, with its quantizers.

    Its ``state_dict`` holds the plan and the quantizers' switches as JSON bytes under ``plan``, the number of
    finished steps under ``steps``, and each quantizer under its name, with "/" for ".".

    Attributes:
        handlers: those that ``running`` has put in the place of the usual one.
        unplanned: the weighted ops that have run without a site.
        multiplied: the quantizers whose results a weighted op saves for backward.
        by_rows: the quantizers on the inputs of matrix products, which have a row for each position of a sequence.
        layers: by path, each prepared module's class and whether it had weights.
        edits: the ``Edits`` that notices changes to the model.
        learned_weights: the quantizers of weights whose steps are learned.
        meshes: by quantizer, the device mesh of each tensor-parallel weight that has run.
        cache: by quantizer, the quantized weight while it is evaluated and does not change.
        fast_path: what the fast path has learned about the model in the steps so far (see ``run/fast_path``).
        description: the last ``ModelSpec`` of a language model, with the structure that it holds for.
        float_weights: the weights from before ``refine`` or ``finetune``. Deep copies share them. They are not stored,
            do not move with the model, and go when the state of another model is loaded.
    """

    kind = "engine"
    root: nn.Module

    def __init__(self, root: nn.Module, plan: Plan, quantizers: Iterable[Quantizer] | None = None) -> None:
        super().__init__()
        self.__dict__["root"] = root  # Not a child: it is our parent.
        self.plan, self.steps, self.number = plan, 0, next(_numbers)
        ENGINES[self.number] = self
        self.handlers: list[Any] = []
        self.layers: dict[str, tuple[str, bool]] = {}
        self.edits: Any = None
        self.unplanned: set[str] = set()
        self.meshes: dict[str, Any] = {}
        self.cache: dict[str, Any] = {}
        self.float_weights: dict[str, Tensor] | None = None
        self.clock, self._watch = StepClock(self._end_step), _OptimizerWatch()
        self._prefix: str | None = None
        self.hold([self._build(*entry) for entry in plan.quantizers.items()] if quantizers is None else quantizers)

    def hold(self, quantizers: Iterable[Quantizer]) -> None:
        """Replace all quantizers by these, and rebuild the lookups that a forward needs from the plan."""
        self.quantizers = {quantizer.name: quantizer for quantizer in quantizers}
        self.plan.quantizers = {name: quantizer.spec() for name, quantizer in self.quantizers.items()}
        children(self).clear()
        children(self).update({child_name(name): quantizer for name, quantizer in self.quantizers.items()})
        self.multiplied = {name for site in self.plan.sites() if any(site.weights) for name in site.inputs.values()}
        products = (site for site in self.plan.sites() if site.kind in ("linear", "matmul", "addmm"))
        self.by_rows = {name for site in products for name in site.inputs.values()}
        self.learned_weights = [q for q in self.quantizers.values() if q.role == "weight" and q.learned is not None]
        for names in self.plan.fused:
            joined = [q for q in map(self.quantizers.get, names) if isinstance(q, BlockQuantizer)]
            for quantizer in joined:
                quantizer.fused = joined
        self._banks: list[Bank] | None = None
        self.fast_path: Any = None
        self.description: Any = None
        self._count(self.steps)

    def add(self, quantizer: Quantizer) -> str:
        """Add a quantizer, or replace the one of its name, and return the name. ``hold`` then puts it to use."""
        self.quantizers[quantizer.name] = quantizer.to(device_of(self.root)).train(self.root.training)
        return quantizer.name

    @torch.inference_mode(False)
    def _build(self, name: str, spec: dict[str, Any]) -> Quantizer:
        if spec.get("code") or not spec.keys() & {"format", "threshold"}:
            raise QuantizationError(
                f"the checkpoint has {name} from a pass; apply the same passes, and then use load_state_dict"
            )
        quantizer = (
            quantizer_for(name=name, **arguments_of(spec))
            if "format" in spec
            else class_of("threshold quantizer").from_spec(name, spec)
        )
        return quantizer.to(device_of(self.root)).train(self.training)

    def _count(self, steps: int) -> None:
        # A forward reads these two and not the count, on which torch.compile would guard.
        self.steps, self.delaying = steps, steps < self.plan.quant_delay
        self.batch_norm_frozen = self.plan.freeze_bn is not None and steps >= self.plan.freeze_bn

    def forward(self, x: Any, *_: Any, **__: Any) -> Any:
        """Pass the input on, for models that call all their children in turn."""
        return x

    def __repr__(self) -> str:
        return f"Engine({len(self.quantizers)} quantizers for {self.plan.target})"

    def activations(self) -> list[Quantizer]:
        """Return the quantizers whose ranges come from data and move at the end of a step."""
        return [q for q in self.quantizers.values() if q.role == "activation" and q.keeps_range]

    def banks(self) -> list[Bank]:
        """Return the quantizers of ``activations`` in groups whose state lies in shared flat buffers."""
        if self._banks is None or not all(bank.is_current() for bank in self._banks):
            self._banks = banks_of(self.activations())
        return self._banks

    def usual_handler(self) -> Any:
        """Return the handler for one outermost call, or None to simulate."""
        return None

    @contextlib.contextmanager
    def running(self, handler: Any) -> Iterator[None]:
        """Run in eval with another handler for a while; None turns qatkit off. A copy does not inherit that."""
        self.handlers.append(handler)
        try:
            yield
        finally:
            self.handlers.pop()

    def _end_step(self) -> None:
        advance(self.banks())
        self._watch.step(self.root, self.quantizers.values())
        self._count(self.steps + 1)

    def reset(self, *, keep_searched: bool = False) -> None:
        """Forget the ranges. ``keep_searched`` spares block scales, which may have been tuned with their weights."""
        reshard(self.root)
        self.clock.forget()
        for quantizer in self.quantizers.values():
            if not (keep_searched and isinstance(quantizer, BlockQuantizer)):
                quantizer.reset()

    def host(self) -> tuple[str, nn.Module]:
        """Return our parent module: the root or, since a container would call or count us, its first other module."""
        modules = list(self.root.named_modules())
        ours = (entry for entry in modules if children(entry[1]).get(ATTRIBUTE) is self)
        return next(itertools.chain(ours, (entry for entry in modules if not isinstance(entry[1], _CONTAINERS))))

    def mount(self) -> None:
        """Register as a child of the host, either for the first time or after the old host was replaced."""
        self.host()[1].add_module(ATTRIBUTE, self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Libraries take a model's dtype from its first parameter. If that is one of ours, it has to follow a cast.
        first = next(self.root.parameters(), None)
        if any(first is parameter for parameter in itertools.islice(self.parameters(), 1)) and first is not None:
            next(q for q in self.quantizers.values() if q.learned is first).cast_learned(fn)
        return super()._apply(fn, recurse)

    @property
    def prefix(self) -> str:
        """What our keys start with in the root's ``state_dict``."""
        path = self.host()[0]
        return f"{path}.{ATTRIBUTE}." if path else f"{ATTRIBUTE}."

    # Saving and loading. Old pickles refer to ``before_load`` and ``after_load`` by name, so keep those names.

    def state(self) -> State:
        held = {"root": self.root, "plan": self.plan.to_json(), "quantizers": list(self.quantizers.values())}
        return held | {"steps": self.steps, "training": self.training, "layers": self.layers}

    def restore(self, state: State) -> None:
        Engine.__init__(self, state["root"], Plan.from_json(state["plan"]), state["quantizers"])
        self.training, self.layers = state["training"], dict(state.get("layers", {}))
        self._count(state["steps"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        copied.restore(copy.deepcopy(self.state(), memo))
        copied.float_weights = self.float_weights
        return copied

    def before_load(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Take over a checkpoint's plan, or refuse it, before any weight is overwritten."""
        prefix += self.prefix
        self._prefix = None if any(key.startswith(prefix) for key in state_dict) else prefix
        if prefix + "plan" in state_dict:
            self._adopt(plan_from_tensor(state_dict[prefix + "plan"]))

    def after_load(self, module: nn.Module, incompatible: Any) -> None:
        """Accept a float checkpoint. Its weights are new, so the ranges that we hold no longer fit."""
        prefix, self._prefix = self._prefix, None
        if prefix is not None:
            incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if not key.startswith(prefix)]
            if not incompatible.missing_keys:
                self.reset()
                self.plan.tuned, self.float_weights = {}, None
        self._loaded()

    def _loaded(self) -> None:
        """Let a subclass react to a load. It can't override the hooks, which were bound before its class was set."""

    def _adopt(self, plan: Plan) -> None:
        """Run ``plan`` from now on. An earlier release may have placed its quantizers otherwise."""
        self.plan.check_same_request(plan)
        # An optimizer may hold the parameters of the quantizers that stay.
        kept = {
            name: q for name, q in self.quantizers.items() if name in plan.quantizers and q.fits(plan.quantizers[name])
        }
        quantizers = [kept[name] if name in kept else self._build(name, spec) for name, spec in plan.quantizers.items()]
        for quantizer in quantizers:
            quantizer.enabled, quantizer.frozen = plan.switches.get(quantizer.name, _switches(quantizer))
        self.float_weights = self.float_weights if plan.tuned == self.plan.tuned else None
        # A template may have moved since the checkpoint was made.
        template = {key: value for key, value in self.plan.request.items() if key.startswith("template")}
        self.plan = dataclasses.replace(plan, switches={}, request=plan.request | template)
        self.hold(quantizers)
        if self.edits is not None:
            self.edits.seen = None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        switches = {name: _switches(quantizer) for name, quantizer in self.quantizers.items()}
        text = dataclasses.replace(self.plan, switches=switches).to_json()
        # torch.distributed.checkpoint loads only into a tensor of the same length, that of a model just prepared.
        room = sum(len(json.dumps(name)) + _CHECKSUMS for name, _ in self.root.named_parameters())
        unused = room - len(json.dumps(self.plan.tuned, separators=(",", ":"))) + sum(map(sum, switches.values()))
        padded = bytearray((text + " " * unused).encode())
        destination[prefix + "plan"] = torch.frombuffer(padded, dtype=torch.uint8).clone()
        destination[prefix + "steps"] = torch.tensor(self.steps)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        missing_keys = args[2]
        stored, steps = state_dict.pop(prefix + "plan", None), state_dict.pop(prefix + "steps", None)
        if steps is not None:
            self._count(int(steps))
            self.clock.forget()
        missing_keys += [prefix + name for name, found in (("plan", stored), ("steps", steps)) if found is None]
        super()._load_from_state_dict(state_dict, prefix, *args)


class _OptimizerWatch:
    """Notices an optimizer that was made before ``prepare``, and so does not know the learned steps.

    It compares the parameters' version counters at a few steps, which reads nothing back from a device.
    """

    def __init__(self) -> None:
        self._steps, self._versions, self._settled = 0, dict[int, int](), False

    def step(self, model: nn.Module, quantizers: Iterable[Quantizer]) -> None:
        self._steps += 1
        if self._settled or self._steps not in _WATCHED_STEPS:
            return
        before, self._versions = self._versions, {id(p): version(p) for p in model.parameters() if not p.is_inference()}
        moved = {key for key, now in self._versions.items() if before.get(key, now) != now}
        learned = [q.learned for q in quantizers if q.learned is not None and q.learned.grad is not None]
        self._settled = bool(moved)
        if moved and learned and all(id(p) in before and id(p) not in moved for p in learned):
            warn(
                "the learned steps get gradients, but no optimizer moves them; make the optimizer after "
                "qatkit.prepare, or set frozen = True on their quantizers"
            )


def _switches(quantizer: Quantizer) -> list[bool]:
    return [bool(quantizer.enabled), bool(quantizer.frozen)]


def child_name(name: str) -> str:
    """Return a site's or a quantizer's name as that of a submodule, which can't hold a dot."""
    return name.replace(".", "/")


def plan_from_tensor(stored: Tensor) -> Plan:
    return Plan.from_json(stored.to("cpu", torch.uint8).numpy().tobytes().decode(errors="replace"))


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise QuantizationError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def is_peft_of(wrapper: Any, model: nn.Module) -> bool:
    """Whether ``wrapper`` is PEFT's around ``model``, and computes the same, since its adapters are in the layers."""
    is_around = hasattr(type(wrapper), "active_peft_config") and wrapper.get_base_model() is model
    return is_around and not wrapper.active_peft_config.is_prompt_learning


def find_engine(model: nn.Module) -> Engine | None:
    """Return the engine of a prepared model, or None if the model is not prepared."""
    check_module(model)
    owner = getattr(vars(model).get("forward"), "owner", None)
    if isinstance(owner, Engine) and is_peft_of(owner.root, model):  # What merge_and_unload returns.
        return owner
    if isinstance(owner, Engine) and owner.root is model and owner.layers:
        owner.mount()
    return next((module for module in model.modules() if isinstance(module, Engine)), None)


def engine_of(model: nn.Module) -> Engine:
    engine = find_engine(model)
    if engine is None:
        raise QuantizationError("this model is not prepared; call qatkit.prepare(model, example_inputs) first")
    return engine


def quantizers(model: nn.Module) -> dict[str, Quantizer]:
    """Return the quantizers of a prepared model by site name, in the order in which they run."""
    engine = engine_of(model)
    reshard(engine.root)
    folded = {name for site in engine.plan.sites() if site.fold for name in site.weights}
    stored = dict(engine.root.named_parameters())
    for name, quantizer in engine.quantizers.items():
        # Bring up to date the scales that follow a parameter, unless they also depend on a batch norm.
        follows_parameter = quantizer.role == "weight" and name in stored and stored[name].dim() == len(quantizer.size)
        if follows_parameter and (quantizer.commutes_with_fold or name not in folded):
            quantizer.grid(whole(lookup(engine.root, name).detach()))
    return dict(engine.quantizers)


@contextlib.contextmanager
def disabled(model: nn.Module) -> Iterator[nn.Module]:
    """Run the float model, bit for bit, inside the ``with`` block. No range moves."""
    engine_of(model)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Engine):
                stack.enter_context(module.running(None))
        yield model
