"""The kinds of model that the command takes: how each is loaded, fed and scored."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from qatkit.jobs.tasks import boxes, measures
from qatkit.jobs.tasks.measures import Measure


class Task(NamedTuple):
    """One kind.

    Attributes:
        classes: matches the names of its classes in transformers.
        auto: the class that loads them, after "AutoModel".
        reads: what its data is.
        measure: from its outputs to its scores.
        outputs: the names of those, if the first is not all.
        text_columns: the usual names of its texts, alone or in pairs, if they are not a classifier's.
        label_columns: likewise, of the column to score by.
        pairs: whether two texts go to the tokenizer as a pair. Otherwise they are joined.
        generates: whether it is an encoder-decoder that writes its answer token by token.
        batch: the default size of a batch, and ``scored`` how many samples are scored.
    """

    name: str
    classes: str
    auto: str
    reads: Literal["images", "sounds", "arrays", "texts", "passages", "tags"]
    measure: Measure
    outputs: tuple[str, ...] = ()
    text_columns: Sequence[Sequence[str]] = ()
    label_columns: Sequence[str] = ()
    pairs: bool = False
    generates: bool = False
    batch: int = 16
    scored: int = 1000

    @property
    def fits_phones(self) -> bool:
        """Whether one call with inputs of one shape gives its answer."""
        return not self.generates and self.reads != "passages"


_NO_CLASS = "(?!)"
_DOCUMENTS = ("passage", "document", "doc", "text", "context", "answer", "sentence")
_LARGE: dict[str, Any] = {"batch": 4, "scored": 200}
_ROWS = (
    Task(
        "image classifier", "ForImageClassification(WithTeacher)?$", "ForImageClassification", "images",
        measures.CLASSES,
    ),
    Task(
        "image embedder", "(Model(WithProjection)?|ForMaskedImageModeling|ForPreTraining)$", "", "images",
        measures.EMBEDDINGS,
    ),
    Task(
        "detector", "ForObjectDetection$", "ForObjectDetection", "images", boxes.QUERIES,
        outputs=("logits", "pred_boxes"), batch=2, scored=100,
    ),
    Task(
        "audio classifier", "For(Audio|Sequence)Classification$", "ForAudioClassification", "sounds", measures.CLASSES,
        batch=8, scored=500,
    ),
    Task("array classifier", _NO_CLASS, "", "arrays", measures.CLASSES),
    Task(
        "text classifier", "ForSequenceClassification$", "ForSequenceClassification", "texts", measures.CLASSES,
        pairs=True,
    ),
    Task(
        "reranker", _NO_CLASS, "ForSequenceClassification", "texts", measures.RANKS, pairs=True,
        text_columns=[(query, document) for query in ("query", "question") for document in _DOCUMENTS],
        label_columns=("relevance", "relevant", "isselected", "score"),
    ),
    Task(
        "token classifier", "ForTokenClassification$", "ForTokenClassification", "tags", measures.ENTITIES,
        text_columns=[("token",), ("word",)], label_columns=("nertag", "tag", "ner", "postag"),
    ),
    Task(
        "question answerer", "ForQuestionAnswering$", "ForQuestionAnswering", "texts", measures.ANSWERS, pairs=True,
        outputs=("start_logits", "end_logits"), batch=8, scored=500, label_columns=("answer", "answertext"),
        text_columns=[("question", context) for context in ("context", "passage", "paragraph", "text")],
    ),
    Task("language model", "(ForCausalLM|LMHeadModel)$", "ForCausalLM", "passages", measures.NEXT_TOKENS, **_LARGE),
    Task(
        "speech recognizer", "^(Whisper|Speech2Text|Moonshine)ForConditionalGeneration$", "ForSpeechSeq2Seq", "sounds",
        measures.TRANSCRIPTS, generates=True, **_LARGE,
    ),
    Task("CTC speech recognizer", "ForCTC$", "ForCTC", "sounds", measures.FRAMES, **_LARGE),
    Task(
        "sequence-to-sequence model", "(ForConditionalGeneration|MarianMTModel)$", "ForSeq2SeqLM", "texts",
        measures.TEXTS, generates=True, **_LARGE,
        text_columns=[(name,) for name in ("source", "src", "input", "inputtext", "article", "document", "dialogue")],
        label_columns=("target", "tgt", "targettext", "output", "summary", "highlight", "translation", "reference"),
    ),
    Task(
        "sentence encoder", "(Model|ForMaskedLM|ForPreTraining)$", "", "texts", measures.EMBEDDINGS,
        outputs=("sentence_embedding",),
    ),
)  # fmt: skip
TASKS = {task.name: task for task in _ROWS}
_BY_INPUT = ("image embedder", "sentence encoder", "audio classifier", "text classifier")


def has_towers(config: Any) -> bool:
    """Whether a config is a decoder's with others around it, as for a vision tower."""
    return not config.is_encoder_decoder and config.get_text_config(decoder=True) is not config


def _input_of(config: Any) -> str:
    """Return what a model's backbone reads. Of CLIP's two towers, that for images counts."""
    if any(hasattr(config, key) for key in ("classifier_proj_size", "num_mel_bins")):
        return "sounds"
    if hasattr(config, "vision_config"):
        return "images" if re.search("clip|siglip|align", config.model_type) else "texts"
    is_for_images = any(hasattr(config, key) for key in ("num_channels", "image_size", "do_pooling"))
    return "images" if is_for_images and not hasattr(config, "max_position_embeddings") else "texts"


def task_of(class_name: str, config: Any) -> Task | None:
    """Return what a model of transformers is."""
    takes = _input_of(config)
    # The same ending of a name serves models of several inputs, as in BertModel, ViTModel and HubertModel.
    fitting = (task for task in _ROWS if task.name not in _BY_INPUT or task.reads == takes)
    task = next((task for task in fitting if re.search(task.classes, class_name)), None)
    if task is TASKS["detector"] and hasattr(config, "text_config"):  # It looks for what a text describes.
        return None
    if task is TASKS["sequence-to-sequence model"] and has_towers(config):
        return TASKS["language model"]
    return TASKS["reranker"] if task is TASKS["text classifier"] and getattr(config, "num_labels", 0) == 1 else task
