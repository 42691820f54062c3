"""Each kind of model's usual score, and how close a file's predictions are to the float file's."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.jobs.reading.samples import Sample
from qatkit.recording.inputs import Inputs
from qatkit.run.padding import real_positions, token_mask
from qatkit.support.errors import import_extra

_LONGEST_ANSWER, _RANKED, _SMALLEST_MINORITY = 30, 10, 20
Scores = dict[str, Any]
"""A model's scores by name. Each is a number, or None."""


class ScoredBatch(NamedTuple):
    """Some samples, with the ``LoadedModel`` that they are for.

    Attributes:
        inputs: their tensors, by the names that a file has for them.
        arguments: the same as the model takes them in PyTorch.
    """

    loaded: Any
    samples: list[Sample]
    inputs: dict[str, Tensor]
    arguments: Inputs


class Measure(NamedTuple):
    """A way to score.

    Attributes:
        predict: from a batch and a file's outputs on it to a prediction for each sample.
        score: from all predictions, the float file's, the samples and the ``LoadedModel`` to scores by name.
        needs: the packages that those import.
    """

    predict: Callable[..., Iterable[Any]]
    score: Callable[[list[Any], list[Any], list[Sample], Any], Scores]
    needs: tuple[str, ...] = ()

    def require(self) -> None:
        for name in self.needs:
            import_extra(name, "hub", "scoring this model")


def _mean(values: Iterable[Any]) -> float | None:
    flat = [torch.as_tensor(value, dtype=torch.float64).flatten() for value in values]
    return float(torch.cat(flat).mean()) if sum(map(len, flat)) else None


def _agreement(found: list[Any], floats: list[Any]) -> Scores:
    """Where most predictions are of one class, a model that always gives that class agrees on most of them too."""
    pairs = list(zip(found, floats, strict=True))
    usual = max(counts := Counter(floats), key=counts.__getitem__, default=None)
    minority = [ours == theirs for ours, theirs in pairs if theirs != usual]
    return {
        "agreement": _mean([[ours == theirs for ours, theirs in pairs]]),
        "minority_agreement": _mean([minority]) if len(minority) >= _SMALLEST_MINORITY else None,
    }


def _labelled(found: list[Any], samples: list[Sample]) -> list[tuple[Any, str]]:
    return [(prediction, sample.label) for prediction, sample in zip(found, samples, strict=True) if sample.label]


def by_sample(output: Tensor, samples: int) -> Tensor:
    """Give an output two axes if it is a vector for each sample, as [N, classes, 1, 1] or a squeezed one is."""
    is_vector = output.squeeze().dim() <= 1 + (samples > 1) and output.numel() % samples == 0
    return output.reshape(samples, -1) if is_vector else torch.atleast_2d(output)


def _top_class(batch: ScoredBatch, output: Tensor) -> Iterable[Tensor]:
    output = by_sample(output, len(batch.samples))
    if output.shape[1] == 1 and batch.loaded.boundary is not None:
        return (output[:, 0] > batch.loaded.boundary).long()
    return output.argmax(1) if output.shape[1] > 1 else torch.empty(len(batch.samples), 0)


def _classes(found: list[Tensor], floats: list[Tensor], samples: list[Sample], loaded: Any) -> Scores:
    known = (top == loaded.outputs[label] for top, label in _labelled(found, samples) if label in loaded.outputs)
    ours, theirs = (torch.cat([top.flatten() for top in tops]).tolist() for tops in (found, floats))
    return {"accuracy": _mean(known), **_agreement(ours, theirs)}


