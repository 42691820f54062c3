"""The rows of tokens that all files are scored on. Those of one text are equally long, as llama-perplexity needs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.deploy.runtimes.llama_cpp import leading_token
from qatkit.jobs.dataset.sources import draw_from
from qatkit.jobs.loading.preprocessing import text_model
from qatkit.jobs.options import Options
from qatkit.jobs.tasks import TASKS
from qatkit.recording.inputs import check_batches
from qatkit.support import files
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.printing import counted
from qatkit.targets.generating import rows_of

SHORTEST = 8
_LENGTH, _TOKENS = 512, 8192  # By default, of a row and of all rows of a text.
_SHORT_SAMPLES = 8  # Where samples are too short to fill the rows, so many times more are drawn.
_POSITIONS = "max_position_embeddings"


class Text(NamedTuple):
    name: str
    rows: Tensor


def from_data(
    paths: Sequence[Path], lengths: Sequence[int], count: int | None, model: Any, tokenizer: Any, options: Options
) -> list[Text]:
    """Return each file of data at each length. Without any, the text is Python's manual.

    That comes with the interpreter, and no quantizer learns from it, whereas text that the model writes would favour
    the files that were tuned on such text.
    """
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise QuantizationError("compare needs the model's tokenizer of transformers; pass tokenizer=, or batches")
    readers = {}
    for length in lengths or [_LENGTH]:
        loaded = text_model(model, TASKS["language model"], tokenizer, length)
        if lengths and loaded.tokens < length:
            warn(f"the model takes {loaded.tokens:,} tokens, so the rows have that many and not {length:,}")
        readers[loaded.tokens] = loaded
    with files.scratch() as folder:
        named = {str(path): path for path in paths} or {"Python's manual": _manual(folder)}
        pairs = itertools.product(readers.values(), named.items())
        return [Text(name, _drawn(path, count, loaded, options)) for loaded, (name, path) in pairs]


def _manual(folder: Path) -> Path:
    from pydoc_data.topics import topics

    (path := folder / "manual.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    return path


def _drawn(path: Path, count: int | None, loaded: Any, options: Options) -> Tensor:
    wanted, length = count or max(1, _TOKENS // loaded.tokens), loaded.tokens
    drawn, before = wanted, -1
    while True:
        samples = [list(sample.tokens) for sample in draw_from(path, drawn, loaded, options).samples]
        rows = _packed(samples, length, leading_token(loaded.preprocessor), str(path))[:wanted]
        if rows.shape == (wanted, length) or len(samples) <= before:
            break
        drawn, before = drawn * _SHORT_SAMPLES, len(samples)
    if rows.shape[1] < length or len(rows) < (count or 0):
        warn(f"{path} has text for only {counted(len(rows), 'row')} of {rows.shape[1]:,} tokens")
    return rows


def from_batches(batches: Iterable[Any], count: int | None, model: Any, tokenizer: Any) -> Text:
    """The rows get the length of the longest, so batches of one length and without padding stay as they are."""
    samples = list(itertools.islice(_samples(check_batches(batches)), count))
    length, limit = max(map(len, samples), default=0), getattr(model.config.get_text_config(), _POSITIONS, None)
    rows = _packed(samples, length, tokenizer and leading_token(tokenizer), "batches")
    if limit and length > limit > 0:
        raise QuantizationError(f"batches: a row has {length:,} tokens, and the model takes {limit:,}")
    if rows.min() < 0 or rows.max() >= rows_of(model):
        raise QuantizationError(f"batches: the model's ids go from 0 to {rows_of(model) - 1}, and these do not")
    return Text("batches", rows)


def _samples(batches: Iterable[Any]) -> Iterator[list[int]]:
    for batch in batches:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
        ids = ids[0] if isinstance(ids, tuple | list) and ids else ids
        if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
            raise QuantizationError("batches: each must be a matrix of token ids, or have one as input_ids")
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        yield from ((row if mask is None else row[mask[index] > 0]).tolist() for index, row in enumerate(ids))


def _packed(samples: list[list[int]], length: int, leading: int | None, name: str) -> Tensor:
    """A sample of the whole length is a row, and shorter ones are joined. Too little text makes one shorter row."""
    rows, waiting = [], list[int]()
    for sample in samples:
        if len(sample) == length:
            rows.append(sample)
        elif len(waiting := waiting + sample) >= length:
            rows.append(waiting[:length])
            rest = waiting[length:]
            waiting = [leading, *rest] if rest and leading is not None else rest
    if len((rows := rows or [waiting])[0]) < SHORTEST:
        raise QuantizationError(f"{name}: a row needs at least {SHORTEST} tokens, and there are {len(rows[0])}")
    return torch.tensor(rows, device="cpu")
