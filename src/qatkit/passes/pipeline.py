"""``prepare``: record the model, place the quantizers, and attach the plan."""

import os
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch

from qatkit.models.offloaded import filled
from qatkit.passes import defaults, float_ops, flow
from qatkit.passes.graph import Graph, capture, capture_with
from qatkit.passes.placement import Placement, adopt_policy
from qatkit.passes.policy import Policy, joined_layers
from qatkit.passes.recipe import Recipe, Rule, as_data, as_recipe, as_rules, is_file, matches, target_of
from qatkit.plan import TEMPLATE_MATCH, module_of
from qatkit.recording.calls import ATTENTION
from qatkit.recording.inputs import on_cpu
from qatkit.run.engine import check_module
from qatkit.snapshots import Model
from qatkit.support.checks import as_tuple
from qatkit.support.errors import QuantizationError, warn
from qatkit.targets import USUAL, llama_cpp, target_named
from qatkit.targets.gguf.template import Template, matched
from qatkit.targets.matching import any_language_model
from qatkit.targets.target import Target


def prepare(
    model: Model,
    example_inputs: Any,
    recipe: str | os.PathLike[str] | Recipe | None = None,
    *,
    target: str = USUAL,
    skip: Iterable[str] | str = (),
    rules: Iterable[Rule] = (),
    template: str | os.PathLike[str] | None = None,
) -> Model:
    """Make ``model`` simulate quantization, in place, and return it.

    Its class, parameters, batch-norm statistics, mode and the random state stay as they were. Call this before making
    the optimizer, and before wrapping the model in DDP or FSDP. Weights whose values are the codes of MXFP4 keep those
    where the target holds them, and are frozen, unless a rule gives them a format.

    A model of transformers that is on the meta device, or that a device map has offloaded, gets new parameters. They
    are on the CPU and mapped from its files, so they take no memory, and accelerate's hooks are removed.

    Args:
        example_inputs: a tensor, a tuple of positional arguments or a mapping of keyword arguments. Only the path
            that they take through the model matters, not their values.
        recipe: a recipe's name, a ``Recipe``, or the path of a ``.toml`` file. By default it follows from the model and
            the target: ``"int8"``, but ``"w8a8"`` for language and speech models, and the target's usual one where that
            is a runtime for language models.
        target: the runtime that the model is for. A recipe that only one runs, such as ``"q4_k_m"``, needs none.
        skip: glob patterns of the paths of modules to leave in float.
        rules: other formats for some modules. The last rule that matches wins, and ``skip`` wins over all.
        template: a float GGUF file of this very model from llama.cpp's converter, for an architecture that qatkit does
            not know. ``export`` writes it again. The model's parameters that are not found in it are frozen.
    """
    target = target_of(target, None if recipe is None else as_recipe(recipe), has_template=template is not None)
    check_module(model)
    with filled(model) as was_empty:
        example = on_cpu(example_inputs) if was_empty else example_inputs
        _prepare(model, example, recipe, target, list(as_tuple(skip)), as_rules(rules), template)
    return model


def _prepare(
    model: torch.nn.Module,
    example_inputs: Any,
    recipe: str | os.PathLike[str] | Recipe | None,
    target: str,
    patterns: list[str],
    rules: Sequence[Rule],
    template: Any,
) -> None:
    runtime, by_default = target_named(target), recipe is None
    skipped = [Rule(pattern, weight=None, activation=None) for pattern in patterns]
    if (match := _matched_template(model, template, runtime)) is not None:
        runtime = llama_cpp.with_template(match)
    # The model runs as late as possible, since the policy refuses an unknown architecture without that.
    recorded = cache(partial(capture, model, example_inputs))
    if recipe is None:
        recipe, chosen = defaults.default_recipe(model, runtime, recorded)
    else:
        chosen = as_recipe(recipe, runtime)
    if chosen.float_type and not runtime.ggml:
        raise QuantizationError(f"{chosen.float_type} is a type of GGUF files, which {target} does not read")
    policy, graph = Policy(chosen, runtime, (*rules, *skipped), model=model), recorded()
    if decomposed := _ops_to_decompose(graph, policy):
        graph = capture_with(model, example_inputs, decomposed)
    warnings, plan = _place_quantizers(graph, policy), graph.engine.plan
    content = as_data(chosen) or "int8"
    plan.request = {
        "recipe": recipe if isinstance(recipe, str) and not is_file(recipe) else content,
        "recipe_content": content,
        "target": target,
        "skip": patterns,
        "rules": as_data(rules),
    } | ({"by_default": True} if by_default else {})
    plan.request |= {} if match is None else match.as_request()
    _warn_of_surprises(graph, skipped)
    for message in filter(None, dict.fromkeys(warnings)):
        warn(message)
    fixed = [] if match is None else [p for name, p in model.named_parameters() if not match.lets_train(name)]
    fixed += [model.get_parameter(node.weights[0].path or "") for node in policy.kept]
    graph.module()
    plan.floats = plan.floats if plan.quantizers else {}  # Where all is in float, there are no exceptions to list.
    for parameter in fixed:
        parameter.requires_grad_(False)


