"""Quantization-aware training on many GPUs or machines, with FSDP2 or DDP. Without GPUs it runs on CPUs, over gloo.

torchrun --nproc-per-node 8 examples/distributed.py
torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST:29400 examples/distributed.py

Run it again with more --steps, on any number of ranks, and it goes on from its checkpoint. Several machines need an
--output that they share. Put your own model and data in place of the two functions below.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import qatkit


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)) for _ in range(2))
        self.head = nn.Linear(32, 2)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def batch(step: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return this rank's share of a step's data."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    x = torch.randn(64, 32, generator=generator).to(device)
    return x, (x[:, 0] > x[:, 1]).long()


def main() -> None:
    parser = argparse.ArgumentParser(description="Quantization-aware training under torchrun.")
    parser.add_argument("--ddp", action="store_true", help="copy the model to each rank instead of sharding it")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path("run"))
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    example = batch(0, device)[0]
    model = qatkit.prepare(Network().to(device), example, "w4a8")  # Before wrapping, and before the optimizer.
    if args.ddp:
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    checkpoint, done = args.output / "checkpoint", 0
    if checkpoint.exists():
        dcp.load(saved := state(0), checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["step"]
    else:
        qatkit.calibrate(model, [batch(step, device) for step in range(4)])  # All ranks get the ranges of all the data.

    for step in range(done, args.steps):
        x, labels = batch(step, device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    dcp.save(state(max(done, args.steps)), checkpoint_id=checkpoint)
    if dist.get_rank() == 0 or not args.ddp:  # It takes every rank to gather a sharded model.
        qatkit.save(model, args.output / "model.safetensors")
    if dist.get_rank() == 0:
        trained = qatkit.load(Network(), args.output / "model.safetensors")
        print(qatkit.export(trained, example, args.output / "model.onnx"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
