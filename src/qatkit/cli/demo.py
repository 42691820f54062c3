"""``qatkit demo``: the whole job on a small network, offline."""

import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

import qatkit
from qatkit.cli import digits, sessions
from qatkit.cli.baseline import export_float
from qatkit.deploy.result import format_bytes

TIMED_BATCH = 64


def demo(
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="Keep float.onnx and int8.onnx in this folder.")
    ] = None,
) -> None:
    """Train a digit classifier, quantize it to int8, and compare the two in ONNX Runtime."""
    console = Console(highlight=False, markup=False)
    if output is None:
        with tempfile.TemporaryDirectory(prefix="qatkit-demo-") as folder:
            _run(Path(folder), console)
        console.print("Pass --output DIR to keep the files.")
    else:
        output.mkdir(parents=True, exist_ok=True)
        _run(output, console)
        console.print(f"The files are in {output}", soft_wrap=True)


def _run(folder: Path, console: Console) -> None:
    torch.manual_seed(0)
    train, test = digits.load_digits()
    example = train.images[: digits.BATCH_SIZE]
    files = {"float": folder / "float.onnx", "int8": folder / "int8.onnx"}

    console.print(f"1/4 Training in float on {len(train.labels):,} handwritten digits")
    model = digits.network()
    digits.train(model, train, epochs=6, learning_rate=3e-3, description="Training")
    export_float(model, {"input": example}, files["float"])

    console.print("2/4 Preparing and calibrating")
    qatkit.prepare(model, example)
    qatkit.calibrate(model, train.images.split(digits.BATCH_SIZE))
    with torch.no_grad():
        calibrated = model(test.images)

    console.print("3/4 Fine-tuning with quantization")
    digits.train(model, train, epochs=2, learning_rate=2e-4, description="Fine-tuning")

    console.print("4/4 Exporting and verifying")
    result = qatkit.export(model, example, files["int8"])

    console.print(_comparison(files, calibrated, test))
    console.print(
        f"Accuracy is on {len(test.labels)} held-out digits, and latency is for a batch of {TIMED_BATCH}.\n"
        "The files ran in ONNX Runtime, and the calibrated model in PyTorch.\n"
        f"int8.onnx matches the trained model layer by layer: {len(result.integer_layers or ())} integer layers, "
        f"{len(result.float_layers)} float."
    )


def _comparison(files: dict[str, Path], calibrated: Tensor, test: digits.Digits) -> Table:
    def accuracy(logits: Tensor) -> str:
        return f"{(logits.argmax(1) == test.labels).float().mean():.2%}"

    seconds = sessions.latencies(files, {"input": test.images[:TIMED_BATCH]}, rounds=25)
    sizes = {name: path.stat().st_size for name, path in files.items()}

    def measured(name: str) -> tuple[str, ...]:
        return (
            accuracy(sessions.predict(files[name], [{"input": test.images}])),
            f"{format_bytes(sizes[name])} ({sizes[name] / sizes['float']:.2f}×)",
            f"{seconds[name] * 1e3:.2f} ms ({seconds[name] / seconds['float']:.2f}×)",
        )

    table = Table("Model", *(Column(title, justify="right") for title in ("Accuracy", "File size", "Latency")))
    table.add_row("float", *measured("float"))
    table.add_row("int8, calibrated only", accuracy(calibrated))
    table.add_row("int8, fine-tuned", *measured("int8"))
    return table
