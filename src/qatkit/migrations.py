"""Opening older pickles: they name modules that have moved, and those without a version hold plain attributes.

``support/pickling.py`` imports this when it meets one.
"""

import importlib
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from qatkit import plan
from qatkit.compat.paddle.layers import threshold
from qatkit.deploy.integer import storage
from qatkit.deploy.integer.engine import IntegerEngine
from qatkit.formats import format, groups
from qatkit.recording import adapters
from qatkit.run.attachment import PlannedForward
from qatkit.run.engine import Engine
from qatkit.support.pickling import State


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


_MOVED = {
    "pickling": "support.pickling",
    "nn.": "compat.paddle.layers.",
    "ops.mindspore.": "compat.mindspore.",
    "ops.paddle.": "compat.paddle.ops.",
    "passes.paddle": "compat.paddle.passes",
}


class _StandIn(Loader):
    def __init__(self, members: dict[str, Any]) -> None:
        self.members = members

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({key: value for key, value in self.members.items() if callable(value)})


def old_module(name: str) -> ModuleSpec | None:
    short = name.removeprefix("qatkit.")
    members = _MODULES.get(short)
    if start := next(filter(short.startswith, _MOVED), None):
        members = vars(importlib.import_module(f"qatkit.{_MOVED[start]}{short.removeprefix(start)}"))
    return None if members is None else ModuleSpec(name, _StandIn(members), is_package=True)


def _engine(old: State) -> State:
    old["plan"].methods, old["plan"].fused, old["plan"].float_ops, old["plan"].switches = {}, [], {}, {}
    old["plan"].tuned = {}
    for scope in old["plan"].scopes.values():
        scope.in_training, scope.decomposed = {}, []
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
