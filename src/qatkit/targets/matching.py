"""Whether a runtime that knows models by their architecture can run one, and which others could.

Such a runtime takes no graph. It builds a model from its own code, which ignores some settings of the config. A model
with such a setting would compute something else there, so it is refused.
"""

from typing import Any

from torch import nn

from qatkit.models.encoders import SentenceEncoder
from qatkit.models.pretrained import base_model_path
from qatkit.support.errors import QuantizationError
from qatkit.targets.architectures import ARCHITECTURES
from qatkit.targets.decoders import Architecture, LanguageModel
from qatkit.targets.gguf.template import template_of
from qatkit.targets.target import TARGETS

_TEMPLATE_ADVICE = (
    "For llama.cpp all the same, convert the model with its convert_hf_to_gguf.py, and pass the float file as "
    "--template FILE.gguf (template= in prepare)"
)


def find_language_model(root: nn.Module, runtime: str) -> LanguageModel:
    """Return the model in ``root``, which may be a wrapper, with its row. Raise if the runtime can't run it."""
    if TARGETS[runtime].ggml and (template := template_of(root)) is not None:
        return any_language_model(root, runtime)._replace(template=template)
    module, path = _module_in(root, runtime)
    model = require_config(module.config, runtime, type(module).__name__)._replace(module=module, path=path)
    if not (TARGETS[runtime].takes_embedders or model.head_path):
        raise _no_language_model(module, runtime)
    if (blocks := len(module.get_submodule(model.blocks))) != model.config.num_hidden_layers:
        raise QuantizationError(f"the model has {blocks} blocks, and its config others; set num_hidden_layers={blocks}")
    return model._replace(steps=root.steps) if isinstance(root, SentenceEncoder) else model


def any_language_model(root: nn.Module, runtime: str) -> LanguageModel:
    """Return the model in ``root`` without a row, whatever its architecture. It has to predict tokens."""
    module, path = _module_in(root, runtime)
    if module.get_output_embeddings() is None or module.config.is_encoder_decoder:
        raise _no_language_model(module, runtime)
    return LanguageModel(module.config, module.config.get_text_config().model_type, Architecture(), module, path)


def _module_in(root: nn.Module, runtime: str) -> tuple[Any, str]:
    path = f"model.{base_model_path(root.model)}" if isinstance(root, SentenceEncoder) else base_model_path(root)
    module = root.get_submodule(path := path.rstrip("."))
    if not hasattr(module, "get_output_embeddings"):
        raise _no_language_model(module, runtime)
    return module, path


def _no_language_model(module: nn.Module, runtime: str) -> QuantizationError:
    return QuantizationError(
        f"qatkit can't write a {type(module).__name__} for {runtime}, which takes language models of transformers"
    )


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
    write_another = f"the recipe out, and write {' or '.join(others)}"
    if TARGETS[runtime].ggml and _known_type(config, runtime) is None:
        raise QuantizationError(f"{found}. {_TEMPLATE_ADVICE}" + f". Or leave {write_another}" * bool(others))
    if others:
        raise QuantizationError(f"{found}. Leave {write_another}")
    template_advice = f". {_TEMPLATE_ADVICE}" * (config.get_text_config().model_type not in ARCHITECTURES)
    raise QuantizationError(f"{found}. Nor does another target for language models take it{template_advice}")


def _known_type(config: Any, runtime: str) -> str | None:
    """A model that comes with its own code probably derives from the one whose config its own derives from."""
    types = (getattr(kind, "model_type", "") for kind in type(config.get_text_config()).__mro__)
    return next((each for each in types if each in TARGETS[runtime].architectures), None)


def _match(config: Any, runtime: str, name: str) -> LanguageModel | str:
    """Return the config with its row, or the reason for refusing it."""
    known = TARGETS[runtime].architectures
    if (model_type := _known_type(config, runtime)) is None:
        return f"qatkit can't write a {name} for {runtime}; it knows the types {', '.join(known)}"
    row = ARCHITECTURES.get(model_type, Architecture())
    row = row._replace(name=row.name_for(config.get_text_config())) if row.name_for else row
    model = LanguageModel(config, model_type, row)
    for requirement in known[model_type]:
        for key, value, allowed in requirement(model):
            if value not in allowed:
                values = " or ".join(map(repr, allowed))
                return f"{runtime} runs a {name} only with {key}={values}, and this model has {value!r}"
    return model
