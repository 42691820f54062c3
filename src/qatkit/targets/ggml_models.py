"""TEMPORARY."""

from torch import nn

from qatkit.targets.architectures import LLAMA_CPP, find_language_model
from qatkit.targets.decoders import LanguageModel


def language_model(root: nn.Module) -> LanguageModel:
    return find_language_model(root, LLAMA_CPP)
