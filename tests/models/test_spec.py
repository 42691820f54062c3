"""The description of a model, and the walk through its blocks that rests on it."""

import dataclasses
import warnings

import pytest
import torch
import transformers
from torch import nn

import qatkit
from qatkit.models.spec import describe
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import engine_of
from qatkit.run.simulation import Simulate
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import Walker

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS = torch.arange(12).view(2, 6)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic")
    return transformers.ResNetForImageClassification(config), {"pixel_values": torch.randn(2, 3, 32, 32)}


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)
    return transformers.ViTForImageClassification(config), {"pixel_values": torch.randn(2, 3, 16, 16)}


def t5():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": IDS, "decoder_input_ids": IDS}


def llama():
    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **SIZES)
    return transformers.LlamaForCausalLM(config), {"input_ids": IDS, "use_cache": False}


def mixtral():
    config = transformers.MixtralConfig(vocab_size=32, num_key_value_heads=2, num_local_experts=4, **SIZES)
    return transformers.MixtralForCausalLM(config), {"input_ids": IDS, "use_cache": False}


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(2, 8)


class Leaky(nn.Module):
    """Its blocks hand on a tensor behind the model's back, and the first one's result is read again at the end."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, notes):
            notes.append(self.up(x))
            return x + self.down(notes[-1])

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(self.Block() for _ in range(3)), nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        first, notes = self.blocks[0](x, []), []
        x = self.blocks[2](self.blocks[1](first, []), notes)
        return nn.functional.linear(x + first + notes[0], self.head)


def leaky():
    return Leaky(), torch.randn(2, 8)


@dataclasses.dataclass
class Carried:
    x: torch.Tensor


class Sideways(nn.Module):
    """Its blocks return their result, and also hand it on in one more ``way``."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, way, skips):
            y = self.down(self.up(x + skips.pop() if way == "pop" else x))
            if way == "append":
                skips.append(y)
            self.kept = y if way == "attribute" else None
            return Carried(y) if way == "dataclass" else y

    def __init__(self, way):
        super().__init__()
        self.way, self.hooked = way, []
        self.blocks, self.head = nn.ModuleList(self.Block() for _ in range(3)), nn.Linear(8, 4)
        if way == "hook":
            self.blocks[0].down.register_forward_hook(lambda _, x, y: self.hooked.append(y))

    def forward(self, x):
        skips = [x * 2, x * 3, x * 4, x * 5] if self.way == "pop" else []
        self.hooked.clear()
        for block in self.blocks:
            y = block(x, self.way, skips)
            if self.way == "dataclass":
                y.x = y.x * 2
            x = y.x if self.way == "dataclass" else y
        return self.head(x + sum([*skips, *self.hooked, self.blocks[0].kept if self.way == "attribute" else 0]))


@pytest.mark.parametrize("way", ["pop", "append", "attribute", "dataclass", "hook"])
@torch.no_grad()
def test_a_block_that_does_more_than_return_its_result_runs_again(way):
    engine, example = prepared(lambda: (Sideways(way), torch.randn(2, 8)))
    walker, batches, wanted, found = Walker(engine, example), [example, as_inputs(torch.randn(2, 8))], [], []
    with walker.watching(Simulate(), ["head.weight"], lambda layer: wanted.append(layer.input.clone())) as source:
        for batch in batches:
            walker.run(batch, source)
    walk = Walk(walker, batches, Simulate())
    walk.finish(3)
    walk.visit({"head.weight": 1}, lambda layer: found.append(layer.input.clone()))
    torch.testing.assert_close(found, wanted)


def prepared(build):
    torch.manual_seed(0)
    model, example = build()
    with warnings.catch_warnings(action="ignore"):  # Static ranges suit no language model, but test the walk best.
        qatkit.calibrate(qatkit.prepare(model.eval(), example, "int8"), [example])
    return engine_of(model), as_inputs(example)


@pytest.mark.parametrize(
    ("build", "towers"),
    [
        (resnet, [4]),
        (vit, [2]),
        (t5, [2, 2]),
        (llama, [2]),
        (mixtral, [2]),
        (mlp, [1]),
        (leaky, [3]),
    ],
)
@torch.no_grad()
def test_the_blocks_are_found_and_a_walk_gives_each_layer_its_input(build, towers):
    engine, example = prepared(build)
    walker, wanted, found = Walker(engine, example), {}, {}
    assert [len(blocks) for blocks in walker.spec.towers.values()] == towers
    assert all(block.layers for block in walker.spec.blocks)

    def noting(inputs):
        return lambda layer: inputs.setdefault(layer.name, []).append(layer.input.clone())

    with walker.watching(Simulate(), engine.quantizers, noting(wanted)) as source:
        walker.run(example, source)
    walk = Walk(walker, [example], Simulate())
    for name, inputs in wanted.items():
        walk.visit({name: len(inputs)}, noting(found))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_decoder_has_ends_that_are_tied_and_layers_that_share_an_input():
    engine, _ = prepared(llama)
    spec = describe(engine)
    assert (spec.embedding, spec.head) == (engine.root.model.embed_tokens, engine.root.lm_head)
    assert spec.tied == [["model.embed_tokens.weight", "lm_head.weight"]] and not spec.experts
    groups = [[name.split(".")[-2] for name in names] for names in spec.shared_inputs]
    assert groups == [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]] * 2


def test_experts_are_named():
    experts = describe(*prepared(mixtral)).experts
    assert experts and all(".experts." in name for name in experts)


@pytest.mark.parametrize(("room", "runs"), [(1 << 20, 1), (0, 3)])
@torch.no_grad()
def test_a_finished_block_runs_once_if_there_is_room_for_its_result(room, runs):
    engine, example = prepared(resnet)
    walker, calls = Walker(engine, example), []
    next(iter(walker.spec.blocks[0].layers.values())).register_forward_hook(lambda *_: calls.append(1))
    walk = Walk(walker, [example], Simulate(), room=room)
    for block in walker.spec.blocks[1:]:
        walk.visit(dict.fromkeys(block.layers, 1), lambda layer: None)
    assert len(calls) == runs


@torch.no_grad()
def test_a_walk_of_any_depth_needs_room_for_one_result():
    config = transformers.LlamaConfig(vocab_size=32, **SIZES | {"num_hidden_layers": 4})
    model, calls = qatkit.prepare(transformers.LlamaForCausalLM(config).eval(), IDS, "q4_0"), []
    walker = Walker(engine_of(model))
    for block in walker.spec.blocks:
        block.module.mlp.register_forward_hook(lambda *_: calls.append(1))
    walk = Walk(walker, [as_inputs(IDS)], walker.weights.original, room=4 * IDS.numel() * config.hidden_size)
    for count in range(1, 5):
        walk.finish(count)
    assert len(calls) == 4
