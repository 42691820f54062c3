"""A model from ``file.py:function``."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from qatkit.deploy.freeze.source import unwrapped
from qatkit.jobs.loading import array_inputs, checkpoints, hub, vision
from qatkit.jobs.loading.preprocessing import LoadedModel, with_preprocessing
from qatkit.jobs.loading.source import Source
from qatkit.jobs.options import Options
from qatkit.jobs.reading.media import arrays, folders, photos, sounds
from qatkit.jobs.reading.samples import random_subset
from qatkit.jobs.tasks import TASKS, Task, task_of
from qatkit.models import encoders, mapped, offloaded, pretrained
from qatkit.support.errors import QuantizationError, first_line, warn

_SIDE, _CROPPED_SHARE = 224, 0.875
_SMALL_SIDE, _LOOKED_AT = 128, 8
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(path: Path, function: str, options: Options, dtype: Any = torch.float32) -> LoadedModel:
    """Call the function, which returns a model or ``(model, preprocess)``. The data tells what that takes."""
    name, data, trust = f"{path}:{function}", options.data, options.trust_remote_code
    with checkpoints.watching() as made_up, mapped.loading() if dtype == "auto" else contextlib.nullcontext():
        result = _call(path, function)
    model, preprocess = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(model, nn.Module) or not (preprocess is None or callable(preprocess)):
        found = ", ".join(type(part).__name__ for part in (model, preprocess) if part is not None) or "None"
        raise QuantizationError(f"{name} must return a torch.nn.Module or (module, preprocess), not {found}")
    if isinstance(model, torch.jit.ScriptModule):
        raise QuantizationError(f"{name} returns TorchScript; return the model that it was made from")
    model = unwrapped(model)
    inner, config = pretrained.base_model(model), getattr(model, "config", None)
    head = task_of(type(inner).__name__, config) if hasattr(inner, "save_pretrained") else None
    try:
        checkpoints.require_float(getattr(config, "to_dict", dict)() if head else {}, "return the float model")
        advice = "download or save it again, or give them their values with load_state_dict"
        checkpoints.require_weights(missing := made_up(model), advice, pools=bool(head and head.auto))
        if head is None and any("pooler.dense" in name for name in missing):
            warn(f"{name}: its checkpoint lacks the pooler, so pooler_output is random and must not be used")
        with offloaded.filled(model):
            model.to("cpu", None if dtype == "auto" else dtype)
    except QuantizationError as error:
        raise QuantizationError(f"{name}: {error}") from error
    if dtype == "auto":
        mapped.move_to_disk(model)
    source = getattr(model, "name_or_path", "") if head else ""
    task = head or _task_for(data)
    if task.name == "sentence encoder":
        if pretrained.source_file(inner, "modules.json"):
            warn(f"{name} gets the mean of its tokens; for the pooling in its folder, give that as MODEL")
        model = encoders.SentenceEncoder(model)
    model = vision.with_own_outputs(model, task)
    row = array_inputs.first_row(data, model, options.label_column)
    if row is not None and not array_inputs.are_images(row, model):
        is_own = not hasattr(preprocess, "model_input_names")
        loaded = array_inputs.array_model(model, task, row, preprocess if is_own else None)
    elif task.reads == "images" and preprocess is None and hasattr(model, "pretrained_cfg"):
        loaded = hub.timm_model(model)
    else:
        if preprocess is None:
            preprocess = _stored_preprocessing(source, task, trust) if source else _guessed(name, task, data, row)
        if task.reads not in ("images", "sounds"):
            preprocess = pretrained.as_trained(preprocess)
        loaded = with_preprocessing(model, task, preprocess, options.max_length)
    loaded.is_task_guessed = head is None
    return loaded


def _task_for(data: Path | None) -> Task:
    """Until it has run, a model of the user's own class counts as a classifier of whatever the data is."""
    if data is None or not (data.is_dir() or arrays.holds(data)):
        return TASKS["text classifier"]
    has_sounds = (
        data.is_dir() and not folders.has_any(data, folders.SUFFIXES) and folders.has_any(data, sounds.SUFFIXES)
    )
    return TASKS["audio classifier" if has_sounds else "image classifier"]


def _stored_preprocessing(source: str, task: Task, trust: bool) -> Any:
    try:
        return hub.preprocessor(Source(source), task, trust=trust)
    except Exception as error:
        raise QuantizationError(
            f"the preprocessing of {source} could not be loaded ({first_line(error)}); return (model, preprocess)"
        ) from error


def _guessed(name: str, task: Task, data: Path | None, row: arrays.Row | None) -> Any:
    """Return the preprocessing for a function that gives none. A recording needs none."""
    if task.reads == "sounds":
        return None
    if task.reads != "images":
        raise QuantizationError(f"for text, {name} must return (model, tokenizer)")
    preprocess, words = _usual_preprocessing(_photo_sizes(data) if row is None else {row.image_size})
    warn(f"{name} returns no preprocessing, so images {words}; return (model, transform) for your own")
    return preprocess


def _call(path: Path, function: str) -> Any:
    if not path.is_file():
        raise QuantizationError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location("_qatkit_model", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, so that it can import its neighbours.
    try:
        spec.loader.exec_module(module)
        if callable(builder := getattr(module, function, None)):
            return builder()
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        raise QuantizationError(f"{path}{f', line {lines[-1]}' if lines else ''}: {first_line(error)}") from error
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
    raise QuantizationError(f"{path} has no function {function!r}; it defines {', '.join(own) or 'none'}")


def _photo_sizes(folder: Path | None) -> set[tuple[int, int]]:
    sizes = set()
    for sample in random_subset(photos.read(folder), _LOOKED_AT).samples if folder and folder.is_dir() else ():
        with contextlib.suppress(QuantizationError):
            sizes.add(photos.load(Path(str(sample.content)), "L").size)
    return sizes


def _usual_preprocessing(sizes: set[tuple[int, int]]) -> tuple[Callable[[Image.Image], Tensor], str]:
    """Small images of one size were made for a model. Others are photos, which most models take as ImageNet's."""
    if len(sizes) == 1 and max(size := sizes.pop()) <= _SMALL_SIDE:
        return lambda image: _pixels(image.resize(size)), f"stay at {size[0]} × {size[1]}, scaled to [0, 1]"
    return _as_imagenet, f"get ImageNet's, at {_SIDE} pixels"


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


def _as_imagenet(image: Image.Image) -> Tensor:
    pixels = _pixels(ImageOps.fit(image, (_SIDE, _SIDE), Image.Resampling.BILINEAR, bleed=(1 - _CROPPED_SHARE) / 2))
    mean, deviation = (torch.tensor(values[: len(pixels)])[:, None, None] for values in (_MEAN, _DEVIATION))
    return (pixels - mean) / deviation