def _place_quantizers(graph: Graph, policy: Policy) -> list[str | None]:
    """Write the graph's plan, and return the warnings about its formats and its float ops."""
    adopt_policy(graph, policy)
    joined = joined_layers(graph.nodes, policy) if policy.target.fuses else []
    placement, plan = Placement(graph), graph.engine.plan
    layers, ops = partial(placement.quantize_layer, policy=policy), partial(placement.quantize_op, policy=policy)
    for step in (layers, placement.fold, placement.quantize_result, ops, placement.hoist):
        for node in graph.nodes:
            step(node)
    placement.share_ranges()
    in_float = float_ops.find_float_ops(placement, policy)
    plan.float_ops = float_ops.reasons(in_float)
    plan.fused = [[node.site.weight for node in layers] for layers in joined if len(layers) > 1]
    graph.settle()
    if not plan.quantizers and not policy.recipe.float_type:
        raise QuantizationError(
            "there is nothing to quantize: the example ran no convolution, linear, embedding or recurrent layer that "
            "the recipe, skip and rules leave in"
        )
    rounded = [node for node, *_ in joined if node not in policy.kept]
    formats = dict.fromkeys((policy.format(node, "weight"), policy.format(node, "activation")) for node in rounded)
    warnings = [policy.target.warning(*pair) for pair in formats]
    return [*warnings, _static_with_outliers(graph, policy.target), float_ops.warning(in_float, placement, policy)]


def _matched_template(model: torch.nn.Module, template: Any, target: Target) -> Template | None:
    """A copy of a prepared model, whose weights may have changed since, passes the match that was made for that."""
    if template is None or isinstance(template, Template):
        return template
    if not target.ggml:
        raise QuantizationError(f"a template is a GGUF file, which {target.name} does not read; leave target out")
    return matched(template, any_language_model(model, target.name))


def _ops_to_decompose(graph: Graph, policy: Policy) -> dict[str, list[str]]:
    """Return, by module, the kinds of op that become integer once they are decomposed."""
    target, found = policy.target, dict[str, dict[str, None]]()
    for node in graph.nodes:
        if node.kind in target.decomposed and node.options.get("decomposable") and node.activations:
            format = policy.format(node, "activation")
            is_static = target.all_integer and not (node.kind == ATTENTION and policy.is_per_token(node))
            is_wanted = is_static or flow.convolution_behind(node.inputs[0]) is not None
            if is_wanted and format is not None and format.type == "int":
                found.setdefault(node.module, {})[node.kind] = None
    return {path: list(kinds) for path, kinds in found.items()}


def _static_with_outliers(graph: Graph, target: Target) -> str | None:
    engine = graph.engine
    static = [
        q for q in engine.activations() if q.name in engine.by_rows and q.format.type == "int" and q.format.bits <= 8
    ]
    if not static or not defaults.has_outliers(graph):
        return None
    better = defaults.outlier_recipe(target)
    advice = f"use the recipe {better!r}" if better else f"{target.name} has no other kind, so check the file's quality"
    return (
        "this is a language model or a speech model, in which a few outliers ruin 8-bit activations with one static "
        f"scale; {advice}"
    )


def _warn_of_surprises(graph: Graph, skipped: list[Rule]) -> None:
    """Name the layers that stay in float although the user did not ask for that."""
    reasons = graph.unquantizable()
    if TEMPLATE_MATCH in graph.engine.plan.request:  # No row has vouched for the kinds of its layers.
        products = (node for node in graph.nodes if node.kind == "matmul" and node.weights)
        reasons |= {node.name: "it is a plain product, and no linear layer" for node in products}
    paths = dict(graph.engine.root.named_modules())
    left = {
        name: reason
        for name, reason in reasons.items()
        if not any(matches(rule.pattern, module_of(name.partition(":")[0], paths)) for rule in skipped)
    }
    if isinstance(graph.engine.root, torch.fx.GraphModule):
        warn("a copy or a pickle of a torch.fx.GraphModule loses what prepare adds; keep to its state_dict")
    if left:
        shown = "; ".join(f"{name} ({reason})" for name, reason in list(left.items())[:5])
        more = f"; and {len(left) - 5} more" if len(left) > 5 else ""
        warn(f"these stay in float: {shown}{more}. List them in skip to accept that")
