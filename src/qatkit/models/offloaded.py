"""Models of transformers that are on the meta device, or that accelerate has offloaded or spread over devices."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatkit.models import mapped
from qatkit.models.pretrained import pretrained_in, source_file, source_revision
from qatkit.models.reference import plain_name
from qatkit.snapshots import device_of, swapped
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.torch_internals import tensor_tables

_DEVICE, _HOOK = "_qatkit_device", "_hf_hook"
_ADVICE = "build it from the config of a saved model, as AutoConfig.from_pretrained gives it, or fill it first"

Values = Callable[[str], Tensor | None]
"""Returns the values for a tensor of the model by its path, or None if that keeps its own."""


def work_device(model: nn.Module) -> torch.device:
    """Return the device to tune a language model on.

    For one that was offloaded that is where it ran, and for one that was on the meta device the GPU if there is one.
    Any other model, and one that has been moved since, is tuned where its first parameter is.
    """
    own = device_of(model)
    wanted = next((vars(module)[_DEVICE] for module in model.modules() if _DEVICE in vars(module)), own)
    return wanted if own.type == "cpu" and torch.get_device_module(wanted).is_available() else own


def without_device_map(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Keep accelerate from sending each module's inputs to the device on which that module's own parameters are."""
    return swapped([(vars(module), _HOOK, _idle_hook()) for module in model.modules() if _HOOK in vars(module)])


def _idle_hook() -> Any:
    from accelerate.hooks import ModelHook

    return ModelHook()


@contextlib.contextmanager
def filled(model: nn.Module) -> Iterator[bool]:
    """Give a model whose parameters have no values those of its files, and undo that if the block fails.

    All its parameters are then mapped, on the CPU, and accelerate's hooks are gone. It yields whether that was needed.
    """
    owner = pretrained_in(model) if any(parameter.is_meta for parameter in model.parameters()) else None
    if owner is None:
        yield False
        return
    if getattr(owner.config, "quantization_config", None):
        raise QuantizationError(
            "the model is quantized already, and not in memory; give its folder to the command qatkit quantize, which "
            "reads FP8 and MXFP4, or load the float model"
        )
    before = [(table, dict(table)) for module in model.modules() for table in _tables(module)]
    try:
        with torch.inference_mode(False):
            _fill(model, owner)
        yield True
    except BaseException:
        for table, content in before:
            table.clear()
            table.update(content)
        raise


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Some modules keep a tensor as a plain attribute."""
    return (*tensor_tables(module), vars(module))


def _places(model: nn.Module) -> list[tuple[str, dict[str, Any], str]]:
    """Return each tensor's path, and the table and key under which its module holds it."""
    tables = ((path, table) for path, module in model.named_modules() for table in _tables(module))
    held = ((path, table, key) for path, table in tables for key in table if isinstance(table[key], Tensor))
    return [(f"{path}.{key}".lstrip("."), table, key) for path, table, key in held]


def _offloading_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get(_HOOK)
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def _fill(model: nn.Module, owner: Any) -> None:
    if hooks := [hook for module in model.modules() for hook in _offloading_hooks(module)]:
        values, device = _offloaded_values(model, owner), hooks[0].execution_device
    else:
        values, device = _stored_values(model, owner), "cuda" if torch.cuda.is_available() else "cpu"
    # Tied parameters have the same values. Those are held weakly, since the files may give a copy of each in memory.
    placed = WeakIdKeyDictionary()
    for name, table, key in _places(model):
        old, found = table[key], values(name)
        source = old if found is None else found
        if source.is_meta or source.shape != old.shape:
            raise QuantizationError(
                f"{name} is on the meta device, and the model's files have no values of the shape {list(old.shape)} "
                "for it; check that its config fits them, and add adapters only after prepare"
            )
        if source not in placed:
            placed[source] = _like(old, source)
        table[key] = placed[source]
    if any(_HOOK in vars(module) for module in model.modules()):
        _remove_hooks(model)
    vars(owner)[_DEVICE] = torch.device("cpu" if device is None else device)


