"""From the MODEL argument to a float model with its preprocessing."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from qatkit.jobs.loading import array_inputs, camera, function, hub
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.loading.source import could_be_on_hub
from qatkit.jobs.options import Options
from qatkit.jobs.reading.media import arrays
from qatkit.jobs.tasks import Task
from qatkit.recording.inputs import as_inputs
from qatkit.support.errors import QuantizationError, explained
from qatkit.targets import TARGETS

_FUNCTION = re.compile(r"(.+\.py):(\w+)")
_PADDED_TOKENS, _PADDED_CONTEXT = 128, 384  # A phone computes on all of them, however short the text.


def load(options: Options, dtype: Any, check: hub.Check | None = None) -> LoadedModel:
    """``check`` sees a config before the weights.

    With the ``dtype`` "auto", the model keeps the one that it is stored in, and its parameters stay on disk.
    """
    if options.revision and (_FUNCTION.fullmatch(options.model) or Path(options.model).exists()):
        raise QuantizationError(f"--revision is for a name on the hub, and {options.model} is on this machine")
    form, target = camera.asked_form(options), TARGETS.get(options.target or "")
    is_static = target is not None and target.static_shapes
    # A runtime of language models takes text, so its reader is the one to refuse arrays.
    data = None if target and target.is_for_language_models and arrays.holds(options.data) else options.data

    def require_fit(config: Any, task: Task) -> None:
        if is_static and not task.fits_phones:
            raise QuantizationError(
                f"a file for {options.target} takes inputs of one size, and those of a {task.name} grow as it writes; "
                "write it for onnxruntime" + ", or as a .gguf file" * (not task.generates)
            )
        if check is not None and config is not None:
            check(config, task)

    if found := _FUNCTION.fullmatch(options.model):
        loaded = function.load(Path(found[1]), found[2], dataclasses.replace(options, data=data), dtype)
        require_fit(None, loaded.task)
    else:
        loaded = _repository(options).load(options.max_length, dtype, require_fit)
        row = array_inputs.first_row(data, loaded.model, options.label_column)
        if row is not None and not (loaded.task.reads == "images" and row.is_image):
            fed = array_inputs.array_model(loaded.model, loaded.task, row)
            loaded = dataclasses.replace(fed, is_task_guessed=loaded.is_task_guessed)
    loaded.keys = array_inputs.wanted_by(loaded.model, options.label_column)
    if is_static:
        _pad(loaded, options.max_length)
    if any(form):
        camera.take_form(loaded, *form)
    return loaded


def _pad(loaded: LoadedModel, length: int | None) -> None:
    """Have every text or recording take one length. Without ``length``, that of recordings follows from the data."""
    loaded.is_padded = loaded.task.reads not in ("images", "arrays")
    if loaded.task.reads not in ("texts", "tags"):
        return
    if loaded.tokenize is None:
        with explained("the model's preprocessing failed"):
            short, long = ([x.shape for x in as_inputs(loaded.encode([("a " * n,)])).tensors()] for n in (1, 40))
        if short != long:
            raise QuantizationError("a phone's file takes inputs of one size; have your tokenizer pad to one length")
    elif length is None:
        usual = _PADDED_CONTEXT if loaded.task.name == "question answerer" else _PADDED_TOKENS
        loaded.tokens = min(loaded.tokens, usual)
    elif length > loaded.tokens:
        raise QuantizationError(f"--max-length: the model takes at most {loaded.tokens:,} tokens, not {length:,}")


def task(options: Options) -> Task:
    """Return the kind of model. Only a function has to build it for that."""
    return load(options, "auto").task if _FUNCTION.fullmatch(options.model) else _repository(options).task()


def _repository(options: Options) -> hub.Repository:
    name = options.model
    if name.endswith(".py"):
        raise QuantizationError(f"name the function that builds the model, as in {name}:build")
    if Path(name).is_file():
        raise QuantizationError(f"{name} is a file; give the float model's folder, or load it in file.py:function")
    on_hub = re.sub("^hf[-_]hub:", "", name)
    if not Path(name).exists() and not could_be_on_hub(on_hub):
        raise QuantizationError(f"there is no folder {name}")
    return hub.Repository(on_hub, options.trust_remote_code, options.revision)
