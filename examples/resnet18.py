"""Quantize a pretrained ResNet-18 to int8, with a folder of unlabelled photos.

python examples/resnet18.py --data PHOTOS
"""

import argparse
import copy
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image

import qatkit

parser = argparse.ArgumentParser(description="Quantize a pretrained ResNet-18 to int8.")
parser.add_argument("--data", type=Path, required=True, help="a folder of .jpg photos")
parser.add_argument("--photos", type=int, default=320, help="how many of them to use")
parser.add_argument("--output", type=Path, default=Path("resnet18.onnx"))
args = parser.parse_args()

torch.manual_seed(0)
paths = sorted(args.data.glob("*.jpg"))
if not paths:
    parser.error(f"there are no .jpg files in {args.data}")
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
chosen = torch.randperm(len(paths))[: args.photos]
batches = torch.stack([transform(Image.open(paths[index]).convert("RGB")) for index in chosen]).split(16)
teacher = copy.deepcopy(model)

# A few small batches would spoil the pretrained batch-norm statistics, so they are frozen from the first step.
qatkit.prepare(model, batches[0], qatkit.Recipe(freeze_bn=0))
qatkit.calibrate(model, batches)

# Any training loop will do. This one needs no labels: it learns to give the float model's logits.
optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
model.train()
for images in batches:
    with torch.no_grad():
        target = teacher(images)
    optimizer.zero_grad()
    F.mse_loss(model(images), target).backward()
    optimizer.step()

print(qatkit.export(model, batches[0], args.output))
