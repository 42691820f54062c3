"""Running a folder in onnxruntime-genai, and its graph in ONNX Runtime."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from qatkit.deploy.runtimes import ort
from qatkit.deploy.runtimes.runtime import (
    LanguageRuntime,
    LanguageSession,
    Predictions,
    Tensors,
    as_generated,
    steps_per_second,
)
from qatkit.support import scratch
from qatkit.support.errors import explained, import_extra
from qatkit.targets.genai import GENAI

_CACHED_STEPS = 8  # The last tokens of a text are run one by one, so that the cache is tried too.


class GenaiSession(LanguageSession):
    @functools.cached_property
    def model(self) -> Any:
        with explained(f"{GENAI} could not run the exported model"):
            return load(self.path)

    @functools.cached_property
    def own_tokenizer(self) -> Any:
        return library().Tokenizer(self.model)

    def token_ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        self.own_tokenizer.update_options(add_special_tokens=str(add_special_tokens).lower())
        return self.own_tokenizer.encode(text).tolist()

    def layer_results(self, tapped: Path, tokens: Tensor) -> Tensors:
        """Run the graph alone, from an empty cache, and return all its outputs but the cache."""
        inputs = onnx.load(tapped, format="protobuf", load_external_data=False).graph.input
        past = [value for value in inputs if value.name.startswith("past")]
        shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in past}
        cache = {name: torch.zeros(1, *shape[1:], dtype=torch.float32, device="cpu") for name, shape in shapes.items()}
        run, steps, mask = ort.RUNTIME.load(tapped, float_inputs=True), [], tokens[:, :0]
        for piece in as_generated(tokens, _CACHED_STEPS):
            mask = torch.cat([mask, torch.ones_like(piece)], 1)
            steps.append(run({"input_ids": piece, "attention_mask": mask, **cache}))
            cache = {name: steps[-1].pop(f"present.{name.partition('.')[2]}") for name in cache}
        return {name: scratch.copy(torch.cat([step.pop(name) for step in steps], 1)) for name in list(steps[0])}

    def predict(self, text: str, length: int) -> Predictions:
        tokens = self.row_of(text, length)
        calls = tuple(tuple(piece.shape) for piece in as_generated(tokens, _CACHED_STEPS))
        found = logits(self.model, tokens, prompt=calls[0][1])
        for held in ("model", "own_tokenizer"):  # What runs next needs the memory. They are loaded again on demand.
            vars(self).pop(held, None)
        return Predictions(tokens, found, calls)

    def logits(self, tokens: Tensor) -> Tensor:
        return logits(self.model, tokens, tokens.shape[1])


class Genai(LanguageRuntime):
    name, session = GENAI, GenaiSession
    extra, modules = "genai", ("onnxruntime_genai",)

    def version(self) -> str:
        return f"{GENAI} {library().__version__}"

    def tokens_per_second(self, path: Path, count: int) -> float:
        return tokens_per_second(load(path), count)


def longest_run(positions: int, longrope_switch: int | None) -> int:
    """Return how many tokens ``predict`` may be given for a model that has so many positions.

    At its switch LongRoPE changes all angles, which leaves a cache stale. The cached steps must not cross it.
    """
    length, switch = min(RUNTIME.sample_length, positions - 1), longrope_switch or 0
    return switch if 0 < switch < length <= switch + _CACHED_STEPS else length


def library() -> Any:
    module = import_extra("onnxruntime_genai", "genai")
    module.disable_telemetry_events()
    return module


def load(folder: Path) -> Any:
    """Return the model, on as many threads as PyTorch uses."""
    config = library().Config(str(folder))
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": torch.get_num_threads()}}}})
    )
    return library().Model(config)


def _generator(model: Any, length: int) -> Any:
    settings = library().GeneratorParams(model)
    settings.set_search_options(max_length=length, min_length=length, do_sample=False)
    return library().Generator(model, settings)


def logits(model: Any, tokens: Tensor, prompt: int) -> Tensor:
    """Return those of one row of tokens, of which all after the ``prompt`` are cached steps."""
    generator, found = _generator(model, tokens.shape[1] + 1), []
    for piece in as_generated(tokens, tokens.shape[1] - prompt):
        generator.append_tokens(piece[0].numpy().astype(np.int32))
        found.append(torch.tensor(generator.get_output("logits")))
    return torch.cat(found, 1)


def tokens_per_second(model: Any, count: int) -> float:
    """Time up to ``count`` greedy steps after a prompt of one token."""
    generator = _generator(model, count + 3)
    generator.append_tokens(np.array([3], np.int32))
    generator.generate_next_token()
    return steps_per_second(generator.generate_next_token() for _ in range(count))


RUNTIME = Genai()
