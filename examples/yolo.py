"""Fine-tune an Ultralytics YOLO with quantization, and write it for a phone.

    pip install ultralytics    # under its own licence; qatkit does not depend on it
    python examples/yolo.py yolo11n.pt dataset.yaml yolo.tflite

The file returns the raw box and class maps of each level, each on a range of its own. The app decodes them.
"""

import argparse
from pathlib import Path

import torch
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data import build_dataloader, build_yolo_dataset
from ultralytics.data.utils import check_det_dataset
from ultralytics.utils.torch_utils import ModelEMA

import qatkit

TARGETS = {".tflite": "litert", ".pte": "executorch", ".onnx": "qnn"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="trained weights, such as yolo11n.pt")
    parser.add_argument("data", help="the dataset's YAML file")
    parser.add_argument("output", type=Path, help=f"ends in {', '.join(TARGETS)}")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    # fuse() replaces layers, so it comes before prepare. Without it, export folds the batch norms itself.
    model = YOLO(args.model).model.float().eval().fuse()
    model.args = get_cfg(overrides={"imgsz": args.size, "mosaic": 0.0})
    dataset = check_det_dataset(args.data)
    loader = build_dataloader(build_yolo_dataset(model.args, dataset["train"], 8, dataset), 8, workers=0)
    batches = ({**batch, "img": batch["img"] / 255} for _ in range(args.steps + 8) for batch in loader)
    example = next(batches)["img"][:1]

    qatkit.prepare(model, example, target=TARGETS[args.output.suffix])
    qatkit.calibrate(model, [next(batches)["img"] for _ in range(7)])

    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".dfl." not in name)
    ema = ModelEMA(model)  # A copy of the prepared model, whose ranges are averaged along with its weights.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, weight_decay=0)
    model.train()
    for _, batch in zip(range(args.steps), batches, strict=False):
        optimizer.zero_grad()
        model(batch)[0].sum().backward()
        optimizer.step()
        ema.update(model)

    head = f"model.{len(model.model) - 1}"
    print(qatkit.export(ema.ema, example, args.output, outputs=[f"{head}.cv2.?", f"{head}.cv3.?"]))


if __name__ == "__main__":
    main()
