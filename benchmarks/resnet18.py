"""A calibrated ResNet-18 in ONNX Runtime, against its float export."""

import argparse
import tempfile
from pathlib import Path

import timm
import torch

import qatkit
from benchmarks import data, report
from benchmarks.metrics import accuracy, closeness
from qatkit.cli.baseline import export_float
from qatkit.cli.sessions import predict


def run(paths: list[Path], folder: Path) -> None:
    report.show_setup("onnxruntime", "timm")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    calibration, _ = data.photos(paths[::10], transform)
    images, labels = data.photos(paths[1::2], transform)
    report.show("photos", f"{len(calibration)} to calibrate, {len(images)} others to score")
    example, batches = {"x": calibration[:4]}, [{"x": batch} for batch in images.split(10)]
    files = {"float": folder / "float.onnx", "int8": folder / "int8.onnx"}

    export_float(model, example, files["float"])
    qatkit.prepare(model, example)
    qatkit.calibrate(model, [{"x": batch} for batch in calibration.split(10)])
    print(qatkit.export(model, example, files["int8"]))

    report.show_kernels(files["int8"])
    report.show_size(files)
    with torch.no_grad():
        simulated = torch.cat([model(**batch) for batch in batches])
    floats, integers = predict(files["float"], batches), predict(files["int8"], batches)
    report.show("top-1", f"float {accuracy(floats, labels):.1%}, int8 {accuracy(integers, labels):.1%}")
    report.show("int8 file against the prepared model", closeness(integers, simulated))
    report.show("int8 file against float", closeness(integers, floats))
    for size, rounds in ((1, 30), (8, 10)):
        report.show_speed(f"latency, batch {size}", files, {"x": images[:size]}, rounds=rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of photos named <class index>_*.jpg")
    args = parser.parse_args()
    paths = sorted(args.data.glob("*_*.jpg"))
    if len(paths) < 40:
        parser.error(f"{args.data} needs at least 40 photos named <class index>_*.jpg, and has {len(paths)}")
    with tempfile.TemporaryDirectory() as folder:
        run(paths, Path(folder))


if __name__ == "__main__":
    main()
