"""Running a folder in onnxruntime-genai, and its graph in ONNX Runtime."""

import importlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qatkit.support.errors import explained


def library() -> Any:
    with explained("this needs onnxruntime-genai; run pip install 'qatkit[genai]'", (ImportError,)):
        module = importlib.import_module("onnxruntime_genai")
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


def pieces(tokens: Tensor, prompt: int) -> Iterator[np.ndarray]:
    """Yield the prompt, and then each further token by itself."""
    yield tokens[:, :prompt].numpy()
    yield from (tokens[:, place : place + 1].numpy() for place in range(prompt, tokens.shape[1]))


def logits(model: Any, tokens: Tensor, prompt: int) -> Tensor:
    """Return those of one row of tokens, of which all after the ``prompt`` are cached steps."""
    generator, found = _generator(model, tokens.shape[1] + 1), []
    for piece in pieces(tokens, prompt):
        generator.append_tokens(piece[0].astype(np.int32))
        found.append(torch.tensor(generator.get_output("logits")))
    return torch.cat(found, 1)


def graph_outputs(
    run: Callable[[dict[str, Any]], dict[str, Any]], cache: dict[str, Any], tokens: Tensor, prompt: int
) -> dict[str, Tensor]:
    """Do the same with the graph alone, from an empty ``cache``. Return all its outputs but the cache."""
    steps, total = [], 0
    for piece in pieces(tokens, prompt):
        total += piece.shape[1]
        steps.append(run({"input_ids": piece, "attention_mask": np.ones((len(piece), total), np.int64), **cache}))
        cache = {name: steps[-1].pop(name.replace("past_key_values", "present")) for name in cache}
    return {name: torch.from_numpy(np.concatenate([step[name] for step in steps], 1)) for name in steps[0]}


def tokens_per_second(model: Any, count: int) -> float:
    """Time ``count`` greedy steps after a prompt of one token."""
    generator = _generator(model, count + 3)
    generator.append_tokens(np.array([3], np.int32))
    generator.generate_next_token()
    begin = time.perf_counter()
    for _ in range(count):
        generator.generate_next_token()
    return count / (time.perf_counter() - begin)
