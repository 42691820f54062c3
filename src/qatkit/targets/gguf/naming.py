"""llama.cpp's names for the tensors of a model that has a row, from the maps of the gguf package."""

import re
from collections.abc import Iterator

from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError, import_extra
from qatkit.targets.decoders import LanguageModel, plain_path
from qatkit.targets.gguf import arrangements, keys, pooling
from qatkit.targets.gguf.origins import Layout, Origin, Part, block_of

# The maps go by the names in checkpoints. These are the ends of the paths that a loaded model has besides.
_IN_A_BLOCK = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    **{f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")},  # Among sparse blocks.
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mixer.D": "ssm_d",
}
# By their paths within the tower or the model. A classifier is a dense layer, tanh and an output layer, and BERT calls
# the first two its pooler.
_CLASSIFIER = {
    "pooler.dense": "cls",
    "classifier": "cls.output",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
}


def tensor_names(model: LanguageModel) -> dict[str, str]:
    """Return the name of each tensor that has one, by its path in the prepared model."""
    gguf = import_extra("gguf", "gguf", "naming a language model's tensors")
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == model.architecture.name)
    known, tower = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers), model.tower
    head, blocks, found = model.head_path, f"{model.prefix}{model.blocks}.", {}
    classifier = _CLASSIFIER if pooling.is_classifier(model) else {}
    for path in model.tensor_paths():
        own, (module, _, suffix) = path.removeprefix(model.prefix), path.rpartition(".")
        end = next((end for end in _IN_A_BLOCK if path.startswith(blocks) and path.endswith(f".{end}")), None)
        # The text tower of a multimodal model goes by the names that it would have by itself.
        spellings = (own, f"model.{own.removeprefix(tower)}") if own.startswith(tower) else (own,)
        spellings = (own.removeprefix(tower),) if model.architecture.head == "none" else spellings
        name = next(filter(None, (known.get_name(each, (".weight", ".bias")) for each in spellings)), None)
        if layer := classifier.get(spellings[0].rpartition(".")[0]):
            name = f"{layer}.{suffix}"
        if end or module == head:
            found[path] = f"blk.{block_of(own)}.{_IN_A_BLOCK[end]}" if end else f"output.{suffix}"
        elif name and suffix != "inv_freq":
            found[path] = name if re.search(r"\.(weight|bias)$", name) else f"{name}.weight"
    return found


def weight_path(node: Node) -> str:
    """Return the path of a recorded layer's weight."""
    module, _, attribute = (node.weights[0].path or "").rpartition(".")
    is_own = plain_path(module) == plain_path(node.module) and not attribute.startswith("weight")
    return f"{plain_path(node.module)}.{attribute if is_own else 'weight'}"


def no_layer(name: str, model: LanguageModel, runtime: str) -> QuantizationError:
    return QuantizationError(f"{name} is no layer of {model.architecture.name} as {runtime} runs it")


def layout_of_row(model: LanguageModel) -> Layout:
    """Return what the file of a model with a row holds. A tied head is listed, although the file may lack it."""
    origins = list(_as_in_the_model(model))
    for arrange in (*arrangements.COMMON, *model.architecture.arrangements):
        origins = [arranged for origin in origins for arranged in arrange(model, origin)]
    return Layout(origins, [origin.name for origin in origins], keys.of_row(model))


def _as_in_the_model(model: LanguageModel) -> Iterator[Origin]:
    for path, name in tensor_names(model).items():
        shape, holder = tuple(model.tensor(path).shape), model.holder(path)
        is_matrix = len(shape) > 1 and name.endswith(".weight")
        holder = getattr(holder, "base_layer", holder)
        turned = is_matrix and (type(holder).__name__ == "Conv1D" or getattr(holder, "is_transposed", False))
        shape = (*shape[:-2], shape[-1], shape[-2]) if turned else shape
        yield Origin(name, shape, shape[-1] if is_matrix else 1, (Part(path, turned=turned),))
