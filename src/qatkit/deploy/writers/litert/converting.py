"""From a program with Q and DQ to a finished ``.tflite`` file. Importing this needs litert-torch."""

import contextlib
import io

import litert_torch
import torch
from litert_torch.quantize import pt2e_quantizer, quant_config
from torch import Tensor, fx, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.runtimes.tflite_file import TfliteFile
from qatkit.deploy.writers.litert import edges, loops, widening
from qatkit.deploy.writers.litert.finishing import pack_weights, replace_stand_ins
from qatkit.deploy.writers.program.coded import laid_out


class _Named(nn.Module):
    """The converter names a file's inputs after keywords, and its outputs after the keys of a dict."""

    def __init__(self, module: fx.GraphModule, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.module, self.inputs, self.outputs = module, inputs, outputs

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.outputs, self.module(*(inputs[name] for name in self.inputs)), strict=True))


def converted(frozen: FrozenModel, module: fx.GraphModule, outputs: list[str]) -> TfliteFile:
    """Run the converter, and then put into its file what it can't write."""
    # This quantizer never runs. It tells the converter to keep the graph's own Q and DQ.
    static = pt2e_quantizer.PT2EQuantizer().set_global(pt2e_quantizer.get_symmetric_quantization_config())
    config = quant_config.QuantConfig(pt2e_quantizer=static) if frozen.uses else None
    inputs = {name: laid_out(x) for name, x in frozen.inputs.items()}
    # Accelerators lack 64 bits, so they are kept only where the example has them.
    is_wide = any(x.dtype == torch.int64 for x in inputs.values())
    with contextlib.redirect_stdout(io.StringIO()):
        named = _Named(module, list(inputs), outputs).eval()
        model = litert_torch.convert(named, sample_kwargs=inputs, quant_config=config, enable_x64=is_wide)
        file = TfliteFile(model.model_content())
    builder, is_micro = module.meta["builder"], not frozen.target.dynamic
    replace_stand_ins(file, builder.stand_ins, is_micro)
    if builder.wide_scales:
        widening.widen(file, builder.wide_scales)
    if any(layer.weight.bits <= 4 for layer in frozen.layers.values()):
        pack_weights(file, is_micro)
    edges.simplify_inputs(file, frozen.inputs)
    loops.write_loops(file)
    return file
