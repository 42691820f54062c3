"""The models and batches that training is timed on. Weights and data are random, so nothing is downloaded."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

TITLES = {"resnet18": "ResNet-18", "mobilenet_v2": "MobileNetV2", "distilbert": "DistilBERT"}


class Workload(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor

    @property
    def sample(self) -> Tensor:
        """A few of the inputs: enough to record the model and to start its ranges."""
        return self.inputs[:2]


class TextClassifier(nn.Module):
    """DistilBERT from token ids to logits, so that every workload is called alike."""

    def __init__(self) -> None:
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        self.network = DistilBertForSequenceClassification(DistilBertConfig())

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.network(input_ids=input_ids).logits


def build(name: str, *, batch: int, size: int, tokens: int, device: torch.device) -> Workload:
    torch.manual_seed(0)
    if name == "distilbert":
        model = TextClassifier()
        config = model.network.config
        inputs, classes = torch.randint(1, config.vocab_size, (batch, tokens)), config.num_labels
    else:
        from torchvision.models import get_model

        inputs, classes = torch.randn(batch, 3, size, size), 1000
        model = get_model(name, weights=None, num_classes=classes)
    workload = Workload(model.to(device).train(), inputs.to(device), torch.randint(classes, (batch,)).to(device))
    # With a new batch norm's statistics, calibration would see activations unlike those of training.
    torch.optim.swa_utils.update_bn([workload.sample], model)
    return workload
