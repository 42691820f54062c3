"""A ``.tflite`` file, made by litert-torch and run by LiteRT's interpreter."""

import contextlib
import io
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.program.coded import Dialect, laid_out
from qatkit.deploy.writers.program.substitutes import SUBSTITUTES
from qatkit.deploy.writers.program.writer import ProgramWriter, Session
from qatkit.deploy.writers.writer import Written
from qatkit.support.errors import explained

_EDGES = frozenset({"QUANTIZE", "DEQUANTIZE"})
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
    name, extra, distribution = "LiteRT", "litert", "ai-edge-litert"
    modules = ("litert_torch", "ai_edge_litert.interpreter")
    dialect = Dialect(float_constants=True, substitutes=frozenset(SUBSTITUTES), eager=_TAKE_GRIDS)
    layers = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED"})

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> dict[str, int]:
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
        return _in_float(path)

    def describe_inputs(self, frozen: FrozenModel, written: Written) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with explained(f"{self.name} could not load the exported model"):
            interpreter = Interpreter(model_content=written.files[-1].read_bytes(), experimental_op_resolver_type=plain)
            inputs = interpreter.get_signature_runner().get_input_details()
        for name, details in inputs.items():
            written.types[name], (scale, zero) = np.dtype(details["dtype"]).name, details["quantization"]
            if scale:
                written.forms[name] = f"scale {scale:.9g}, zero point {zero}"

    def load(self, path: Path) -> Session:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=torch.get_num_threads())
        signature = interpreter.get_signature_runner()
        takes, gives = signature.get_input_details(), signature.get_output_details()

        names = {details["index"]: name for name, details in gives.items()}
        outputs = [names[details["index"]] for details in interpreter.get_output_details()]

        def run(tensors: dict[str, Tensor]) -> list[Tensor]:
            found = signature(**{name: _codes(x, takes[name]) for name, x in tensors.items() if name in takes})
            return [_values(found[name], gives[name]) for name in outputs]

        return run


def _codes(x: Tensor, details: dict[str, Any]) -> np.ndarray:
    scale, zero = details["quantization"]
    if scale:
        x = (torch.round(x / scale) + zero).clamp(-128, 127).to(torch.int8)
    return x.numpy()


def _values(found: np.ndarray, details: dict[str, Any]) -> Tensor:
    scale, zero = details["quantization"]
    return (torch.tensor(found).float() - zero) * scale if scale else torch.tensor(found)


def _in_float(path: Path) -> dict[str, int]:
    """Count the ops with a result in float, other than the conversions themselves."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(path.read_bytes())
    graph, names = model.Subgraphs(0), {code: name for name, code in vars(schema.BuiltinOperator).items()}
    found: Counter[str] = Counter()
    for op in map(graph.Operators, range(graph.OperatorsLength())):
        code = model.OperatorCodes(op.OpcodeIndex())
        name = names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        if name not in _EDGES and graph.Tensors(op.Outputs(0)).Type() == schema.TensorType.FLOAT32:
            found[name] += 1
    return dict(found)


WRITER = LiteRTWriter()
