"""The float ONNX file that a quantized one is compared with."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn


def export_float(model: nn.Module, example: Mapping[str, Tensor], path: Path) -> None:
    """Write an unprepared model in eval mode with PyTorch's own exporter, at qatkit's opset and with its dynamic axes.

    ``example`` holds ``forward``'s arguments by name, with a batch of two or more.
    """
    from qatkit.deploy.signature import default_axes
    from qatkit.deploy.tracing import OPSET

    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                kwargs=dict(example),
                f=path,
                input_names=list(example),
                dynamic_shapes={name: default_axes(tensor) for name, tensor in example.items()},
                opset_version=OPSET,
                external_data=False,
                verbose=False,
            )
    finally:
        logging.disable(before)
