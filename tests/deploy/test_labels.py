"""The label of a language model, the type that its GGUF file declares, and the mixes that end in S and L."""

import copy
import dataclasses
import pickle

import pytest

import qatkit
from qatkit import Format, QuantizationError, Recipe, Rule
from qatkit.deploy.labels import label_of
from qatkit.inspection.gguf_file import GgufFindings
from qatkit.passes.recipe import as_data
from qatkit.recording.inputs import as_inputs
from qatkit.tuning.allocation.stand_ins import StandIns
from tests.language_models import batches, build

pytest.importorskip("gguf")


def prepared(recipe, **options):
    model, tokenizer = build("qwen2", 256, num_hidden_layers=1)
    return qatkit.prepare(model, batches(1)[0], recipe, **options), tokenizer


def types_of(model):
    return {name: quantizer.format.type for name, quantizer in qatkit.quantizers(model).items()}


def rule(pattern, type):
    return Rule(pattern, weight=type and Format(type=type))


@pytest.mark.parametrize(
    ("recipe", "options", "label"),
    [
        ("Q4_K_S", {}, "Q4_K_S"),
        (dataclasses.replace(Recipe.named("q3_k_l"), dampening=0.1), {}, "Q3_K_L"),
        ("bf16", {}, "BF16"),
        ("w4", {"target": "mlx"}, "w4"),
        ("q8_0", {"rules": [rule("*", "q5_0")]}, "Q5_0-5.50bpw"),
        (dataclasses.replace(Recipe.named("q8_0"), rules=[rule("*", "q4_0")]), {}, "Q4_0-4.50bpw"),
        ("w4", {"target": "mlx", "rules": [Rule("*", weight=Format(bits=3, block_size=64))]}, "int3-3.50bpw"),
    ],
)
def test_the_label_tells_what_is_in_the_model(recipe, options, label):
    assert label_of(prepared(recipe, **options)[0]) == label


@pytest.mark.parametrize(
    ("recipe", "rules", "declared"),
    [
        ("q3_k_l", [], "Q3_K_L"),
        ("q8_0", [rule("*", "q4_k")], "Q4_K_S"),
        ("q8_0", [rule("*", "q4_k"), rule("*.down_proj", "q6_k")], "Q4_K_M"),
        (dataclasses.replace(Recipe.named("q8_0"), rules=[rule("*.layers.*", "q4_0")]), [], "Q4_0"),
        ("q8_0", [rule("*.layers.*", None)], "ALL_F32"),
    ],
)
def test_a_gguf_file_declares_the_nearest_mix(recipe, rules, declared, tmp_path):
    model, tokenizer = prepared(recipe, rules=rules)
    result = qatkit.export(model, batches(1)[0], tmp_path / "model.gguf", tokenizer=tokenizer, verify=False)
    assert GgufFindings(result.path).facts["recipe"] == declared


def test_a_mix_outlives_files_states_and_copies(tmp_path):
    (path := tmp_path / "recipe.toml").write_text(
        'version = 1\nbase = "q3_k_l"\n[[rules]]\npattern = "*.q_proj"\nweight.type = "q8_0"'
    )
    model, usual = prepared(path)[0], prepared("q3_k_m")[0]
    found = {name.split(".")[-2]: type for name, type in types_of(model).items()}
    assert [found[f"{name}_proj"] for name in ("q", "k", "o", "down")] == ["q8_0", "q3_k", "q5_k", "q5_k"]
    recipe = pickle.loads(pickle.dumps(Recipe.load(path)))
    other = prepared(recipe)[0]
    other.load_state_dict(model.state_dict())
    stand_ins = StandIns(copy.deepcopy(model).qatkit, [as_inputs(batches(1)[0])])
    assert stand_ins.recipe == recipe and types_of(other) == types_of(model)
    with pytest.raises(QuantizationError, match="prepared with recipe"):
        usual.load_state_dict(prepared("q3_k_s")[0].state_dict())


def test_a_recipe_without_a_mix_stores_none(tmp_path):
    Recipe.named("q4_k_m").save(path := tmp_path / "recipe.toml")
    assert "mix" not in path.read_text()
    assert as_data(Recipe.named("q4_k_m")) == {"weight": {"type": "q4_k"}, "activation": None}


@pytest.mark.parametrize(("type", "mix"), [("q4_k", "large"), ("q4_0", "small"), ("q4_k", "s"), (None, "small")])
def test_a_mix_that_llama_cpp_lacks_is_refused(type, mix):
    with pytest.raises(QuantizationError, match=f"no mix='{mix}' .* 'large' with q3_k"):
        Recipe(weight=type and Format(type=type), activation=None, mix=mix)