def _like(old: Tensor, values: Tensor) -> Tensor:
    if not isinstance(old, nn.Parameter):
        return values.detach().to("cpu", old.dtype)
    return nn.Parameter(mapped.on_disk(values, old.dtype), old.requires_grad)


def _remove_hooks(model: nn.Module) -> None:
    from accelerate.hooks import remove_hook_from_module

    for module in model.modules():
        if _HOOK in vars(module):
            vars(module)[_HOOK] = _idle_hook()  # Its own would move the tensors back as it goes.
            remove_hook_from_module(module)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward  # accelerate leaves a bound method there.
        vars(module).pop("hf_device_map", None)


def _stored_values(model: nn.Module, owner: Any) -> Values:
    """Load the model a second time, so that transformers renames, stacks and computes its tensors."""
    twin, missing = _loaded_again(owner)
    prefix = next(f"{path}." if path else "" for path, module in model.named_modules() if module is owner)
    own, stored = ({name: table[key] for name, table, key in _places(root)} for root in (model, twin))
    # init_empty_weights leaves buffers real, with their first values and not the checkpoint's.
    saved_buffers = twin.state_dict().keys() & dict(twin.named_buffers()).keys()

    def values(name: str) -> Tensor | None:
        key = plain_name(name.removeprefix(prefix))
        return stored.get(key) if key not in missing and (own[name].is_meta or key in saved_buffers) else None

    return values


def _loaded_again(model: Any) -> tuple[Any, set[str]]:
    """Return the model as its files have it, and the names of the tensors that they lack."""
    if not (name := model.config.name_or_path):
        raise QuantizationError(f"the model is on the meta device, and its config names no files to read; {_ADVICE}")
    options = {"config": model.config, "dtype": model.dtype, "ignore_mismatched_sizes": True}
    load, loaded = functools.partial(type(model).from_pretrained, output_loading_info=True, **options), None
    failure = f"the model is on the meta device, and its weights could not be read from {name}"
    with explained(failure, advice=_ADVICE), torch.random.fork_rng([]), mapped.loading():
        with mapped.unless_too_large():
            loaded = load(name, **source_revision(model.config))
        twin, notes = loaded or load(None, state_dict=mapped.stored_tensors(functools.partial(source_file, model)))
    return twin, {*notes["missing_keys"], *(key for key, *_ in notes["mismatched_keys"])}


def _offloaded_values(model: nn.Module, owner: Any) -> Values:
    """Ask the hooks, which know the offload folder. Each forward unties what they hold, so the ties are made again."""
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    readers: dict[str, Callable[[], Tensor]] = {}
    for module, prefix in paths.items():
        for hook in _offloading_hooks(module):
            held = (
                *module.named_parameters("", hook.place_submodules),
                *module.named_buffers("", hook.place_submodules),
            )
            readers |= {prefix + key: functools.partial(_read, hook.weights_map, key) for key, t in held if t.is_meta}
    tensors = dict(model.named_parameters(remove_duplicate=False))
    names = {plain_name(name): name for name in tensors}
    tied: dict[str, Tensor] = {}
    for pair in (getattr(owner, "all_tied_weights_keys", None) or {}).items():
        if all(both := [names.get(paths[owner] + name, "") for name in pair]):
            target, source = (tied.get(name, readers[name]() if name in readers else tensors[name]) for name in both)
            if not source.is_meta and (target.is_meta or source.cpu().equal(target.cpu())):
                tied |= dict.fromkeys(both, source)
    return lambda name: tied[name] if name in tied else readers[name]() if name in readers else None


def _read(weights: Any, key: str) -> Tensor:
    """Read an offloaded tensor where it lies. accelerate's own reader would take it to the GPU."""
    while hasattr(weights, "prefix"):
        weights, key = weights.dataset, weights.prefix + key
    if getattr(weights, "device", None) is not None:
        weights = copy.copy(weights)
        weights.device = None
    with explained(f"the offloaded {key} could not be read", advice="keep the model's files and its offload folder"):
        return weights[key]
