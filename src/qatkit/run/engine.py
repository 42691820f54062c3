"""The one module that ``prepare`` adds to a model: the plan, the quantizers and the step count."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.errors import QuantizationError
from qatkit.formats.format import Format, Role
from qatkit.plan import Plan
from qatkit.quantizers.advance import advance
from qatkit.quantizers.quantizer import KeepsPrecision, Quantizer
from qatkit.recording.adapters import merge_adapters
from qatkit.recording.frames import Interceptor, lookup, wrap
from qatkit.recording.inputs import device_of
from qatkit.run import compiled
from qatkit.run.clock import StepClock
from qatkit.run.simulation import Simulation
from qatkit.run.watch import OptimizerWatch
from qatkit.sharding import reshard, whole

ATTRIBUTE = "qatkit"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
RECIPE_KEYS = ("recipe", "recipe_content")

Runner = Callable[["Engine", bool], Interceptor]


class Engine(KeepsPrecision):
    """Runs a plan on ``root``.

    Its ``state_dict`` holds the plan as JSON bytes under ``plan``, the number of finished steps under ``steps``, and
    each quantizer under its name, with "/" for ".".

    Attributes:
        runner: makes the interceptor for each outermost call.
        unplanned: the weighted ops that have run without a site.
        multiplied: the quantizers whose results a weighted op saves for backward.
        produced: the quantizers that sit on an op's output.
        learned_weights: the quantizers of weights whose steps are learned.
        has_adapters: whether LoRA layers that were added after ``prepare`` have been looked for and merged.
        mesh: the device mesh of the tensor-parallel weights that have run, if any have.
    """

    root: nn.Module
    mesh: Any = None
    has_adapters = False

    def __init__(self, root: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.__dict__["root"] = root  # Not a child: it is our parent.
        self.plan, self.steps, self.number = plan, 0, compiled.register(self)
        self.quantizers: dict[str, Quantizer] = {}
        self.runner: Runner = Simulation
        self._overrides: list[Runner | None] = []
        self.clock = StepClock(self._advance)
        self._watch = OptimizerWatch()
        self.unplanned: set[str] = set()
        self._prefix: str | None = None
        self._build()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_overrides": [], "mesh": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_watch": OptimizerWatch()})
        self.number = compiled.register(self)

    def refresh(self) -> None:
        """Work out what a forward reads, after a change to the plan."""
        self.multiplied = {name for site in self.plan.sites() if any(site.weights) for name in site.inputs.values()}
        self.produced = {site.output for site in self.plan.sites() if site.output}
        self.learned_weights = [q for q in self.quantizers.values() if q._role == "weight" and q._learned is not None]
        self._count(self.steps)

    def _count(self, steps: int) -> None:
        # A forward reads these two and not the count, on which torch.compile would guard.
        self.steps, self.delaying = steps, steps < self.plan.quant_delay
        self.batch_norm_frozen = self.plan.freeze_bn is not None and steps >= self.plan.freeze_bn

    def forward(self, x: Any, *_: Any, **__: Any) -> Any:
        """Pass the input on, for models that call all their children in turn."""
        return x

    def __repr__(self) -> str:
        return f"Engine({len(self.quantizers)} quantizers for {self.plan.target})"

    def add_quantizer(
        self, name: str, format: Format, role: Role, axis: int | None = None, size: tuple[int, ...] = ()
    ) -> str:
        """Add a quantizer to the plan, or replace the one of that name, and return the name."""
        fields = dataclasses.asdict(format)
        if format.type == "int":
            del fields["type"]  # Releases without the field can then read the plan.
        self.plan.quantizers[name] = {
            "format": fields,
            "role": role,
            "axis": axis,
            "size": list(size),
        }
        self._make(name)
        return name

    def add_opaque(self, quantizer: Quantizer) -> str:
        """Add a quantizer that holds code, which the plan can name but not rebuild."""
        name = quantizer.name
        self.plan.quantizers[name] = {"opaque": True}
        self._hold(quantizer.train(self.root.training))
        return name

    def keep(self, names: list[str]) -> None:
        """Drop all quantizers but these, and put them in this order."""
        self.plan.quantizers = {name: self.plan.quantizers[name] for name in names}
        self.quantizers = {name: self.quantizers[name] for name in names}
        self._modules.clear()
        self._modules.update({child_name(name): quantizer for name, quantizer in self.quantizers.items()})

    @torch.inference_mode(False)
    def _make(self, name: str) -> None:
        self._hold(Quantizer(name=name, **_arguments(self.plan.quantizers[name])).train(self.training))

    def _hold(self, quantizer: Quantizer) -> None:
        self._modules[child_name(quantizer.name)] = self.quantizers[quantizer.name] = quantizer.to(device_of(self.root))

    def _build(self) -> None:
        """Make the plan's quantizers that are not there yet."""
        for name in self.plan.quantizers.keys() - self.quantizers.keys():
            self._make(name)
        self.keep(list(self.plan.quantizers))
        self.refresh()

    def activations(self) -> list[Quantizer]:
        """Return the quantizers whose ranges come from data and are kept."""
        return [q for q in self.quantizers.values() if q._role == "activation" and not q._follows]

    def intercept(self, module: nn.Module) -> Interceptor | None:
        runner = self._overrides[-1] if self._overrides else self.runner
        return None if runner is None else runner(self, module.training)

    @contextlib.contextmanager
    def running(self, runner: Runner | None) -> Iterator[None]:
        """Use another runner for a while; None runs the float model. A copy made meanwhile does not inherit it."""
        self._overrides.append(runner)
        try:
            yield
        finally:
            self._overrides.pop()

    def _advance(self) -> None:
        advance(self.activations())
        self._watch.step(self.root, self.quantizers.values())
        self._count(self.steps + 1)

    def reset(self) -> None:
        """Forget the ranges."""
        reshard(self.root)
        self.clock.forget()
        for quantizer in self.quantizers.values():
            quantizer._reset()

    def _host(self) -> tuple[str, nn.Module]:
        """Return the root, or the first module in it that is no container: one would count us among its layers."""
        return next(entry for entry in self.root.named_modules() if not isinstance(entry[1], _CONTAINERS))

    @property
    def prefix(self) -> str:
        """What our keys start with in the root's ``state_dict``."""
        path = self._host()[0]
        return f"{path}.{ATTRIBUTE}." if path else f"{ATTRIBUTE}."

    def attach(self) -> None:
        host = self._host()[1]
        if host._modules.get(ATTRIBUTE) is not self:
            merge_adapters(self.root)
            wrap(self.root, self)
            host.add_module(ATTRIBUTE, self.train(self.root.training))
            self.root._register_load_state_dict_pre_hook(self._before_load)
            self.root.register_load_state_dict_post_hook(self._after_load)

    def _before_load(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Take over a checkpoint's plan, or refuse it, before any weight is overwritten."""
        prefix += self.prefix
        self._prefix = None if any(key.startswith(prefix) for key in state_dict) else prefix
        if prefix + "plan" in state_dict:
            self._adopt(plan_from_tensor(state_dict[prefix + "plan"]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "plan"] = torch.frombuffer(
            bytearray(self.plan.to_json().encode()), dtype=torch.uint8
        ).clone()
        destination[prefix + "steps"] = torch.tensor(self.steps)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        missing_keys = args[2]
        stored, steps = state_dict.pop(prefix + "plan", None), state_dict.pop(prefix + "steps", None)
        if steps is not None:
            self._count(int(steps))
            self.clock.forget()
        missing_keys += [prefix + name for name, found in (("plan", stored), ("steps", steps)) if found is None]
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _adopt(self, plan: Plan) -> None:
        """Run ``plan`` from now on. An earlier release may have placed its quantizers otherwise."""
        check_same_request(self.plan, plan)
        # An optimizer may hold the parameters of the quantizers that stay.
        theirs = {name: _arguments(spec) for name, spec in plan.quantizers.items()}
        kept = {n: q for n, q in self.quantizers.items() if theirs.get(n) == _arguments(self.plan.quantizers[n])}
        for name, spec in plan.quantizers.items():
            if "opaque" in spec and name not in kept:
                raise QuantizationError(f"the checkpoint has {name} from a pass; apply the same passes before loading")
        self.plan, self.quantizers = plan, kept
        self._build()

    def _after_load(self, module: nn.Module, incompatible: Any) -> None:
        """Accept a float checkpoint. Its weights are new, so the ranges that we hold no longer fit."""
        prefix, self._prefix = self._prefix, None
        if prefix is not None:
            incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if not key.startswith(prefix)]
            if not incompatible.missing_keys:
                self.reset()


def child_name(name: str) -> str:
    """Return a site's or a quantizer's name as that of a submodule, which can't hold a dot."""
    return name.replace(".", "/")


def _arguments(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a quantizer's stored arguments, with defaults for the format's fields that its writer did not have."""
    if "format" not in spec:
        return spec
    try:
        return {**spec, "format": Format(**spec["format"])}
    except TypeError as error:
        raise QuantizationError(
            f"the checkpoint has a format that is unknown here; upgrade qatkit ({error})"
        ) from error


def plan_from_tensor(stored: Tensor) -> Plan:
    return Plan.from_json(stored.to("cpu", torch.uint8).numpy().tobytes().decode(errors="replace"))


def check_same_request(ours: Plan, theirs: Plan) -> None:
    # A recipe is the same by its name, whose meaning a release may improve, or by its content under any name.
    mine, stored = ([plan.request[k] for k in RECIPE_KEYS if k in plan.request] for plan in (ours, theirs))
    same_recipe = any(spelling in stored for spelling in mine)
    for key, value in ours.request.items():
        if theirs.request.get(key, value) != value and not (same_recipe and key in RECIPE_KEYS):
            raise QuantizationError(
                f"the checkpoint was prepared with {key}={theirs.request[key]!r}, and this model with {value!r}; "
                "prepare the model the same way, or load only the float weights"
            )


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise QuantizationError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def find_engine(model: nn.Module) -> Engine | None:
    check_module(model)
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
        follows_parameter = quantizer._role == "weight" and name in stored and stored[name].shape == quantizer._size
        if follows_parameter and not quantizer._opaque and (quantizer._commutes_with_fold or name not in folded):
            quantizer._grid(whole(lookup(engine.root, name).detach()))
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
