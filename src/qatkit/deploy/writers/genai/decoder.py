"""A decoder from its embedding to its logits. Which parts a block has shows in the names of its tensors."""

import onnx_ir as ir

from qatkit.deploy.writers.genai.attention import Attention
from qatkit.deploy.writers.genai.feed_forward import feed_forward
from qatkit.deploy.writers.genai.graph import DecoderGraph, Stream
from qatkit.deploy.writers.genai.recurrent import Recurrences
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.targets.decoders import LanguageModel


def decoder_graph(layers: NamedLayers, model: LanguageModel) -> DecoderGraph:
    """Return the graph of a text model, with all of its layers and none of a vision tower's."""
    graph, blocks = DecoderGraph(layers, model), range(model.config.num_hidden_layers)
    attends = [graph.has(f"blk.{index}.attn_output") for index in blocks]
    attention, recurrences = Attention(graph) if any(attends) else None, Recurrences(graph)
    x = graph.times("embedded", _embedded(graph, "token_embd", graph.ids), graph.decoder.embedding_gain)
    stream: Stream = x, _embedded(graph, "position_embd", graph.places) if graph.has("position_embd") else None
    own_inputs = _inputs_by_block(graph, x) if graph.has("per_layer_token_embd") else None
    for index in blocks:
        stream = _block(graph, index, stream, attention if attention and attends[index] else recurrences)
        if own_inputs is not None:
            stream = _with_own_input(graph, f"blk.{index}.", stream, own_inputs[index])
        if graph.has(scale := f"blk.{index}.layer_output_scale"):
            stream = graph.times(scale, graph.emit("Add", scale, *stream), float(graph.tensor(scale))), None
    graph.output(0, _logits(graph, stream), "logits", "batch", "sequence", model.config.vocab_size)
    layers.finish(model.text_paths)
    return graph


def _embedded(graph: DecoderGraph, name: str, ids: ir.Value) -> ir.Value:
    x, table = graph.lookup(name, graph.layers.take(graph.paths[name]), ids), graph.module(name)
    # Gemma's has a factor, also inside an adapter.
    gain = next((buffer for path, buffer in table.named_buffers() if path.endswith("embed_scale")), None)
    return x if gain is None else graph.times("embedded", x, float(gain.to(table.weight.dtype)))


def _block(graph: DecoderGraph, index: int, stream: Stream, mixer: Attention | Recurrences) -> Stream:
    at, gain = f"blk.{index}.", graph.decoder.residual_gain
    x, total = graph.norm(f"{at}attn_norm", stream)
    mixed = graph.times(f"{at}mixed", graph.after(f"{at}post_attention_norm", mixer(index, x)), gain)
    if not any(graph.has(f"{at}ffn_down{kind}") for kind in ("", "_exps", "_shexp")):
        return total, mixed
    if graph.decoder.is_parallel:
        x = graph.after(f"{at}ffn_norm", total) if graph.has(f"{at}ffn_norm") else x
        total = graph.emit("Add", f"{at}mixed", total, mixed)
    else:
        x, total = graph.norm(f"{at}ffn_norm", (total, mixed))
    return total, graph.times(f"{at}ffn", graph.after(f"{at}post_ffw_norm", feed_forward(graph, at, x)), gain)


def _inputs_by_block(graph: DecoderGraph, x: ir.Value) -> list[ir.Value]:
    """Gemma 4 has a second embedding, with a part for each block, to which it adds a projection of the first."""
    name, config = "per_layer_inputs", graph.config
    size = config.hidden_size_per_layer_input
    projected = graph.times(name, graph.linear(x, "per_layer_model_proj"), config.hidden_size**-0.5)
    projected = graph.norm_in_groups("per_layer_proj_norm", projected, size)
    both = graph.emit("Add", name, projected, _embedded(graph, "per_layer_token_embd", graph.ids))
    return list(graph.split(name, graph.times(name, both, 2**-0.5), *[size] * config.num_hidden_layers))


def _with_own_input(graph: DecoderGraph, at: str, stream: Stream, own: ir.Value) -> Stream:
    total = graph.emit("Add", f"{at}sum", *stream)
    gates = graph.activate(at, graph.linear(total, f"{at}inp_gate"), graph.decoder.activation)
    return total, graph.after(f"{at}post_norm", graph.linear(graph.emit("Mul", f"{at}gated", gates, own), f"{at}proj"))


def _logits(graph: DecoderGraph, stream: Stream) -> ir.Value:
    logits = graph.linear(graph.norm("output_norm", stream)[0], "output")
    logits = graph.times("scaled", logits, graph.decoder.logit_gain)
    if cap := graph.decoder.logit_cap:
        logits = graph.times("capped", graph.emit("Tanh", "capped", graph.times("capped", logits, 1 / cap)), cap)
    return logits
