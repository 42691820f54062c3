import dataclasses
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qatkit
from qatkit import Format, QuantizationError, Recipe, Rule
from qatkit.passes.recipe import RECIPES
from tests.support import TextNet, text

V1 = Path(__file__).with_name("recipe-v1.toml")
MEANING = Recipe(
    weight=Format(bits=4, block_size=32, symmetric=False),
    activation=None,
    edge_bits=8,
    freeze_bn=100,
    rules=[
        Rule("q", weight=Format(type="e4m3"), activation=Format(type="e4m3", granularity="token")),
        Rule("head", weight=None),
    ],
)
FORMATS = st.none() | st.builds(
    Format,
    bits=st.integers(2, 16),
    symmetric=st.none() | st.booleans(),
    range=st.sampled_from([None, "learned"]),
    decay=st.floats(0, 1),
)
RULES = st.builds(Rule, st.text(), weight=FORMATS | st.just(...), activation=FORMATS | st.just(...))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recipe.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_version_1_file_keeps_its_meaning_in_any_encoding(path, encoding):
    path.write_bytes(V1.read_text().replace("\n", "\r\n").encode(encoding))
    assert Recipe.load(path) == Recipe.load(V1) == MEANING


@given(st.builds(Recipe, weight=FORMATS, activation=FORMATS, rules=st.lists(RULES, max_size=3)))
@pytest.mark.slow
def test_recipes_round_trip(path, recipe):
    recipe.save(path)
    assert Recipe.load(path) == recipe


def test_a_new_field_round_trips(path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(Recipe):
        smoothing: float | None = 0.1
        span: tuple[int, ...] = ()

    Later(smoothing=None, span=(1, 2)).save(path)
    assert Later.load(path) == Later(smoothing=None, span=(1, 2))


@pytest.mark.parametrize("name", RECIPES)
def test_a_saved_named_recipe_outlives_a_change_to_the_name(path, monkeypatch, name):
    recipe = Recipe.named(name)
    recipe.save(path)
    monkeypatch.setitem(RECIPES, name, MEANING)
    assert Recipe.load(path) == recipe


def test_a_file_changes_only_what_it_names_in_its_base(path):
    path.write_text('version = 1\nbase = "w4a4"\nedge_bits = "none"\nweight.bits = 3')
    base = Recipe.named("w4a4")
    assert Recipe.load(path) == dataclasses.replace(
        base, edge_bits=None, weight=dataclasses.replace(base.weight, bits=3)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "version = 1"),
        (b"version = true", "version = 1"),
        (b"version = 2\nnew = 1", "upgrade qatkit"),
        (b"version = 1\n[weight", "not valid TOML"),
        (b"version = 1\n#\xff", "not text"),
        (b"version = 1\nbas = 'w4'", "closest is 'base'"),
        (b"version = 1\nbase = 4", "unknown recipe 4"),
        (b"version = 1\nweight.bit = 4", "'weight.bit'; the closest is 'bits'"),
        (b"version = 1\nweight.bits = '4'", "weight.bits must be an integer"),
        (b"version = 1\nweight.bits = 40", "from 2 to 16"),
        (b"version = 1\nweight = 4", 'weight must be a table or "float"'),
        (b"version = 1\n[rules]", "rules must be an array"),
        (b"version = 1\n[[rules]]", r"rules\[0\].pattern is missing"),
        pytest.param(b"a = " + b"[" * 5000, "not valid TOML", id="deep"),
        pytest.param(b"#" * 1_000_001, "over 1 MB", id="large"),
        (None, "could not read"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(path, content, message):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(QuantizationError, match=message) as caught:
        Recipe.load(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    MEANING.save(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(QuantizationError, match="No space"):
        Recipe().save(path)
    assert Recipe.load(path) == MEANING
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("spell", [str, Path])
def test_prepare_takes_a_file_and_its_checkpoint_does_not_depend_on_the_path(spell):
    model = qatkit.prepare(TextNet(), text(), spell(V1))
    assert qatkit.quantizers(model)["q.weight"].format.type == "e4m3"
    qatkit.prepare(TextNet(), text(), MEANING).load_state_dict(model.state_dict())
