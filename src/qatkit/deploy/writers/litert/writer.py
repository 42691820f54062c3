"""A ``.tflite`` file."""

from pathlib import Path

import numpy as np
from torch import fx

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.runtimes.litert import RUNTIME
from qatkit.deploy.writers.litert.converting import DIALECT, converted
from qatkit.deploy.writers.program.writer import ProgramWriter
from qatkit.deploy.writers.written import Written
from qatkit.support.errors import explained


class LiteRTWriter(ProgramWriter):
    vendor, dialect = RUNTIME, DIALECT

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> None:
        path.write_bytes(converted(frozen, module, outputs))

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
