"""``save`` and ``load``: one safetensors file with a prepared model's weights, quantizer state and plan.

The tensors are the ``state_dict``, which holds the plan. The metadata has one key, ``"qatkit"``, whose JSON holds:

- ``version``: the format's, which is 1;
- ``aliases``: for a tied tensor, which is stored once, the key under which it is;
- ``layers``: the classes of the ``torch.nn`` layers without weights, which no shape would tell apart;
- ``disabled`` and ``frozen``: the quantizers that the user has switched, in files whose plan does not say so.
"""

import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from qatkit.passes.graph import check_plain
from qatkit.plan import module_of
from qatkit.run.attachment import attach
from qatkit.run.engine import ATTRIBUTE, Engine, child_name, engine_of, find_engine, is_peft_of, plan_from_tensor
from qatkit.snapshots import Model
from qatkit.support import files
from qatkit.support.collectives import is_distributed
from qatkit.support.errors import QuantizationError, explained, first_line
from qatkit.support.sharding import is_sharded, whole
from qatkit.support.torch_internals import children, tensor_tables

VERSION = 1


def _layers(model: nn.Module) -> dict[str, str]:
    leaves = ((path, m) for path, m in model.named_modules() if not (children(m) or any(tensor_tables(m))))
    return {path: type(m).__name__ for path, m in leaves if type(m).__module__.startswith("torch.nn.")}


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a prepared model to one safetensors file, atomically: a failure leaves an older file as it was.

    Under ``torch.distributed``, a sharded model has to be saved on every rank. The first one writes, and all return
    once the file is there.
    """
    engine, path = engine_of(model), files.destination(path)
    if is_peft_of(engine.root, model):
        raise QuantizationError(
            "this model was prepared inside a PeftModel, and its plan fits no other; save that before merge_and_unload"
        )
    if engine.plan.is_converted:
        raise QuantizationError("this model is converted; save the prepared model, and convert it after loading")
    if name := next((name for name, spec in engine.plan.quantizers.items() if spec.get("code")), None):
        raise QuantizationError(f"{name} was placed by a pass and holds code; store the model's state_dict instead")
    together = is_distributed() and is_sharded(engine.root)
    tensors, aliases, first = {}, {}, dict[int, str]()
    state = engine.root.state_dict(keep_vars=True)
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise QuantizationError(f"{key} is no tensor, so safetensors can't hold it; store the state_dict instead")
        if first.setdefault(id(tensor), key) != key:
            aliases[key] = first[id(tensor)]
            continue
        gathered = whole(tensor.detach())
        if not together or dist.get_rank() == 0:
            tensors[key] = gathered.to("cpu", memory_format=torch.contiguous_format, copy=True)
    notes = {"version": VERSION, "aliases": aliases, "layers": _layers(engine.root)}
    failure: list[str | None] = [None]
    if tensors:
        try:
            files.write_tensors(tensors, {ATTRIBUTE: json.dumps(notes)}, path)
        except QuantizationError as error:
            if not together:
                raise
            failure = [str(error)]
    if together:
        dist.broadcast_object_list(failure, 0)
    if failure[0]:
        raise QuantizationError(failure[0])


def load(float_model: Model, path: str | os.PathLike[str]) -> Model:
    """Prepare ``float_model``, in place, as the saved model was, give it the saved state, and return it.

    Everything is checked first, so a file that is refused leaves the model untouched.

    Args:
        path: a file from ``save``, or a folder that ``save_pretrained`` or a Hugging Face ``Trainer`` wrote.
    """
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"path must be a file name, not {type(path).__name__}")
    prepared = find_engine(float_model)
    if prepared is None:
        check_plain(float_model)
    model = float_model if prepared is None else prepared.root
    if is_sharded(model):
        raise QuantizationError("this model is sharded; load into the plain model, then shard it")
    try:
        state, notes = _read(Path(path))
        engine = _engine_for(model, state, notes)
        if prepared is not None:
            prepared.plan.check_same_request(engine.plan)
        state = _matched(model, engine, state, lenient=Path(path).is_dir())
    except QuantizationError as error:
        raise QuantizationError(f"{os.fspath(path)}: {error}") from error
    has_switches = bool(engine.plan.switches)
    if prepared is None:
        attach(engine)
    model.load_state_dict(state)
    for name, quantizer in () if has_switches else engine_of(model).quantizers.items():
        quantizer.enabled, quantizer.frozen = name not in notes["disabled"], name in notes["frozen"]
    return float_model


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    state: dict[str, Tensor] = {}
    notes: dict[str, Any] = {"version": VERSION, "aliases": {}, "layers": {}, "disabled": [], "frozen": []}
    if not path.exists():
        raise QuantizationError("there is no such file")
    try:
        for part in sorted(path.glob("model*.safetensors")) if path.is_dir() else [path]:
            with safe_open(part, "pt") as file:
                stored = json.loads((file.metadata() or {}).get(ATTRIBUTE, "{}"))
                if stored.get("version", VERSION) > VERSION:
                    raise QuantizationError(
                        f"it has format version {stored['version']}, and this qatkit reads {VERSION}; upgrade qatkit"
                    )
                notes |= {key: type(default)(stored[key]) for key, default in notes.items() if key in stored}
                state |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return state | {key: state[first] for key, first in notes["aliases"].items()}, notes
    except QuantizationError:
        raise
    except OSError as error:
        raise QuantizationError(f"it can't be read ({first_line(error)})") from error
    except (SafetensorError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise QuantizationError(f"it is truncated, damaged or no safetensors file ({first_line(error)})") from error


def _engine_for(model: nn.Module, state: dict[str, Tensor], notes: dict[str, Any]) -> Engine:
    """Return an engine for the stored plan, not yet attached to the model."""
    key = next((key for key in state if f".{key}".endswith(f".{ATTRIBUTE}.plan")), None)
    if key is None:
        raise QuantizationError("it holds no quantization plan; load takes what qatkit.save wrote")
    plan = plan_from_tensor(state[key])
    paths, layers = {path for path, _ in model.named_modules()}, _layers(model)
    for scope in plan.scopes:
        if module_of(scope, paths) not in paths:
            raise QuantizationError(f"it is of another model: this one has no module {scope!r}")
    for path, kind in notes["layers"].items():
        if layers.get(path, kind) != kind:
            raise QuantizationError(f"it is of another model: {path} is a {kind} there, and a {layers[path]} here")
    with explained("the stored quantization plan is damaged"):
        return Engine(model, plan)


def _matched(model: nn.Module, engine: Engine, state: dict[str, Tensor], *, lenient: bool) -> dict[str, Tensor]:
    """Return the state to load, if its keys and shapes are those that the model will have with ``engine``.

    ``save_pretrained`` drops tied tensors and may rename others. ``from_pretrained`` has seen to those, so with
    ``lenient`` they keep their values.
    """
    prefix, own = engine.prefix, model.state_dict()
    own = {key: tensor for key, tensor in own.items() if not key.startswith(prefix)}
    wanted = own | engine.state_dict(prefix=prefix) | {f"{prefix}plan": state.get(f"{prefix}plan")}
    for name, quantizer in engine.quantizers.items():
        state |= quantizer.not_stored(state, f"{prefix}{child_name(name)}.")
    if lenient:
        state = {key: tensor for key, tensor in state.items() if key in wanted}
        loaded = {own[key].data_ptr(): state[key] for key in own if key in state}
        state = {key: loaded.get(tensor.data_ptr(), tensor) for key, tensor in own.items()} | state
    faults = [f"it lacks {key}" for key in wanted if key not in state]
    faults += [f"the model has no {key}" for key in state if key not in wanted]
    faults += [
        f"{key} has shape {list(state[key].shape)} there, and {list(tensor.shape)} here"
        for key, tensor in wanted.items()
        if key in state and tensor is not None and state[key].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more differences" if len(faults) > 1 else ""
        raise QuantizationError(f"it is of another model: {faults[0]}{more}")
    return state
