"""Placing a recipe's quantizers where the target's table of ops says that its integer kernels want them."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import torch

from qatkit.formats.blocks import BlockScales
from qatkit.formats.format import Format, Role, resolve, rule_of, type_of
from qatkit.models.reference import plain_name
from qatkit.models.shipped import KeptScales
from qatkit.passes import flow, heads
from qatkit.passes.graph import Graph
from qatkit.passes.policy import Policy
from qatkit.passes.recipe import check_patterns
from qatkit.plan import POST_PROCESSING, PRE_PROCESSING, RESIDUAL, Fold
from qatkit.quantizers.block_quantizer import BlockQuantizer, KeptQuantizer, quantizer_for
from qatkit.recording.calls import ARITHMETIC, ROLES, STACK, output_axis
from qatkit.recording.dataflow import Node, Value
from qatkit.recording.frames import lookup
from qatkit.run.runner import EXPERT_ROWS
from qatkit.targets import target_named
from qatkit.targets.target import Op


def adopt_policy(graph: Graph, policy: Policy) -> None:
    """Check a recipe against the model and the target, before anything is placed, and put its settings in the plan."""
    recipe, plan = policy.recipe, graph.engine.plan
    check_patterns(policy.rules, [path for path, _ in graph.engine.root.named_modules(remove_duplicate=False)])
    policy.keep_codes(graph.nodes)
    for node in graph.nodes:
        if node.weights:
            policy.format(node, "weight")
    plan.target, plan.dampening = policy.target.name, recipe.dampening
    plan.quant_delay, plan.freeze_bn = recipe.quant_delay, recipe.freeze_bn


class Placement:
    """The steps of placement, in their order. Each takes one node, and is done for all before the next begins."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.target = graph, target_named(graph.engine.plan.target)

    def quantize_layer(self, node: Node, policy: Policy) -> None:
        """Quantize a weighted op's weights and input. Embeddings and recurrent layers get their weights done alone."""
        if not node.weights or node.site.quantizers() or node in self.outside:
            return
        node.site.axis = output_axis(node.kind)
        weight, activation = policy.format(node, "weight"), policy.format(node, "activation")
        if weight is not None:
            node.site.weights = [self._quantize_weight(node, v, weight, policy.kept.get(node)) for v in node.weights]
            if node.kind == STACK and (rows := self.target.expert_inputs.get(weight.type)):
                node.site.inputs[EXPERT_ROWS] = self._add(f"{node.name}.input", rows, "activation")
        takes_floats = node.kind in ROLES and node.inputs[node.data].dtype.is_floating_point
        if activation is not None and takes_floats and self._op(node).inputs == "always":
            self._quantize_input(node, node.data, activation)
        bias, channels = node.bias, node.weights[0].shape[node.site.axis]
        plain_bias = bias is None or (bias.origin != "activation" and bias.shape == (channels,))
        whole = node.options.get("groups", 1) == 1 and not node.options.get("scaled")
        node.site.integer_bias = self._op(node).integer_bias and self._is_integer_layer(node) and plain_bias and whole

    def fold(self, node: Node) -> None:
        """``batch_norm(op(x, W)) → op(x, W′) + b′`` in the deployed model."""
        if "batch_norm" not in self._op(node).fuses or not any(node.site.weights):
            return
        output, norm = node.outputs[0], node.outputs[0].only_consumer
        channels_second = len(output.shape) == len(node.weights[0].shape) and node.options.get("groups", 1) == 1
        if norm is None or "tensors" not in norm.options or norm.inputs[0] is not output or not channels_second:
            return
        if self._format(node.site.weight).granularity == "block" or norm.site.inputs:
            return
        if node.bias is None or (node.bias.origin != "activation" and len(node.bias.shape) == 1):
            mean, variance, gamma, beta = norm.options["tensors"]
            node.site.fold = Fold(norm.module, mean, variance, gamma, beta, norm.options["eps"])
            norm.site.folded = True
            weight = self.graph.engine.quantizers[node.site.weight]
            is_shared = sum(weight.name in other.site.weights for other in node.weights[0].consumers) > 1
            if is_shared and weight.keeps_range and not weight.commutes_with_fold:  # Each fold has a range of its own.
                name = flow.own_weight_name(node, node.weights[0])
                node.site.weights = [self._add(name, weight.format, "weight", weight.groups.axis, weight.size)]

    def quantize_result(self, node: Node) -> None:
        """``layer → [batch norm] → [ReLU] → quantize``, where the layer's integer kernel needs an integer output."""
        if self._op(node).output == "always" and not node.site.result and self._is_integer_layer(node):
            node.site.result = self._quantize_output(self._fused_end(node), self._format(node.site.inputs[node.data]))

    def quantize_op(self, node: Node, policy: Policy) -> None:
        """Make an op without weights integer. One with a float operand, such as a mask or an epsilon, is left alone."""
        op, indices = self._op(node), node.activations
        is_placed = node.site.inputs or node.site.output or node.site.folded
        if node.weights or is_placed or op.inputs == "never" or not indices or not node.outputs:
            return
        operands = [value for value in node.inputs if value.dtype.is_floating_point and value is not node.mask]
        if op.inputs == "if_fed":
            # A batch norm's other tensors become a weight and a bias.
            indices = [0] if node.kind == "batch_norm" else list(range(len(node.inputs)))
        elif len(indices) < max(len(operands), 2 * (node.kind in ARITHMETIC)):
            return
        format = policy.format(node, "activation")
        if format is None or self.float_reason(node):
            return
        names = {index: self._usable_quantizer(node.inputs[index]) for index in indices}
        if op.inputs == "shortcut":  # The sum fuses into the convolution of the main branch, whose output stays float.
            skip = flow.shortcut(node)
            main = flow.convolution_behind(node.inputs[1 - skip])
            if main is None or not self._is_static_layer(main):
                return
            names, format = {skip: names[skip]}, self._format(main.site.inputs[main.data])
        elif op.inputs == "if_fed":
            fed = [node.inputs[index] for index in node.activations]
            if not any(map(self._source, fed)) and any(value.depth for value in fed):
                return
            if policy.is_per_token(node) and node not in self._before_layers:  # Only a convolution needs codes.
                return
        elif op.inputs in ("if_quantized", "between"):
            if op.inputs == "between" and node not in self._before_layers:
                return
            integers = all(name and type_of(self._format(name)).is_integer for name in names.values())
            if not integers or not any(self._source(node.inputs[index]) for index in indices):
                return
        elif self._masked.intersection(operands):
            return
        for index, name in names.items():
            if name:
                node.site.inputs[index] = name
            else:
                self._quantize_input(node, index, dataclasses.replace(format, bits=max(format.bits, 8)))
        first = self._format(next(iter(node.site.inputs.values())))
        if op.fixes:
            self._fix_output(
                node, Format(bits=first.bits, range=op.fixes, symmetric=first.bits in self.target.symmetric_bits)
            )
        elif op.output in ("always", "shared"):
            like_first = dataclasses.replace(format, bits=first.bits, symmetric=format.symmetric or first.symmetric)
            free = like_first if rule_of(first).fixed else first
            node.site.result = self._quantize_output(self._fused_end(node), free)

    def share_ranges(self) -> None:
        """Merge the quantizers around each op whose inputs and result must be on one grid, such as a concatenation."""
        merged: dict[str, str] = {}

        def kept(name: str) -> str:
            while name in merged:
                name = merged[name]
            return name

        tied = [node.site for node in self.graph.nodes if self._op(node).output == "shared" and node.site.result]
        for site in tied:
            names = dict.fromkeys(map(kept, (*site.inputs.values(), site.result or "")))
            # A fixed range serves the result if all inputs have it. Otherwise its tensor is requantized on the way in.
            free = [name for name in names if not rule_of(self._format(name)).fixed]
            inputs = {self._format(kept(name)) for name in site.inputs.values()}
            group = list(names) if len(inputs) == 1 and rule_of(*inputs).fixed else free
            merged |= dict.fromkeys(group[1:], group[0])
            site.inputs = dict.fromkeys(site.inputs, group[0])
        for site in (node.site for node in self.graph.nodes if merged):
            site.inputs = {index: kept(name) for index, name in site.inputs.items()}
            site.output, site.result = site.output and kept(site.output), site.result and kept(site.result)

    def hoist(self, node: Node) -> None:
        """Move a quantizer from the ops that use a tensor up to the op that makes it, where the two then fuse."""
        if node.site.output is not None or len(node.outputs) != 1 or not node.outputs[0].is_float_activation:
            return
        op = self._op(node)
        can_fuse = op.output == "if_wanted" and op.takes(node)
        if not can_fuse or not (flow.is_rectifier(node) or all(map(self._source, node.inputs))):
            return
        users = self._uses(node.outputs[0], through_selections=False)
        names = [user and user[0].site.inputs.get(user[1]) for user in users]
        formats = {self._format(name) for name in names if name}
        if all(name and self._is_static(name) for name in names) and len(formats) == 1:
            self._quantize_output(node, formats.pop())

    # Questions about what is placed so far.

    def float_reason(self, node: Node) -> str | None:
        """Return why an op without weights has to stay in float, whatever its inputs are."""
        op, kind = self._op(node), flow.table_kind(node)
        if node in self.outside:
            is_late = any(value.depth for value in node.inputs)
            return POST_PROCESSING if is_late else PRE_PROCESSING
        is_masked = node.mask is not None or self._masked.intersection(node.inputs)
        if flow.applies_mask(node) or (is_masked and (self.target.all_integer or self._lacks_kernel(node))):
            return "no grid holds a mask's huge values"
        if self._lacks_kernel(node):
            return f"{self.target.name} has no integer kernel for {'this form of ' * (kind in self.target.ops)}it"
        if op.inputs != "shortcut" and node in self._divisors:
            return "it is part of a divisor, which must not round to zero"
        return RESIDUAL if node in self._float_stream else None

    def is_integer(self, node: Node) -> bool:
        """Whether an op without weights avoids float arithmetic: it is quantized, is fused, or only moves values."""
        return bool(node.site.output or node.site.inputs or node.site.folded) or self._shares_grid(node)

    def _lacks_kernel(self, node: Node) -> bool:
        op = self._op(node)
        if op.inputs == "never" and op.output == "never":
            return True
        others = op.inputs == "if_fed" and not all(
            value.dtype.is_floating_point for value in (*node.inputs, *node.outputs)
        )
        uses_batch_statistics = node.kind == "batch_norm" and "tensors" not in node.options
        return bool(node.options.get("scaled")) or others or uses_batch_statistics or not op.takes(node)

    @cached_property
    def outside(self) -> set[Node]:
        """The ops that an all-integer target leaves in float: post-processing, and preprocessing that it can't run."""
        if not self.target.all_integer:
            return set()
        nodes = [node for node in self.graph.nodes if any(value.is_float_activation for value in node.outputs)]
        before = {node for node in nodes if not node.weights and not any(value.depth for value in node.inputs)}
        is_mixed = any(self._lacks_kernel(node) and not self._masked.intersection(node.outputs) for node in before)
        return heads.post_processing(self.graph.nodes) | (before if is_mixed else set())

    @cached_property
    def _before_layers(self) -> set[Node]:
        return flow.upstream(node for node in self.graph.nodes if self._is_static_layer(node))

    @cached_property
    def _divisors(self) -> set[Node]:
        return flow.divisors(self.graph.nodes)

    @cached_property
    def _float_stream(self) -> set[Node]:
        """The residual streams of the norms that run in float. A norm that is spelled out starts with a divisor."""
        norms = [node for node in self.graph.nodes if node.kind in flow.NORMS and self._lacks_kernel(node)]
        return flow.residual_stream([*norms, *self._divisors]) if self.target.all_integer else set()

    @cached_property
    def _masked(self) -> set[Value]:
        return flow.masked_values(self.graph.nodes)

    def _op(self, node: Node) -> Op:
        return self.target.ops.get(flow.table_kind(node), Op())

    def _format(self, name: str) -> Format:
        return self.graph.engine.quantizers[name].format

    def _is_static(self, name: str) -> bool:
        return self.graph.engine.quantizers[name].keeps_range

    def _is_static_layer(self, node: Node) -> bool:
        """Whether ``node`` multiplies codes by codes, with one fixed scale for each sum."""
        if node.kind not in ROLES or node.data not in node.site.inputs or not any(node.site.weights):
            return False
        return self._format(node.site.weight).granularity != "block" and self._is_static(node.site.inputs[node.data])

    def _is_integer_layer(self, node: Node) -> bool:
        names = (node.site.weight, node.site.inputs[node.data]) if self._is_static_layer(node) else ()
        return bool(names) and all(type_of(self._format(name)).is_integer for name in names)

    def _shares_grid(self, node: Node) -> bool:
        return self._op(node).output == "shared" and flow.keeps_grid(node)

    def _source(self, value: Value) -> str | None:
        """Return the output quantizer on whose grid ``value`` lies, if there is one."""
        while (node := value.producer) is not None and node.site.output is None and self._shares_grid(node):
            value = node.inputs[0]
        return None if node is None else node.site.output

    def _usable_quantizer(self, value: Value) -> str | None:
        """Return a quantizer that ``value`` has already, if that is static and fine enough for a sum."""
        name = self._source(value) or next(iter(flow.input_quantizers(value)), None)
        return name if name and self._format(name).bits >= 8 and self._is_static(name) else None

    def _uses(self, value: Value, *, through_selections: bool = True) -> Iterator[tuple[Node, int] | None]:
        """Yield each op and operand that gets ``value``, past ops that only move it. None is a model output."""
        if value.escapes:
            yield None
        for node in dict.fromkeys(value.consumers):
            moves = self._shares_grid(node) and (through_selections or flow.rearranges(node)) and not node.site.inputs
            for index in (index for index, operand in enumerate(node.inputs) if operand is value):
                if index or not moves:
                    yield node, index
                    continue
                for output in node.outputs:
                    if output.dtype.is_floating_point:
                        yield from self._uses(output, through_selections=through_selections)

    def _fused_end(self, node: Node) -> Node:
        """Return the last of the ops that the runtime runs as one with ``node``."""
        end = node if node.site.fold is None else node.outputs[0].consumers[0]
        follower = end.outputs[0].only_consumer
        return follower if follower and flow.is_rectifier(follower) and "relu" in self._op(node).fuses else end

    # Adding quantizers.

    @torch.inference_mode(False)
    def _add(self, name: str, format: Format, role: Role, axis: int | None = None, size: tuple[int, ...] = ()) -> str:
        return self.graph.engine.add(quantizer_for(format, name=name, role=role, axis=axis, size=size))

    def _quantize_weight(self, node: Node, value: Value, format: Format, kept: KeptScales | None) -> str:
        if format.granularity == "block" and node.kind.startswith("conv"):
            # No runtime has a kernel for blocks in a convolution, and a depthwise one would get a scale per weight.
            format = dataclasses.replace(format, granularity="channel", block_size=None)
        axis = {"tensor": None, "channel": node.site.axis, "block": 1 - node.site.axis}[format.granularity or ""]
        name = flow.weight_name(node, value)
        if node.kind == STACK:  # A channel of one expert is a block as long as its row.
            name, axis = plain_name(value.path or name), node.summed_axis
            format = dataclasses.replace(format, granularity="block", block_size=format.block_size or value.shape[axis])
        earlier = self.graph.engine.quantizers.get(name)
        if earlier is not None and (earlier.format, earlier.groups.axis) == (format, axis):
            return name
        name = name if earlier is None else flow.own_weight_name(node, value)
        if kept is None:
            return self._beside_weight(self._add(name, format, "weight", axis, value.shape), value)
        with torch.inference_mode(False):
            quantizer = KeptQuantizer(
                name=name, format=format, role="weight", axis=axis, size=value.shape, block_height=kept.block_height
            )
        quantizer.set_scales(BlockScales(kept.scales.unsqueeze(2)))
        return self._beside_weight(self.graph.engine.add(quantizer), value)

    def _beside_weight(self, name: str, weight: Value) -> str:
        """Move a new quantizer's scales to the disk if its weight is there, before the next one is made."""
        engine = self.graph.engine
        if isinstance(quantizer := engine.quantizers[name], BlockQuantizer) and weight.path:
            quantizer.map_like(lookup(engine.root, weight.path))
        return name

    def _quantize_input(self, node: Node, index: int, format: Format) -> None:
        """Quantize one operand of ``node``. Ops that take the same tensor in the same format share a quantizer."""
        shared = [name for name in flow.input_quantizers(node.inputs[index]) if self._format(name) == format]
        node.site.inputs[index] = shared[0] if shared else self._add(flow.input_name(node, index), format, "activation")

    def _fix_output(self, node: Node, format: Format) -> None:
        """Put a result on the runtime's own grid, which then serves every layer that takes it."""
        users = list(filter(None, self._uses(node.outputs[0])))
        node.site.output = node.site.result = self._add(node.name, resolve(format, "activation"), "activation")
        for user, index in users:
            if (name := user.site.inputs.get(index)) and self._is_static(name):
                user.site.inputs[index] = node.site.output

    def _quantize_output(self, node: Node, fallback: Format) -> str:
        """Quantize the result of ``node`` at its source, in place of the quantizers that its users have for it."""
        users = list(self._uses(node.outputs[0]))
        named = [(user, index, user.site.inputs.get(index)) for user, index in filter(None, users)]
        static = [(user, index, self._format(name)) for user, index, name in named if name and self._is_static(name)]
        taken = [entry for entry in static if entry[2].type == fallback.type]
        format = max((wanted for *_, wanted in taken), key=lambda f: f.bits, default=fallback)
        if len(taken) < len(users) or not users:
            # Few bits are for multiplications. Sums, float ops and the caller get at least eight.
            format = dataclasses.replace(format, bits=max(format.bits, 8))
        node.site.output = self._add(node.name, format, "activation")
        for user, index, wanted in taken:
            if wanted == format:
                user.site.inputs[index] = node.site.output
        return node.site.output
