"""Vision networks in ExecuTorch, LiteRT, Qualcomm's emulator and ONNX Runtime, beside each one's own quantizer."""

import argparse
import copy
import itertools
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torchvision
from torch import Tensor, nn

import qatkit
from benchmarks import data, fashion, fashion_data, report, vendors
from benchmarks.metrics import accuracy, closeness
from benchmarks.running import first_output, latencies
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.targets import TARGETS

PHONES = ("executorch", "litert", "qnn")
NETWORKS = ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "vit")
EMULATED_IMAGES = 50  # The emulator takes seconds for each.


def network(name: str, images: Tensor) -> nn.Module:
    """Return it with random weights, and with batch norms that have seen ``images``."""
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", depth=4) if name == "vit" else torchvision.models.get_model(name)
    torch.optim.swa_utils.update_bn([images], model)
    return model.eval()


def exported(
    model: nn.Module, target: str, images: Tensor, path: Path, tune: Callable[[nn.Module], object] | None = None
) -> qatkit.ExportResult:
    example = images[: 1 if target in PHONES else 2]
    with warnings.catch_warnings(action="ignore", category=qatkit.QuantizationWarning):
        model = qatkit.prepare(copy.deepcopy(model), example, "int8", target=target)
    qatkit.calibrate(model, images.split(10))
    if tune is not None:
        tune(model)
    return qatkit.export(model, example, path.with_suffix(TARGETS[target].suffix))


def predict(path: Path, target: str, images: Tensor, name: str = "x") -> Tensor:
    session = runtime_of(TARGETS[target]).load(path)
    return torch.cat([first_output(session, {name: image}) for image in images.split(1)])


def on_the_npu(path: Path) -> str:
    command = [sys.executable, "-m", "ethosu.vela", str(path), "--output-dir", str(path.parent)]
    return re.findall(
        r"NPU operators = .*", subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )[0]


def float_tensors(path: Path) -> int:
    from ai_edge_litert.interpreter import Interpreter

    return sum(details["dtype"].__name__ == "float32" for details in Interpreter(str(path)).get_tensor_details())


def coverage(args: argparse.Namespace, images: Tensor, folder: Path) -> None:
    for name, target in itertools.product(args.networks, args.targets):
        result = exported(model := network(name, images), target, images, folder / "ours")
        notes = [f"verified {result.verified}", f"ops in float {result.float_ops}"]
        if target == "litert" and name.startswith("mobilenet"):
            notes += [f"float tensors {float_tensors(result.path)}", on_the_npu(result.path)]
        if (name, target) == ("mobilenet_v3_small", "litert"):
            vendors.litert(model, images, theirs := folder / "theirs.tflite")
            notes += [f"its own quantizer: float tensors {float_tensors(theirs)}", on_the_npu(theirs)]
        report.show(f"{name}, {target}", ", ".join(notes))


def speed(args: argparse.Namespace, images: Tensor, folder: Path) -> None:
    for name, target in itertools.product(args.networks, ("onnxruntime", "onnxruntime-vnni")):
        files = {"ours": exported(model := network(name, images), target, images, folder / "ours").path}
        vendors.onnxruntime(model, images, theirs := folder / "theirs.onnx", signed=target.endswith("vnni"))
        files |= {"quantize_static": theirs, "float": folder / "float.onnx"}
        seconds = latencies(files, {"x": images[:1]}, rounds=40)
        ratios = (f"{seconds[rival] / seconds['ours']:.2f} of the speed of {rival}" for rival in list(files)[1:])
        report.show(f"{name}, {target}", f"{1e3 * seconds['ours']:.2f} ms, {', '.join(ratios)}")


def resnet18(args: argparse.Namespace, paths: list[Path], folder: Path) -> None:
    """Both sides get the same 100 photos of even classes. The odd ones are scored."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    calibration, (images, labels) = data.photos(paths[::10], transform)[0], data.photos(paths[1::2], transform)
    with torch.no_grad():
        floats = torch.cat([model(batch) for batch in images.split(10)])
    for target in args.targets:
        ours = exported(
            model, target, calibration, folder / "ours", lambda m: qatkit.refine(m, calibration.split(10))
        ).path
        getattr(vendors, target)(copy.deepcopy(model), calibration, theirs := ours.with_stem("theirs"))
        some = slice(None, None, len(images) // EMULATED_IMAGES if target == "qnn" else 1)
        for name, path in (("qatkit", ours), ("its own quantizer", theirs)):
            logits = predict(path, target, images[some])
            report.show(
                f"{target}, {name}", f"top-1 {accuracy(logits, labels[some]):.1%}, {closeness(logits, floats[some])}"
            )


def gated(args: argparse.Namespace, folder: Path) -> None:
    images, labels = fashion_data.read(args.fashion, "t10k")
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        fashion.train(model := fashion_data.gated_network(), fashion.stream(args.fashion, seed), 1500, 1e-2, 0.05)
        batches = fashion.stream(args.fashion, 100 + seed)
        first = torch.cat([next(batches)[0] for _ in range(4)])
        result = exported(
            model, "litert", first, folder / "ours", lambda m, b=batches: qatkit.finetune(m, b, steps=100)
        )
        scores = (
            fashion.score(model, args.fashion),
            100 * accuracy(predict(result.path, "litert", images, "input"), labels),
        )
        report.show(f"seed {seed}", f"float {scores[0]:.2f}%, LiteRT {scores[1]:.2f}%, ops in float {result.float_ops}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of photos named <class index>_*.jpg")
    parser.add_argument(
        "--fashion", type=Path, help="a folder with Fashion-MNIST's four .gz files, for the part 'gated'"
    )
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=("coverage", "speed", "resnet18", "gated"),
        default=("coverage", "speed", "resnet18"),
    )
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="torchvision's names, or vit")
    parser.add_argument("--targets", nargs="+", choices=PHONES, default=PHONES)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if "gated" in args.parts and args.fashion is None:
        parser.error("the part 'gated' needs --fashion")
    paths = sorted(args.data.glob("*_*.jpg"))
    images = data.photos(paths[::100], timm.data.create_transform(224))[0]
    report.show_setup("onnxruntime", "executorch", "litert-torch", "onnxruntime-qnn")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        parts = {
            "coverage": lambda: coverage(args, images, folder),
            "speed": lambda: speed(args, images, folder),
            "resnet18": lambda: resnet18(args, paths, folder),
            "gated": lambda: gated(args, folder),
        }
        for part in args.parts:
            parts[part]()
    report.show_elapsed()


if __name__ == "__main__":
    main()
