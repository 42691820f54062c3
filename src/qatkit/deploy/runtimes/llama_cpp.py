"""Reading a GGUF file with the gguf package, and running it in llama.cpp's own programs if they are on PATH."""

import itertools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qatkit.deploy.runtimes.gguf_files import GgufFile, library, numbered_text
from qatkit.deploy.runtimes.runtime import (
    TIMED_SECONDS,
    FileRejectedError,
    LanguageRuntime,
    LanguageSession,
    Predictions,
    scored_places,
)
from qatkit.formats.pieces import row_pieces
from qatkit.support import files
from qatkit.support.errors import QuantizationError, explained
from qatkit.targets.gguf.header import reader_of
from qatkit.targets.gguf.pooling import RANK
from qatkit.targets.gguf.tokenizers import closing_token, trailing_token

HOW_TO_GET = "install llama.cpp, as with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
ROWS = 2
_TRIED_TOKENS, _REPETITIONS = 4, 3
_POOLED_ROWS = 24  # A reranker gives one number for each, and few of those would not show how large its noise is.
_SPARE_TEXTS = (32, 64, 128, 256, 512, 1024)
_NUMBER = re.compile(r"-?(\d+\.\d+|nan|inf)")
_DEPTH = 16  # llama-perplexity cuts log-probabilities off so far below the greatest.
# Flash attention computes in float16, whatever the cache holds. Repacking copies the weights from the mapped file into
# memory. Older builds reject these settings as options.
_SETTINGS = {"LLAMA_ARG_FLASH_ATTN": "off", "LLAMA_ARG_REPACK": "0"}


