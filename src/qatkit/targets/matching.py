"""Whether a runtime that knows models by their architecture can run one, and which others could.

Such a runtime takes no graph. It builds a model from its own code, which ignores some settings of the config. A model
with such a setting would compute something else there, so it is refused.
"""

from typing import Any

from torch import nn

from qatkit.models.pretrained import base_model_path
from qatkit.support.errors import QuantizationError
from qatkit.targets.architectures import ARCHITECTURES
from qatkit.targets.decoders import Architecture, LanguageModel
from qatkit.targets.target import TARGETS


def find_language_model(root: nn.Module, runtime: str) -> LanguageModel:
    """Return the model in ``root``, which may be PEFT's wrapper, with its row. Raise if the runtime can't run it."""
    module: Any = root.get_submodule(path := base_model_path(root))
    if not hasattr(module, "get_output_embeddings") or module.get_output_embeddings() is None:
        raise QuantizationError(
            f"qatkit can't write a {type(module).__name__} for {runtime}, which takes language models of transformers"
        )
    model = require_config(module.config, runtime, type(module).__name__)._replace(module=module, path=path)
    if (blocks := len(module.get_submodule(model.blocks))) != model.config.num_hidden_layers:
        raise QuantizationError(f"the model has {blocks} blocks, and its config others; set num_hidden_layers={blocks}")
    return model


def require_config(config: Any, runtime: str, name: str | None = None) -> LanguageModel:
    """Return a config with its row, or raise an error that calls the model ``name`` and says who would take it.

    This needs no weights, so it can precede a download.
    """
    name = name or (config.architectures or [f"{config.model_type} model"])[0]
    if isinstance(found := _match(config, runtime, name), LanguageModel):
        return found
    others = [
        f"{f'a {target.suffix} file' if target.suffix else 'a folder'} with target={other!r} (--target {other})"
        for other, target in TARGETS.items()
        if isinstance(_match(config, other, name), LanguageModel)
    ]
    if not others:
        raise QuantizationError(f"{found}. Nor does another target for language models take it")
    raise QuantizationError(f"{found}. Leave the recipe out, and write {' or '.join(others)}")


def _match(config: Any, runtime: str, name: str) -> LanguageModel | str:
    """Return the config with its row, or the reason for refusing it."""
    known = TARGETS[runtime].architectures
    # A model that comes with its own code probably derives from the one whose config its own derives from.
    types = (getattr(kind, "model_type", "") for kind in type(config.get_text_config()).__mro__)
    if (model_type := next((each for each in types if each in known), None)) is None:
        return f"qatkit can't write a {name} for {runtime}; it knows the types {', '.join(known)}"
    model = LanguageModel(config, model_type, ARCHITECTURES.get(model_type, Architecture()))
    for requirement in known[model_type]:
        for key, value, allowed in requirement(model):
            if value not in allowed:
                values = " or ".join(map(repr, allowed))
                return f"{runtime} runs a {name} only with {key}={values}, and this model has {value!r}"
    return model
