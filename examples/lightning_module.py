"""Quantization-aware training in Lightning, in mixed precision, on made-up data.

python examples/lightning_module.py
"""

import argparse
from pathlib import Path

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import qatkit


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        network = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2))
        # Here, so that the optimizer and load_from_checkpoint both find the quantizers.
        self.network = qatkit.prepare(network, torch.zeros(2, 16), "int8")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


parser = argparse.ArgumentParser(description="Train a classifier with quantization in Lightning.")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--output", type=Path, default=Path("run"))
args = parser.parse_args()

lightning.seed_everything(0)
x = torch.randn(1000, 16)
labels = (x[:, 0] > x[:, 1]).long()
train, validation = (DataLoader(TensorDataset(x[rows], labels[rows]), 64) for rows in (slice(800), slice(800, None)))

module = Classifier()
qatkit.calibrate(module.network, train)  # Lightning validates before it trains, which needs ranges.
trainer = lightning.Trainer(max_epochs=args.epochs, precision="bf16-mixed", default_root_dir=args.output, logger=False)
trainer.fit(module, train, validation)

restored = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
print(qatkit.export(restored.network, x[:8], args.output / "model.onnx"))