class LlamaCppSession(LanguageSession):
    """A file that predicts tokens."""

    depth = _DEPTH

    def missing_programs(self) -> str | None:
        return _missing("perplexity")

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for tensor in reader_of(library(), self.path).tensors:
            yield from ((tensor.name, piece) for piece in _decoded(tensor))

    def token_ids(self, text: str, *, add_special_tokens: bool) -> list[int] | None:
        """This reads only the file's header."""
        return token_ids(self.path, text) if installed("tokenize") else None

    def expected_ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """llama.cpp puts the leading token before every text, and nothing after it but an encoder's closing token."""
        own = super().expected_ids(text, add_special_tokens=False)
        return [i for i in (leading_token(self.tokenizer), *own, closing_token(self.tokenizer)) if i is not None]

    def predict(self, text: str, length: int) -> Predictions:
        """llama-perplexity saves the predictions from the middle of each row on, without the last."""
        length, count = length // 2 * 2, len(self.tokenizer(text, verbose=False).input_ids)
        repeated = f"{text}\n" * (2 + length * (ROWS + 1) // count)
        tokens, rows = _log_probabilities(self.path, repeated, ROWS, length, "-ctk", "f32", "-ctv", "f32")
        found = torch.stack(list(rows))
        if (first := leading_token(self.tokenizer)) is not None:
            tokens[:, 0] = first
        return Predictions(
            tokens, found, (tuple(tokens.shape),), slice(tokens.shape[1] // 2 - tokens.shape[1], -1), _DEPTH
        )

    def scored_logits(self, texts: Sequence[Tensor]) -> Generator[Tensor, None, None]:
        with files.scratch() as folder:
            copy = GgufFile(self.path).numbered_copy(folder)
            for rows in texts:
                text = numbered_text([*rows.flatten().tolist(), *rows[0].tolist()])  # It wants two rows at least.
                tokens, found = _log_probabilities(copy, text, *rows.shape)
                if not torch.equal(tokens, rows):
                    raise QuantizationError("llama-perplexity ran other tokens than it was given; upgrade llama.cpp")
                yield from found


class PoolingSession(LlamaCppSession):
    """An embedder's file, or a reranker's, which ``takes_pairs``."""

    def __init__(self, path: Path, tokenizer: Any, *, takes_pairs: bool) -> None:
        super().__init__(path, tokenizer)
        self.takes_pairs = takes_pairs

    def missing_programs(self) -> str | None:
        return _missing("embedding")

    def token_ids(self, text: str, *, add_special_tokens: bool) -> list[int] | None:
        """Without a leading token, llama-tokenize adds no trailing one either. ``predict`` shows that it is there."""
        ids, last = super().token_ids(text, add_special_tokens=add_special_tokens), trailing_token(self.tokenizer)
        return [*ids, last] if ids and last is not None and leading_token(self.tokenizer) is None else ids

    def expected_ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.tokenizer(text, verbose=False).input_ids

    def predict(self, text: str, length: int) -> Predictions:
        """Run the whole text, and shorter stretches of it, in one batch."""
        words = text.split()
        stretches = (words[start : start + 4 + start % 13] for start in range(0, 3 * _POOLED_ROWS - 3, 3))
        texts, rows = zip(*(self._fitting(" ".join(some), length) for some in (words, *stretches)), strict=True)
        tokens = pad_sequence([torch.tensor(row, device="cpu") for row in rows], batch_first=True, padding_value=-1)
        found = pooled(self.path, texts, length)
        return Predictions(tokens.clamp_min(0), found, (tuple(tokens.shape),), mask=(tokens >= 0).long())

    def _fitting(self, text: str, length: int) -> tuple[str, list[int]]:
        """Return the start of a text as a line for ``pooled``, and its ids, of which there are ``length`` at most."""
        cut = len(text) // 3
        parts = (text[:cut].strip(), text[cut:].strip()) if self.takes_pairs else (text,)
        # Where no token stands between a pair's texts, llama-embedding joins them before it splits them.
        given = ["".join(parts)] if closing_token(self.tokenizer) is None else parts
        ids = self.tokenizer(*given, verbose=False).input_ids
        return ("\t".join(parts), ids) if len(ids) <= length else self._fitting(text[: 2 * cut].strip(), length)


def _session(path: Path, tokenizer: Any, pooling: str | None = None) -> LlamaCppSession:
    return PoolingSession(path, tokenizer, takes_pairs=pooling == RANK) if pooling else LlamaCppSession(path, tokenizer)


class LlamaCpp(LanguageRuntime):
    name, session = "llama.cpp", staticmethod(_session)
    extra, modules = "gguf", ("gguf",)
    sample_length, takes_only_text = 256, True
    token_advice = (
        ": a GGUF file can't say for each added token what happens to the spaces around it. For the very same ids, "
        "send those of transformers"
    )

    def missing_programs(self) -> str | None:
        return None if installed("tokenize") else f"{HOW_TO_GET}, and put it on PATH"

    def version(self) -> str:
        done = _run("perplexity" if installed("perplexity") else "embedding", "--version")
        found = re.search(r"version: (.+)", done.stderr + done.stdout)
        return f"{self.name} {found[1].strip()}" if found else self.name

    def tokens_per_second(self, path: Path, count: int) -> float | None:
        if not installed("bench"):
            return None
        speed = _bench(path, min(count, _TRIED_TOKENS), 1)
        tokens = min(_REPETITIONS * count, int(speed * TIMED_SECONDS))
        return _bench(path, min(count, tokens), max(1, tokens // count)) if tokens > 2 * _TRIED_TOKENS else speed


def _bench(path: Path, count: int, repetitions: int) -> float:
    sizes = "-p", 0, "-n", count, "-r", repetitions, "-t", torch.get_num_threads()
    return json.loads(_run("bench", "-m", path, *sizes, "-o", "json").stdout)[0]["avg_ts"]


def _decoded(tensor: Any) -> Iterator[Tensor]:
    stored = tensor.data.reshape(-1, tensor.data.shape[-1]).view(np.ndarray)  # A memmap is slow to slice.
    for some in row_pieces((len(stored), int(tensor.shape[0]))):
        yield torch.from_numpy(np.require(library().quants.dequantize(stored[some], tensor.tensor_type), None, "W"))


def leading_token(tokenizer: Any) -> int | None:
    """Return the token that the tokenizer puts before each text."""
    bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    return whole[0] if whole[0] != bare[0] else None


def installed(*names: str) -> bool:
    return all(shutil.which(f"llama-{name}") for name in names)


def _missing(name: str) -> str | None:
    return None if installed(name) else f"there is no llama-{name} on PATH; {HOW_TO_GET}"


def _run(name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [shutil.which(f"llama-{name}") or "", *map(str, arguments)]
    settings = os.environ | _SETTINGS if name in ("perplexity", "embedding") else None
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace", env=settings
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), lines[-1])
        raise FileRejectedError("the file", f"does not run: llama-{name} failed ({cause.strip()})")
    return done


def _text_file(model: Path, text: str) -> Path:
    path = model.with_name(f"{model.name}.txt")
    path.write_bytes(text.encode())
    return path


def token_ids(model: Path, text: str) -> list[int]:
    with files.scratch() as folder:
        done = _run("tokenize", "-m", model, "-f", _text_file(folder / model.name, text), "--ids", "--no-escape")
    return json.loads(done.stdout.strip().splitlines()[-1])


def pooled(model: Path, texts: Sequence[str], length: int) -> Tensor:
    """Return each text's embedding, not normalized, or its scores. A text is one line of up to ``length`` tokens.

    For a reranker, a tab separates the query from the passage.
    """
    sizes = "-c", max(length, 256), "-b", max(length, 256), "-t", torch.get_num_threads()  # It has 256 slots to fill.
    form = "--no-escape", "--embd-normalize", -1, "--embd-output-format", "raw"
    rows: list[list[str]] = []
    # llama-embedding may exit before it has printed its last results. So some follow that nobody needs, and any
    # that are lost all the same are asked for again.
    for spare in _SPARE_TEXTS:
        lines = _text_file(model, "\n".join([*texts[len(rows) :], *["a"] * spare]))
        rows += _whole_rows(_run("embedding", "-m", model, "-f", lines, *sizes, *form).stdout)
        if len(rows) >= len(texts):
            return torch.from_numpy(np.array(rows[: len(texts)], np.float32))
    raise QuantizationError(f"llama-embedding printed {len(rows)} of {len(texts)} results")


def _whole_rows(printed: str) -> list[list[str]]:
    """Return the rows of numbers before the first damaged one. A row counts once the next has the same length.

    llama.cpp prints from a thread that goes on while the program exits, and may then print a number twice.
    """
    rows = (line.split() for line in printed.split("\n")[:-1] if line)
    pairs = itertools.takewhile(lambda pair: len(pair[0]) == len(pair[1]), itertools.pairwise(rows))
    return list(itertools.takewhile(lambda row: _NUMBER.fullmatch(row[-1]), (row for row, _ in pairs)))


def _log_probabilities(
    model: Path, text: str, count: int, length: int, *options: str
) -> tuple[Tensor, Iterator[Tensor]]:
    """Return a text's first ``count`` rows of ``length`` tokens, and for each what llama-perplexity has predicted.

    It saves that beside the model, and each row is read from there when its turn comes.
    """
    saved = model.with_name(f"{model.name}.logits")
    sizes = "-c", length, "-b", length, "--chunks", count, "-t", torch.get_num_threads(), *options
    _run("perplexity", "-m", model, "-f", _text_file(model, text), *sizes, "--kl-divergence-base", saved)
    with explained("llama-perplexity saved too few predictions", advice="check that the temporary folder has room"):
        length, vocabulary, chunks = np.fromfile(saved, np.int32, 3, offset=8).tolist()
        tokens = np.fromfile(saved, np.int32, chunks * length, offset=20).reshape(chunks, length)
        place = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
        shape = chunks, len(range(length)[scored_places(length)])
        rows = np.memmap(saved, place, "r", 20 + tokens.nbytes, shape).view(np.ndarray)

    def decoded(row: np.ndarray) -> Tensor:
        values = row["codes"][:, :vocabulary] * row["step"][:, None]
        values += row["least"][:, None]
        return torch.from_numpy(values)

    return torch.from_numpy(tokens).long(), (decoded(row) for row in rows)


RUNTIME = LlamaCpp()