def _next_tokens(batch: ScoredBatch, logits: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    ids = next(iter(batch.inputs.values()))
    real = token_mask(real_positions(batch.inputs.items()), logits).view(ids.shape)[:, 1:]
    for row, following, kept in zip(logits[:, :-1], ids[:, 1:], real, strict=True):
        yield row[kept].argmax(1), F.cross_entropy(row[kept], following[kept], reduction="none")


def _perplexity(found: list[Any], floats: list[Any], samples: list[Sample], loaded: Any) -> Scores:
    loss, same = _mean(losses for _, losses in found), (a[0] == b[0] for a, b in zip(found, floats, strict=True))
    return {"perplexity": None if loss is None else math.exp(min(loss, 700)), "agreement": _mean(same)}


def _cosine(found: list[Tensor], floats: list[Tensor], samples: list[Sample], loaded: Any) -> Scores:
    return {"cosine": _mean(F.cosine_similarity(a, b, dim=-1) for a, b in zip(found, floats, strict=True))}


def _ranking(found: list[float], floats: list[float], samples: list[Sample], loaded: Any) -> Scores:
    """nDCG over the queries that have several documents, and Spearman's correlation with the float scores."""
    by_query, gains = defaultdict(list), []
    for score, sample in zip(found, samples, strict=True):
        label = (sample.label or "").casefold().replace(",", ".")
        if sample.group and re.fullmatch(r"\d{1,9}(\.\d*)?|true|false|yes|no", label):
            by_query[sample.group].append((score, float({"t": 1, "y": 1, "f": 0, "n": 0}.get(label[0], label))))  # type: ignore[arg-type]

    def gain(relevances: Iterable[float]) -> float:
        return sum(value / math.log2(place + 2) for place, value in zip(range(_RANKED), relevances, strict=False))

    for documents in by_query.values():
        if len(documents) > 1 and (best := gain(sorted((value for _, value in documents), reverse=True))):
            gains.append(gain(value for _, value in sorted(documents, key=lambda pair: (-pair[0], pair[1]))) / best)
    ranks = torch.tensor([found, floats]).argsort(stable=True).argsort().double()
    return {"ndcg": _mean(gains), "correlation": float(ranks.corrcoef()[0, 1]) if len(found) > 1 else None}


def _word_tags(batch: ScoredBatch, logits: Tensor) -> Iterable[list[str]]:
    """A word has the tag of its first token. Those beyond the model's length are left out."""
    texts: list[Any] = [sample.content for sample in batch.samples]
    encoded, names = batch.loaded.tokenize(texts), batch.loaded.model.config.id2label
    for row, (text, *_) in enumerate(texts):
        places = [encoded.char_to_token(row, word.start()) for word in re.finditer(r"\S+", text)]
        while places and places[-1] is None:
            places.pop()
        yield ["O" if place is None else names[int(logits[row, place].argmax())] for place in places]


def _entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Return the spans of IOB or IOBES tags. A tag without a prefix is a span by itself."""
    spans: list[tuple[int, int, str]] = []
    before = "O"
    for place, tag in enumerate(tags):
        kind = re.sub(r"^[BIESLU]-", "", tag).casefold()
        if tag[:2] in ("I-", "E-", "L-") and before[:2] in ("B-", "I-") and spans[-1][2] == kind:
            spans[-1] = spans[-1][0], place, kind
        elif tag != "O":
            spans.append((place, place, kind))
        before = tag
    return set(spans)


def _entity_f1(found: list[list[str]], floats: list[list[str]], samples: list[Sample], loaded: Any) -> Scores:
    names, hits, total = loaded.model.config.id2label, 0, 0
    for tags, label in _labelled(found, samples):
        given = [
            names.get(int(tag), tag) if re.fullmatch(r"\d{1,9}", tag) else tag for tag in label.split()[: len(tags)]
        ]
        ours, theirs = _entities(tags), _entities(given)
        hits, total = hits + 2 * len(ours & theirs), total + len(ours) + len(theirs)
    return {
        "f1": hits / total if total else None,
        **_agreement([*itertools.chain(*found)], [*itertools.chain(*floats)]),
    }


def _answer(batch: ScoredBatch, starts: Tensor, ends: Tensor) -> Iterable[str]:
    """The best span of the context."""
    texts: list[Any] = [sample.content for sample in batch.samples]
    encoded = batch.loaded.tokenize(texts)
    for row, pair in enumerate(texts):
        inside = torch.tensor([part == 1 for part in encoded.sequence_ids(row)])
        allowed = (inside[:, None] & inside).triu().tril(_LONGEST_ANSWER - 1)
        best = divmod(int((starts[row, :, None] + ends[row]).masked_fill(~allowed, -math.inf).argmax()), len(inside))
        first, last = (encoded.token_to_chars(row, place) for place in best)
        yield pair[1][first.start : last.end] if inside.any() else ""


def _words(text: str) -> list[str]:
    return re.sub(r"[^\w\s]", "", text.casefold()).split()


def _answer_f1(found: list[str], floats: list[str], samples: list[Sample], loaded: Any) -> Scores:
    """As SQuAD scores: without articles, by the best of the given answers."""

    def overlap(ours: str, theirs: str) -> float:
        a, b = (Counter(word for word in _words(text) if word not in ("a", "an", "the")) for text in (ours, theirs))
        return 2 * (a & b).total() / (a + b).total() if a or b else 1.0

    best = (max(overlap(answer, given) for given in label.split("\n")) for answer, label in _labelled(found, samples))
    return {"f1": _mean(best), "agreement": _mean(a == b for a, b in zip(found, floats, strict=True))}


def _decoded(batch: ScoredBatch, ids: Tensor) -> list[str]:
    return batch.loaded.preprocessor.batch_decode(ids, skip_special_tokens=True)


def _error_rate(pairs: Iterable[tuple[str, str]]) -> float | None:
    from rapidfuzz.distance import Levenshtein

    words = [(_words(ours), _words(theirs)) for ours, theirs in pairs]
    total = sum(len(theirs) for _, theirs in words)
    return sum(itertools.starmap(Levenshtein.distance, words)) / total if total else None


def _same_words(found: list[str], floats: list[str]) -> float:
    wrong = _error_rate(zip(found, floats, strict=True))
    return float(found == floats) if wrong is None else max(0.0, 1 - wrong)


def _word_errors(found: list[str], floats: list[str], samples: list[Sample], loaded: Any) -> Scores:
    return {"wer": _error_rate(_labelled(found, samples)), "agreement": _same_words(found, floats)}


def _overlap(found: list[str], floats: list[str], samples: list[Sample], loaded: Any) -> Scores:
    import sacrebleu
    from rapidfuzz.distance import Indel

    pairs = _labelled(found, samples)
    bleu = sacrebleu.corpus_bleu([a for a, _ in pairs], [[b for _, b in pairs]], force=True).score if pairs else None
    rouge = _mean(Indel.normalized_similarity(_words(a), _words(b)) for a, b in pairs)  # The F-measure of ROUGE-L.
    return {"bleu": bleu, "rouge_l": rouge, "agreement": _same_words(found, floats)}


CLASSES = Measure(_top_class, _classes)
NEXT_TOKENS = Measure(_next_tokens, _perplexity)
EMBEDDINGS = Measure(lambda batch, vectors: vectors.reshape(len(batch.samples), -1), _cosine)
VALUES = Measure(lambda batch, output: (), lambda *_: {})
"""For outputs whose meaning is not known. They have only their SNR."""
RANKS = Measure(lambda batch, scores: scores.flatten().tolist(), _ranking)
ENTITIES = Measure(_word_tags, _entity_f1)
ANSWERS = Measure(_answer, _answer_f1)
TEXTS = Measure(_decoded, _overlap, ("rapidfuzz", "sacrebleu"))
TRANSCRIPTS = Measure(_decoded, _word_errors, ("rapidfuzz",))
FRAMES = TRANSCRIPTS._replace(predict=lambda batch, logits: batch.loaded.preprocessor.batch_decode(logits.argmax(-1)))
