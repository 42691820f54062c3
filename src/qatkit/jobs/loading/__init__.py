"""From the MODEL argument to a float model with its preprocessing."""

import re
from pathlib import Path
from typing import Any

from qatkit.jobs.loading import function, hub
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.loading.source import could_be_on_hub
from qatkit.jobs.options import Options
from qatkit.jobs.tasks import Task
from qatkit.support.errors import QuantizationError

_FUNCTION = re.compile(r"(.+\.py):(\w+)")


def load(options: Options, dtype: Any, check: hub.Check | None = None) -> LoadedModel:
    """``check`` sees a config before the weights.

    With the ``dtype`` "auto", the model keeps the one that it is stored in, and its parameters stay on disk.
    """
    if options.revision and (_FUNCTION.fullmatch(options.model) or Path(options.model).exists()):
        raise QuantizationError(f"--revision is for a name on the hub, and {options.model} is on this machine")
    if found := _FUNCTION.fullmatch(options.model):
        trust, tokens = options.trust_remote_code, options.max_length
        return function.load(Path(found[1]), found[2], data=options.data, trust=trust, tokens=tokens, dtype=dtype)
    return _repository(options).load(options.max_length, dtype, check)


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
