"""Opening the pickles that were written before they had versions, which name qatkit's classes and hold attributes.

``pickling.py`` imports this when it meets one.
"""

from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from qatkit import plan
from qatkit.deploy.integer import storage
from qatkit.deploy.integer.engine import IntegerEngine
from qatkit.formats import format, groups
from qatkit.nn import threshold
from qatkit.pickling import State
from qatkit.recording import adapters
from qatkit.run.attachment import PlannedForward
from qatkit.run.engine import Engine


class _Dropped:
    """Stands for what holds nothing that lasts."""

    def __init__(self, *_: Any) -> None:
        pass


def _with_old_names(engine: type[Engine]) -> type:
    methods = {"_advance": None, "_before_load": engine.before_load, "_after_load": engine.after_load}
    return type(engine.__name__, (engine,), methods)


_MODULES: dict[str, Any] = {
    "graph": {},
    "graph.adapters": vars(adapters),
    "graph.clock": {"StepClock": _Dropped},
    "graph.engine": {"Engine": _with_old_names(Engine)},
    "graph.frames": {"ScopedForward": PlannedForward},
    "graph.plan": vars(plan),
    "graph.simulation": {"Simulation": _Dropped},
    "graph.watch": {"OptimizerWatch": _Dropped},
    "quantizers.format": vars(format),
    "quantizers.groups": vars(groups),
    "passes.linear": {"_StoredInEval": threshold.StoredInEval},
    "passes.thresholds": vars(threshold),
    "deploy.integer_engine": {"IntegerEngine": _with_old_names(IntegerEngine)},
    "deploy.integer_run": {"IntegerRun": _Dropped},
    "deploy.integer_storage": vars(storage),
}


class _StandIn(Loader):
    def exec_module(self, module: ModuleType) -> None:
        members = _MODULES[module.__name__.removeprefix("qatkit.")]
        vars(module).update({key: value for key, value in members.items() if isinstance(value, type)})


def old_module(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _StandIn(), is_package=True) if name.removeprefix("qatkit.") in _MODULES else None


def _engine(old: State) -> State:
    old["plan"].methods, old["plan"].fused, old["plan"].float_ops, old["plan"].switches = {}, [], {}, {}
    old["plan"].tuned = {}
    for scope in old["plan"].scopes.values():
        scope.in_training, scope.opens = {}, []
    state = {"plan": old["plan"].to_json(), "quantizers": list(old["quantizers"].values())}
    if "_stored_as" in old:
        held = (dict(old["_modules"][f"integer_{part}"].items()) for part in ("weights", "biases"))
        state["integers"] = *held, old["_stored_as"]
    return old | state


def _quantizer(old: State) -> State:
    spec = {"format": vars(old["format"]), "role": old["_role"], "axis": old["_groups"].axis, "size": old["_size"]}
    tensors = {name: t for name, t in (old["_parameters"] | old["_buffers"]).items() if t is not None}
    return old | {"spec": spec, "tensors": tensors, "latest": old["_latest"]}


def _threshold_quantizer(old: State) -> State:
    rule, preprocess = ((old | old["_modules"])[name] for name in ("rule", "preprocess"))
    # Of a rule that is gone, only what the quantizer shows of it counts.
    per_channel = old["format"].granularity == "channel"
    settings = {"bits": old["format"].bits, "round_type": int(old["qmin"] == -old["qmax"]), "channels": 1}
    settings |= {"rule": "channel_wise_abs_max" if per_channel else "abs_max", "axis": getattr(rule, "axis", 0) or 0}
    spec = {"threshold": settings, "role": old["_role"], "spelling": old["spelling"], "is_test": old["_is_test"]}
    held = {"rule": rule, "preprocess": preprocess, "on_codes": old["_multiplies_codes"]}
    return old | held | {"spec": spec | {"stored_in_eval": False}, "tensors": {}, "latest": None}


def _dequantizer(old: State) -> State:
    codes = old["_parameters"].get("codes")
    arguments = old["_buffers"]["scale"], old["bits"], old["axis"], codes, old["weight_path"]
    return {"arguments": arguments, "forward": old.get("forward")}


def _integer_weight(old: State) -> State:
    kind = "e4m3" if old["_buffers"]["codes"].is_floating_point() else "int"
    settings = {"shape": old["shape"], "groups": tuple(old["groups"]), "bits": old["bits"], "type": kind}
    return {"tensors": old["_buffers"], "settings": settings}


UPGRADES: dict[str, Callable[[State], State]] = {
    "engine": _engine,
    "integer engine": _engine,
    "quantizer": _quantizer,
    "threshold quantizer": _threshold_quantizer,
    "dequantizer": _dequantizer,
    "integer weight": _integer_weight,
    "integer bias": lambda old: {"tensors": old["_buffers"], "settings": {}},
}
"""By kind, what turns the attributes that an object was pickled with into its state."""
