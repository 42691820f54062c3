"""A ``.tflite`` file, made by litert-torch."""

import contextlib
import io
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.runtimes.litert import RUNTIME
from qatkit.deploy.writers.program.coded import ConverterDialect, laid_out
from qatkit.deploy.writers.program.substitutes import SUBSTITUTES
from qatkit.deploy.writers.program.writer import ProgramWriter
from qatkit.deploy.writers.written import Written
from qatkit.support.errors import explained

_TAKE_GRIDS = frozenset({
    "cat", "stack", "maximum", "minimum", "max", "min", "where", "clamp", "hardtanh", "pad", "constant_pad_nd",
    "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d", "sigmoid", "tanh", "softmax", "log_softmax", "silu",
})  # fmt: skip


class _Named(nn.Module):
    """The converter names a file's inputs after keywords, and its outputs after the keys of a dict."""

    def __init__(self, module: fx.GraphModule, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.module, self.inputs, self.outputs = module, inputs, outputs

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.outputs, self.module(*(inputs[name] for name in self.inputs)), strict=True))


class LiteRTWriter(ProgramWriter):
    vendor = RUNTIME
    dialect = ConverterDialect(float_constants=True, substitutes=frozenset(SUBSTITUTES), eager=_TAKE_GRIDS)

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> None:
        import litert_torch
        from litert_torch.quantize import pt2e_quantizer, quant_config

        # This quantizer never runs. It tells the converter to keep the graph's own Q and DQ.
        static = pt2e_quantizer.PT2EQuantizer().set_global(pt2e_quantizer.get_symmetric_quantization_config())
        config = quant_config.QuantConfig(pt2e_quantizer=static) if frozen.uses else None
        inputs = {name: laid_out(x) for name, x in frozen.inputs.items()}
        # Accelerators lack 64 bits, so they are kept only where the example has them.
        is_wide = any(x.dtype == torch.int64 for x in inputs.values())
        with contextlib.redirect_stdout(io.StringIO()):
            named = _Named(module, list(inputs), outputs).eval()
            litert_torch.convert(named, sample_kwargs=inputs, quant_config=config, enable_x64=is_wide).export(str(path))

    def describe_inputs(self, frozen: FrozenModel, written: Written) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        builtin = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with explained(f"{self.vendor.name} could not load the exported model"):
            interpreter = Interpreter(
                model_content=written.files[-1].read_bytes(), experimental_op_resolver_type=builtin
            )
            inputs = interpreter.get_signature_runner().get_input_details()
        for name, details in inputs.items():
            written.types[name], (scale, zero) = np.dtype(details["dtype"]).name, details["quantization"]
            if scale:
                written.forms[name] = f"scale {scale:.9g}, zero point {zero}"


WRITER = LiteRTWriter()
