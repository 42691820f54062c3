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

from qatkit.deploy.freeze.freezing import unwrapped
from qatkit.jobs.loading import checkpoints, hub
from qatkit.jobs.loading.preprocessing import LoadedModel, with_preprocessing
from qatkit.jobs.loading.source import Source
from qatkit.jobs.reading.media import photos
from qatkit.jobs.reading.samples import random_subset
from qatkit.jobs.tasks import TASKS, task_of
from qatkit.models import encoders, mapped, offloaded, pretrained
from qatkit.support.errors import QuantizationError, first_line, warn

_SIDE, _CROPPED_SHARE = 224, 0.875
_SMALL_SIDE, _LOOKED_AT = 128, 8
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(
    path: Path, function: str, *, data: Path | None, trust: bool, tokens: int | None, dtype: Any = torch.float32
) -> LoadedModel:
    """Call the function, which returns a model or ``(model, preprocess)``."""
    with checkpoints.watching() as made_up, mapped.loading() if dtype == "auto" else contextlib.nullcontext():
        result = _call(path, function)
    model, preprocess = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(model, nn.Module) or not (preprocess is None or callable(preprocess)):
        found = ", ".join(type(part).__name__ for part in (model, preprocess) if part is not None) or "None"
        raise QuantizationError(f"{path}:{function} must return a torch.nn.Module or (module, preprocess), not {found}")
    if isinstance(model, torch.jit.ScriptModule):
        raise QuantizationError(f"{path}:{function} returns TorchScript; return the model that it was made from")
    model = unwrapped(model)
    inner, config = pretrained.base_model(model), getattr(model, "config", None)
    head = task_of(type(inner).__name__, config) if hasattr(inner, "save_pretrained") else None
    try:
        checkpoints.require_float(getattr(config, "to_dict", dict)() if head else {}, "return the float model")
        advice = "download or save it again, or give them their values with load_state_dict"
        checkpoints.require_weights(made_up(model), advice, pools=bool(head and head.auto))
        with offloaded.filled(model):
            model.to("cpu", None if dtype == "auto" else dtype)
    except QuantizationError as error:
        raise QuantizationError(f"{path}:{function}: {error}") from error
    if dtype == "auto":
        mapped.move_to_disk(model)
    task = head or TASKS["image classifier" if data and data.is_dir() else "text classifier"]
    if preprocess is None and head and (source := getattr(model, "name_or_path", "")):
        try:
            preprocess = hub.preprocessor(Source(source), task, trust=trust)
        except Exception as error:
            raise QuantizationError(
                f"the preprocessing of {source} could not be loaded ({first_line(error)}); return (model, preprocess)"
            ) from error
    if task.reads == "images" and preprocess is None:
        if hasattr(model, "pretrained_cfg"):
            return hub.timm_model(model)
        preprocess, words = _usual_preprocessing(data)
        warn(f"{path}:{function} returns no preprocessing, so images {words}; return (model, transform) for your own")
    elif task.reads not in ("images", "sounds"):
        if preprocess is None:
            raise QuantizationError(f"for text, {path}:{function} must return (model, tokenizer)")
        preprocess = pretrained.as_trained(preprocess)
    if task.name == "sentence encoder":
        if pretrained.source_file(inner, "modules.json"):
            warn(f"{path}:{function} gets the mean of its tokens; for the pooling in its folder, give that as MODEL")
        model = encoders.SentenceEncoder(model)
    return with_preprocessing(model, task, preprocess, tokens)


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


def _usual_preprocessing(folder: Path | None) -> tuple[Callable[[Image.Image], Tensor], str]:
    """Small images of one size were made for a model. Others are photos, which most models take as ImageNet's."""
    sizes = set()
    for sample in random_subset(photos.read(folder), _LOOKED_AT).samples if folder and folder.is_dir() else ():
        with contextlib.suppress(QuantizationError):
            sizes.add(photos.load(Path(str(sample.content)), "L").size)
    if len(sizes) == 1 and max(size := sizes.pop()) <= _SMALL_SIDE:
        return lambda image: _pixels(image.resize(size)), f"stay at {size[0]} × {size[1]}, scaled to [0, 1]"
    return _as_imagenet, f"get ImageNet's, at {_SIDE} pixels"


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


def _as_imagenet(image: Image.Image) -> Tensor:
    pixels = _pixels(ImageOps.fit(image, (_SIDE, _SIDE), Image.Resampling.BILINEAR, bleed=(1 - _CROPPED_SHARE) / 2))
    mean, deviation = (torch.tensor(values[: len(pixels)])[:, None, None] for values in (_MEAN, _DEVIATION))
    return (pixels - mean) / deviation
