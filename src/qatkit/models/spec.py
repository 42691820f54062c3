"""``ModelSpec``: the structure of a prepared model, found from one recorded run.

Tuning reads this description, and so knows no architecture by its name.
"""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from qatkit.models.pretrained import generates_text, pretrained_in
from qatkit.models.reference import plain_name
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.recording.frames import positional_names
from qatkit.recording.inputs import Inputs
from qatkit.recording.record import Recorder, record
from qatkit.run.engine import Engine
from qatkit.snapshots import device_of
from qatkit.support.torch_internals import hook_tables, tensor_tables

_EXAMPLE_TOKENS = 4


@dataclass(frozen=True)
class Block:
    """One of the repeated parts of a model, such as a transformer's layer or a ResNet's residual block.

    Attributes:
        layers: the modules that hold its quantized weights, by the name of each weight's quantizer.
        is_self_contained: whether the rest of the model depends on it only through what it returns. If so, a stored
            result can stand in for running it.
        feeds_only_next: whether nothing but the next block reads what it returns.
        tuple_length: that of what it returns, or 0 if that is no tuple.
    """

    path: str
    module: nn.Module
    layers: dict[str, nn.Module]
    is_self_contained: bool
    feeds_only_next: bool
    tuple_length: int


@dataclass(frozen=True)
class ModelSpec:
    """What tuning knows of a model. A weight is named after its quantizer.

    Attributes:
        blocks: in the order in which they run. A model without repeated blocks is one block, whose path is "".
        towers: the same blocks, by the path of the encoder, decoder or other part that they belong to.
        blocks_before: for each weight, how many blocks have ended when the model first uses it.
        shared_inputs: the groups of weights that multiply the same tensor, such as attention's q, k and v.
        experts: the weights of the experts in a mixture of experts.
        tied: the groups of paths that lead to one parameter.
        embedding: the layer that looks up tokens, in a language model.
        head: the layer that turns the last hidden state into logits, in a language model. ``tuning.logits.Head``
            follows the model from there to its outputs. An embedder has none.
        tables: the embeddings outside the blocks that take only ids, and are at least as large as that of the tokens.
        idle: the modules outside the blocks that the run had no use for, such as a vision tower that got no image.
    """

    blocks: list[Block]
    towers: dict[str, list[Block]]
    blocks_before: dict[str, int]
    shared_inputs: list[list[str]]
    experts: list[str]
    tied: list[list[str]]
    embedding: nn.Module | None
    head: nn.Module | None
    tables: list[nn.Module]
    idle: set[nn.Module]


def describe(engine: Engine, example: Inputs | None = None) -> ModelSpec:
    """Run the float model once on ``example``, and describe it. A model of text from transformers needs none.

    Without an example, it runs only if its structure has changed since the last time.
    """
    if example is not None:
        return _described(engine, example)
    model = engine.root
    structure = (
        [(path, module, list(hook_tables(module)[0])) for path, module in model.named_modules()],
        [(path, parameter.shape) for path, parameter in model.named_parameters()],
        _tied(model),
    )
    if engine.description is None or engine.description[0] != structure:
        engine.description = structure, _described(engine, None)
    return engine.description[1]


def _described(engine: Engine, example: Inputs | None) -> ModelSpec:
    model = engine.root
    with engine.running(None):
        recording = record(model, token_example(model) if example is None else example, whole=False)
    quantizers = {plain_name(name): name for name, quantizer in engine.quantizers.items() if quantizer.role == "weight"}
    names = {p: quantizers[plain_name(path)] for path, p in model.named_parameters() if plain_name(path) in quantizers}
    blocks = _blocks(recording, names)
    embedding, head = token_layers(model) if example is None or generates_text(model) else (None, None)
    return ModelSpec(
        blocks=blocks,
        towers=_towers(blocks),
        blocks_before=_blocks_before(engine, recording, blocks),
        shared_inputs=_shared_inputs(recording, quantizers),
        experts=_experts(engine, recording),
        tied=_tied(model),
        embedding=embedding,
        head=head,
        tables=[] if embedding is None else _tables(recording, blocks, embedding),
        idle=_idle(recording, blocks),
    )


def token_example(model: nn.Module) -> Inputs:
    """Return a few tokens, which any causal language model or encoder of text takes."""
    ids = torch.arange(_EXAMPLE_TOKENS, device=device_of(model)).unsqueeze(0)
    more = {"use_cache": False} if generates_text(model) else {"attention_mask": torch.ones_like(ids)}
    return Inputs((), {"input_ids": ids, **more})


def token_layers(model: Any) -> tuple[nn.Module | None, nn.Module | None]:
    """Return the token embedding and the head, as far as the model declares them as those of transformers do."""
    owner = model if hasattr(model, "get_output_embeddings") else pretrained_in(model)
    head = None if owner is None else owner.get_output_embeddings()
    if head is None and getattr(owner, "main_input_name", None) != "input_ids":
        return None, None
    return _holder(owner.get_input_embeddings()), None if head is None else _holder(head)


def _holder(layer: Any) -> nn.Module:
    """Return the layer that holds this one's weight. PEFT wraps those that it adapts or replaces."""
    layer = getattr(layer, "token_adapter", layer)
    weight = getattr(getattr(layer, "base_layer", layer), "weight", None)
    return next((inner for inner in layer.modules() if tensor_tables(inner)[0].get("weight") is weight), layer)


