"""Prepare, train for one step and export each architecture of the test suite at full size; print a Markdown table."""

import argparse
import tempfile
from pathlib import Path

import torch

import qatkit
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import as_inputs
from tests.zoo import ZOO


def measure(name: str, folder: Path) -> str:
    torch.manual_seed(0)
    model, make = ZOO[name](full=True)
    qatkit.prepare(model, make(2, 16), "int8")
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    next(tensors_in(as_inputs(make(2, 16)).call(model.train()))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    example = make(2, 16)
    qatkit.calibrate(model, [example])
    result = qatkit.export(model, example, folder / "model.onnx")
    dynamic = max(sum(isinstance(size, str) for size in shape) for shape in result.inputs.values())
    kinds = sorted({layer.rpartition(":")[2].partition("#")[0] for layer in result.float_layers})
    floats = f"{len(result.float_layers)} ({', '.join(kinds)})" if kinds else "0"
    cells = (
        f"{result.float_size / 1e6:.1f} MB",
        f"{result.size / result.float_size:.3f}",
        len(result.integer_layers or ()),
        floats,
        dynamic,
        f"{result.snr:.0f} dB",
    )
    return f"| {name} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ZOO), help=f"any of {', '.join(ZOO)}")
    print("| model | float size | file / float | integer layers | float layers | dynamic axes | file against model |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(measure(name, Path(folder)), flush=True)
            except qatkit.QuantizationError as error:
                print(f"| {name} | failed: {error} |", flush=True)


if __name__ == "__main__":
    main()
