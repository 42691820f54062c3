"""The models and batches that training is timed on. Weights and data are random, so nothing is downloaded."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

TITLES = {
    "resnet18": "ResNet-18",
    "mobilenet_v2": "MobileNetV2",
    "regnet_y_800mf": "RegNet",
    "distilbert": "DistilBERT",
}
SMALL = {"six_convolutions": "Six convolutions", "small_bert": "Two-layer BERT", "mobilenet_v3_small": "MobileNetV3"}
"""These have sizes of their own: a batch of 8, at 32 px or 32 tokens, or at 16 px for the six convolutions."""
TITLES |= SMALL


class Workload(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor

    @property
    def sample(self) -> Tensor:
        """A few of the inputs: enough to record the model and to start its ranges."""
        return self.inputs[:2]


class TextClassifier(nn.Module):
    """DistilBERT, or a BERT of two layers, from token ids to logits, so that every workload is called alike."""

    def __init__(self, *, small: bool) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
        config = transformers.BertConfig(vocab_size=1000, **sizes) if small else transformers.DistilBertConfig()
        self.network = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.network(input_ids=input_ids).logits


def build(name: str, *, batch: int, size: int, tokens: int, device: torch.device) -> Workload:
    torch.manual_seed(0)
    if name in SMALL:
        batch, size, tokens = 8, 16 if name == "six_convolutions" else 32, 32
    if name == "six_convolutions":
        widths = (3, 16, 16, 32, 32, 64, 64)
        layers = [
            (nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in itertools.pairwise(widths)
        ]
        model = nn.Sequential(*itertools.chain(*layers), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
        inputs, classes = torch.randn(batch, 3, size, size), 10
    elif "bert" in name:
        model = TextClassifier(small=name in SMALL)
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
