"""The float ONNX file that a quantized one is compared with."""

import warnings
from pathlib import Path
from typing import Any

from torch import nn

from qatkit.deploy import signature
from qatkit.recording.inputs import as_inputs, evaluating


def export_float(model: nn.Module, example_inputs: Any, path: Path) -> list[Path]:
    """Write an unprepared model as ``export`` would, with the same names and dynamic axes, and return its files."""
    from qatkit.deploy import exporting
    from qatkit.deploy.onnx import axes
    from qatkit.deploy.script import Script

    example = as_inputs(example_inputs)
    # That its layers run in float is no news.
    with exporting.engine_for(model) as engine, evaluating(model), warnings.catch_warnings(action="ignore"):
        inputs = signature.input_names(model, example)
        outputs = signature.output_names(example.copied().call(model), inputs)
        return exporting.write_onnx(axes.traced(model, engine, example, None, Script(), inputs, outputs), path)
