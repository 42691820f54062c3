"""llama.cpp's own programs, if they are on PATH."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qatkit.support.errors import QuantizationError

HOW_TO_GET = "install llama.cpp, as with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"


def installed(*names: str) -> bool:
    return all(shutil.which(f"llama-{name}") for name in names)


def _run(name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [shutil.which(f"llama-{name}") or "", *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), lines[-1])
        raise QuantizationError(f"llama-{name} failed ({cause.strip()})")
    return done


def version() -> str:
    done = _run("perplexity", "--version")
    found = re.search(r"version: (.+)", done.stderr + done.stdout)
    return f"llama.cpp {found[1].strip()}" if found else "llama.cpp"


def _text_file(model: Path, text: str) -> Path:
    path = model.with_name(f"{model.name}.txt")
    path.write_bytes(text.encode())
    return path


def token_ids(model: Path, text: str) -> list[int]:
    done = _run("tokenize", "-m", model, "-f", _text_file(model, text), "--ids", "--no-escape")
    return json.loads(done.stdout.strip().splitlines()[-1])


def log_probabilities(model: Path, text: str, length: int, chunks: int) -> tuple[Tensor, Tensor]:
    """Return the first tokens of a text as ``[chunks, length]``, and the predictions from the middle of each chunk on.

    They are cut off 16 below the greatest, and end before the chunk's last token.
    """
    saved = model.with_name(f"{model.name}.logits")
    sizes = "-c", length, "-b", length, "--chunks", chunks, "-t", torch.get_num_threads(), "-ctk", "f32", "-ctv", "f32"
    _run("perplexity", "-m", model, "-f", _text_file(model, text), *sizes, "--kl-divergence-base", saved)
    length, vocabulary, chunks = np.fromfile(saved, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(saved, np.int32, chunks * length, offset=20).reshape(chunks, length)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows = np.fromfile(saved, row, offset=20 + tokens.nbytes)
    values = rows["codes"][:, :vocabulary] * rows["step"][:, None] + rows["least"][:, None]
    return torch.from_numpy(tokens).long(), torch.from_numpy(values).unflatten(0, (chunks, -1))


def tokens_per_second(model: Path, tokens: int) -> float:
    done = _run("bench", "-m", model, "-p", 0, "-n", tokens, "-r", 3, "-t", torch.get_num_threads(), "-o", "json")
    return json.loads(done.stdout)[0]["avg_ts"]