def _lineage(path: str) -> list[str]:
    """Return a module's path and those of the modules around it, from the inside out and without the root."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1) if path]


def _inner_scopes(recording: Recorder, scope: str) -> list[str]:
    """Return a call of a module and all the calls within it."""
    scopes = [scope]
    for outer in scopes:
        scopes += recording.scopes[outer].calls.values()
    return scopes


def _blocks(recording: Recorder, names: dict[nn.Parameter, str]) -> list[Block]:
    ops: dict[str, set[Node]] = defaultdict(set)  # By scope, with those of the calls within it.
    for node in recording.nodes:
        ops[node.scope].add(node)
    for name, scope in reversed(recording.scopes.items()):
        ops[name].update(*(ops[inner] for inner in scope.calls.values()))
    paths, blocks = _block_paths(recording, "", ops) or [""], []
    for path, following in zip(paths, [*paths[1:], paths[-1]], strict=True):
        module = recording.root.get_submodule(path)
        layers = {names[p]: layer for layer in module.modules() for p in layer.parameters(recurse=False) if p in names}
        readers = {node for value in recording.results[path] for node in value.consumers}
        is_self_contained = bool(path) and _is_self_contained(recording, path, ops[path])
        feeds_only_next, length = readers <= ops[path] | ops[following], recording.tuple_lengths[path]
        blocks.append(Block(path, module, layers, is_self_contained, feeds_only_next, length))
    return blocks


def _block_paths(recording: Recorder, parent: str, ops: dict[str, set[Node]]) -> list[str]:
    """Return the blocks among the calls within ``parent``, however deep.

    A block has a number at the end of its name, runs once, and has several layers. One that consists of nothing but
    blocks of one type is a stage, as in a ResNet, and those count in its place.
    """
    paths = []
    for path in recording.scopes[parent].calls.values():
        if recording.uses[path] == 1 and sum(bool(node.weights) for node in ops[path]) > 1:
            inner = _block_paths(recording, path, ops)
            types = {type(recording.root.get_submodule(each)) for each in inner}
            is_stage = len(types) == 1 and sum(len(ops[each]) for each in inner) == len(ops[path])
            paths += [path] if path[-1].isdigit() and not is_stage else inner
    return paths


def _is_self_contained(recording: Recorder, path: str, ops: set[Node]) -> bool:
    results = set(recording.results[path])
    made = [value for node in ops for value in node.outputs if value.origin == "activation"]
    leaks = any(not ops.issuperset(value.consumers) for value in made if value not in results)
    # A hook on an inner module may keep the result too, and would not run again.
    inner = recording.root.get_submodule(path).named_modules(prefix=path)
    hooked = (name for name, module in inner if name != path and hook_tables(module)[0])
    leaks = leaks or any(results.intersection(recording.results.get(name, ())) for name in hooked)
    # A batch norm may be folded into the layer before it, so the two have to run together.
    products = [value for value in results if value.producer is not None and value.producer.weights]
    return not leaks and not any(node.kind == "batch_norm" for value in products for node in value.consumers)


def _towers(blocks: list[Block]) -> dict[str, list[Block]]:
    """A tower's blocks have the same path up to the first name with a number."""
    towers = defaultdict(list)
    for block in blocks:
        names = itertools.takewhile(lambda name: not re.search(r"\d$", name), block.path.split("."))
        towers[".".join(names)].append(block)
    return dict(towers)


def _blocks_before(engine: Engine, recording: Recorder, blocks: list[Block]) -> dict[str, int]:
    """A module that the example did not reach, such as an idle expert, starts when the one around it does."""
    starts = {scope: index for index, scope in enumerate(recording.scopes)}
    ends = [max(starts[scope] for scope in _inner_scopes(recording, block.path)) for block in blocks]
    counts: dict[str, int] = {}
    for site in engine.plan.sites():
        start = next((starts[path] for path in _lineage(site.name.rpartition(":")[0]) if path in starts), 0)
        for name in filter(None, site.weights):
            counts[name] = min(counts.get(name, len(blocks)), sum(end < start for end in ends))
    return counts


def _shared_inputs(recording: Recorder, quantizers: dict[str, str]) -> list[list[str]]:
    readers = defaultdict(list)
    for node in recording.nodes:
        if node.weights and (name := quantizers.get(plain_name(node.weights[0].path or ""))):
            readers[node.inputs[node.data]].append(name)
    return [names for names in readers.values() if len(set(names)) > 1]


def _experts(engine: Engine, recording: Recorder) -> list[str]:
    """Experts are modules in a list, or matrices that are stacked in one parameter."""

    def is_in_list(name: str) -> bool:
        members = (path.rpartition(".") for path in _lineage(name))
        return any(holder in recording.experts and member[-1].isdigit() for holder, _, member in members)

    sites = [site for site in engine.plan.sites() if any(site.weights)]
    return list(dict.fromkeys(site.weight for site in sites if site.kind == STACK or is_in_list(site.weight)))


def _tables(recording: Recorder, blocks: list[Block], embedding: Any) -> list[nn.Module]:
    inner = {module for block in blocks for module in block.module.modules()}
    used = (module for path, module in recording.root.named_modules() if recording.uses[path] and module not in inner)
    tables = (module for module in used if isinstance(module, nn.Embedding))
    return [t for t in tables if len(positional_names(t.forward)) == 1 and t.weight.numel() >= embedding.weight.numel()]


def _idle(recording: Recorder, blocks: list[Block]) -> set[nn.Module]:
    read = {value.path.rpartition(".")[0] for node in recording.nodes for value in node.inputs if value.path}
    inner = {module for block in blocks for module in block.module.modules()}
    unused = (
        module for path, module in recording.root.named_modules() if not recording.uses[path] and path not in read
    )
    return set(unused) - inner


def _tied(model: nn.Module) -> list[list[str]]:
    paths = defaultdict(list)
    for path, parameter in model.named_parameters(remove_duplicate=False):
        paths[parameter].append(path)
    return [group for group in paths.values() if len(group) > 1]
