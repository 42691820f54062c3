"""The files to compare: which runtime takes each, and whether it is of this model at all."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.deploy.runtimes.gguf_files import GgufFile, parts_of
from qatkit.deploy.runtimes.runtime import LanguageRuntime, LanguageSession, runtime_of
from qatkit.deploy.verify.tokens import PROSE
from qatkit.jobs.loading.source import Source
from qatkit.support.errors import QuantizationError, explained, warn
from qatkit.targets import TARGETS
from qatkit.targets.genai import GENAI
from qatkit.targets.llama_cpp import LLAMA_CPP
from qatkit.targets.mlx import MLX
from qatkit.targets.vllm import VLLM

_WEIGHTS = ("*.safetensors", "*.onnx*")
_OTHER_TOKENS = 0.001  # Converters spell a few tokens in their own ways.
_PROBED_TOKENS, _LEAST_CORRELATION = 64, 0.5
_TRIED_TOKENS, _TIMED_TOKENS = 8, 64
_OPENING_TOKENS = 4  # Runtimes differ in what they put before a text.
_ADVICE = "give the model that it was made from"


class QuantizedFile:
    """A GGUF file or a folder. Making one reads only headers, and raises if its runtime is not installed.

    Attributes:
        size: the bytes of all parts of a file, or of a folder's weights.
        speeds: in tokens a second, one for each time that it was timed.
        tokens: by id, the texts of its vocabulary, if it has one.
        sizes: by their names in transformers, those of the model that it knows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.speeds: list[float] = []
        self.gguf: GgufFile | None = None
        if not path.exists():
            raise QuantizationError(f"there is no file or folder {path}")
        with self.named():
            self.target, parts = self._read_folder() if path.is_dir() else self._read_gguf()
            self.size = sum(part.stat().st_size for part in parts)
            runtime = runtime_of(TARGETS[self.target])
            assert isinstance(runtime, LanguageRuntime)
            runtime.require()
            self.runtime = runtime
            if missing := (self.session() if self.gguf else runtime).missing_programs():
                raise QuantizationError(f"it can't run here: {missing}")

    def _read_gguf(self) -> tuple[str, list[Path]]:
        self.gguf = file = GgufFile(self.path)
        self.tokens = dict(enumerate(file.tokens()))
        blocks = (file.setting("block_count") or 0) - (file.setting("nextn_predict_layers") or 0)
        self.sizes = {"hidden_size": file.setting("embedding_length"), "num_hidden_layers": blocks}
        return LLAMA_CPP, file.parts

    def _read_folder(self) -> tuple[str, list[Path]]:
        settings = Source(str(self.path)).settings
        config, genai = settings("config.json"), settings("genai_config.json")
        is_compressed = (config.get("quantization_config") or {}).get("quant_method") == "compressed-tensors"
        if not (target := GENAI if genai else VLLM if is_compressed else MLX if "quantization" in config else None):
            raise QuantizationError(
                f"it is no quantized folder for {VLLM}, {MLX} or {GENAI}; name GGUF files one by one"
            )
        vocabulary = settings("tokenizer.json").get("model", {}).get("vocab", {})
        ids = vocabulary if isinstance(vocabulary, dict) else {text: i for i, (text, _) in enumerate(vocabulary)}
        self.tokens = {index: text for text, index in ids.items()}
        stored = genai["model"]["decoder"] if genai else config.get("text_config", config)
        self.sizes = {name: stored.get(name) for name in ("hidden_size", "num_hidden_layers")}
        return target, [file for pattern in _WEIGHTS for file in self.path.glob(pattern)]

    @contextlib.contextmanager
    def named(self) -> Iterator[None]:
        """Raise every failure with the file's name."""
        try:
            with explained("it could not be read or run"):
                yield
        except QuantizationError as error:
            raise QuantizationError(f"{self.path}: {error}") from error

    def session(self, tokenizer: Any = None) -> LanguageSession:
        return self.runtime.session(self.path.absolute(), tokenizer)

    def require_of(self, model: Any, tokenizer: Any) -> None:
        """Raise if its sizes, its vocabulary or its embedding are another model's."""
        config, table = model.config.get_text_config(), model.get_input_embeddings().weight.detach()
        for name, size in self.sizes.items():
            if size and size != (own := getattr(config, name, size)):
                raise QuantizationError(f"it has {name} {size}, and the model {own}; {_ADVICE}")
        if tokenizer is not None and self.tokens:
            added = {*tokenizer.get_added_vocab().values()}
            known = {i: text for text, i in tokenizer.get_vocab().items() if i not in added and i < len(table)}
            other = [i for i, text in known.items() if _plain(text) != _plain(self.tokens.get(i, ""))]
            if len(other) > _OTHER_TOKENS * len(known):
                raise QuantizationError(
                    f"it has another vocabulary: {len(other):,} of {len(known):,} tokens differ, and the model's "
                    f"{known[min(other)]!r} is {self.tokens.get(min(other))!r} there; {_ADVICE}"
                )
        if self.gguf is not None and not table.is_meta:
            count = min(len(self.tokens), len(table))
            ids = list(range(0, count, max(1, count // _PROBED_TOKENS)))
            found = self.gguf.embeddings(ids)
            if found is not None and _likeness(table[ids], found) < _LEAST_CORRELATION:
                raise QuantizationError(f"its token embedding has nothing in common with the model's; {_ADVICE}")

    def try_out(self, rows: list[Tensor], tokenizer: Any) -> None:
        """Time it as it is, and so find out whether it runs, and whether it has all tokens of the rows."""
        session, width = self.session(tokenizer), len(self.tokens)
        if self.gguf is None:
            width = session.logits(torch.zeros(1, min(_TRIED_TOKENS, len(rows[0]) - 1), dtype=torch.int64)).shape[-1]
        elif tokenizer is not None and (found := session.token_ids(PROSE, add_special_tokens=True)):
            wanted = session.expected_ids(PROSE, add_special_tokens=True)[_OPENING_TOKENS:]
            if found[-len(wanted) :] != wanted:
                warn(f"{self.path} splits text otherwise than the model's tokenizer, which its scores do not show")
        if (last := max(int(row.max()) for row in rows)) >= width:
            raise QuantizationError(f"it has {width:,} tokens, and the text has the id {last}; {_ADVICE}")
        del session  # The timing loads it again.
        self.time(rows)

    def time(self, rows: list[Tensor]) -> None:
        """Add one measurement to ``speeds``, if this machine can take one."""
        count = min(_TIMED_TOKENS, max(map(len, rows)) // 2)
        if speed := self.runtime.tokens_per_second(self.path.absolute(), count):
            self.speeds.append(speed)


def quantized_files(paths: list[Path]) -> list[QuantizedFile]:
    """The parts of a split file count as one, since a shell's pattern names them all."""
    firsts = (parts_of(path)[0] if path.is_file() and parts_of(path)[0].exists() else path for path in paths)
    return [QuantizedFile(path) for path in dict.fromkeys(firsts)]


def _plain(token: str) -> str:
    return token.replace("▁", " ")


def _likeness(ours: Tensor, theirs: Tensor) -> float:
    """Return how the cosines between rows correlate in two matrices. A rotation of the model changes none of them."""
    units = [F.normalize(rows.float().cpu(), dim=1) for rows in (ours, theirs)]
    pairs = tuple(torch.triu_indices(len(ours), len(ours), 1, device="cpu"))
    return float(torch.corrcoef(torch.stack([(rows @ rows.T)[pairs] for rows in units]))[0, 1])
