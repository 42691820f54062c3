"""From a program with Q and DQ to the bytes of a ``.tflite`` file, by litert-torch."""

import contextlib
import io

import torch
from torch import Tensor, fx, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.litert.builder import LiteRTBuilder
from qatkit.deploy.writers.program.coded import ConverterDialect, laid_out
from qatkit.deploy.writers.program.substitutes import SUBSTITUTES

_TAKE_GRIDS = frozenset({
    "cat", "stack", "maximum", "minimum", "max", "min", "where", "clamp", "hardtanh", "pad", "constant_pad_nd",
    "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d", "sigmoid", "tanh", "softmax", "log_softmax", "silu",
})  # fmt: skip
DIALECT = ConverterDialect(
    float_constants=True, substitutes=frozenset(SUBSTITUTES), eager=_TAKE_GRIDS, builder=LiteRTBuilder
)


class _Named(nn.Module):
    """The converter names a file's inputs after keywords, and its outputs after the keys of a dict."""

    def __init__(self, module: fx.GraphModule, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.module, self.inputs, self.outputs = module, inputs, outputs

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.outputs, self.module(*(inputs[name] for name in self.inputs)), strict=True))


def converted(frozen: FrozenModel, module: fx.GraphModule, outputs: list[str]) -> bytes:
    import litert_torch
    from litert_torch.quantize import pt2e_quantizer, quant_config

    from qatkit.deploy.writers.litert.finishing import finished

    # This quantizer never runs. It tells the converter to keep the graph's own Q and DQ.
    static = pt2e_quantizer.PT2EQuantizer().set_global(pt2e_quantizer.get_symmetric_quantization_config())
    config = quant_config.QuantConfig(pt2e_quantizer=static) if frozen.uses else None
    inputs = {name: laid_out(x) for name, x in frozen.inputs.items()}
    # Accelerators lack 64 bits, so they are kept only where the example has them.
    is_wide = any(x.dtype == torch.int64 for x in inputs.values())
    with contextlib.redirect_stdout(io.StringIO()):
        named = _Named(module, list(inputs), outputs).eval()
        model = litert_torch.convert(named, sample_kwargs=inputs, quant_config=config, enable_x64=is_wide)
        return finished(model.model_content(), module.meta["builder"], frozen)
