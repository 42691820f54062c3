"""Quantization-aware training for PyTorch: your model stays your model, and what you trained is what runs."""

from qatkit import nn, ops, passes
from qatkit.deploy.checkpoints import load, save
from qatkit.deploy.exporting import export
from qatkit.deploy.integer.converting import convert
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.formats.format import Format
from qatkit.jobs.comparing import Comparison, compare
from qatkit.passes.graph import capture
from qatkit.passes.pipeline import prepare
from qatkit.passes.recipe import Recipe, Rule
from qatkit.quantizers.primitive import fake_quantize
from qatkit.quantizers.quantizer import Quantizer
from qatkit.report import Report, report
from qatkit.run.engine import disabled, quantizers
from qatkit.support.errors import QuantizationError, QuantizationWarning
from qatkit.tuning.allocation.search import choose_bits
from qatkit.tuning.calibration import calibrate
from qatkit.tuning.finetuning import finetune
from qatkit.tuning.generation import generate_batches
from qatkit.tuning.refinement import refine

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "ExportResult",
    "Format",
    "QuantizationError",
    "QuantizationWarning",
    "Quantizer",
    "Recipe",
    "Report",
    "Rule",
    "VerificationError",
    "calibrate",
    "capture",
    "choose_bits",
    "compare",
    "convert",
    "disabled",
    "export",
    "fake_quantize",
    "finetune",
    "generate_batches",
    "load",
    "nn",
    "ops",
    "passes",
    "prepare",
    "quantizers",
    "refine",
    "report",
    "save",
]
