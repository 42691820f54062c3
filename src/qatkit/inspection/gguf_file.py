"""What a GGUF file holds, from qatkit or any other tool."""

import sys
from pathlib import Path
from typing import Any

from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.inspection.tensors import StoredTensor, by_type
from qatkit.support.errors import explained
from qatkit.targets.gguf.header import reader_of

_SIZES = ("context_length", "embedding_length", "block_count")
_NEVER_FALLBACKS = ("F32", "MXFP4")  # Routers, convolutions and kept experts have these types under every recipe.


class GgufFindings:
    """Reads the header alone.

    Attributes:
        facts: the file's name for the model, its architecture, recipe, sizes and tokenizer. What it lacks is None.
        risks: each with a ``kind``, a ``summary`` and ``advice``.
    """

    def __init__(self, path: Path) -> None:
        gguf, self.path, self.size = library(), path, path.stat().st_size
        with explained(f"{path} is not a GGUF file, or is cut short", advice="export or download it again"):
            reader = reader_of(gguf, path)

            def value(key: str) -> Any:
                return reader.fields[key].contents() if key in reader.fields else None

            architecture, tokens = value("general.architecture"), reader.fields.get("tokenizer.ggml.tokens")
            recipes = {int(kind): kind.name.removeprefix("MOSTLY_") for kind in gguf.LlamaFileType}
            self.facts: dict[str, Any] = {
                "name": value("general.name"),
                "architecture": architecture,
                "recipe": recipes.get(value("general.file_type")),
                **{key: value(f"{architecture}.{key}") for key in _SIZES},
                "tokenizer": value("tokenizer.ggml.model"),
                "pre_tokenizer": value("tokenizer.ggml.pre"),
                # A long array is left as its bytes: the type of its items in four, and then their count.
                "tokens": tokens and (len(tokens.data) or int.from_bytes(tokens.parts[-1][4:12], sys.byteorder)),
                "chat_template": "tokenizer.chat_template" in reader.fields,
            }
            self.tensors = [
                StoredTensor(t.name, t.tensor_type.name, t.shape[::-1].tolist(), int(t.n_elements), int(t.n_bytes))
                for t in reader.tensors
            ]
        self.risks = self._risks()

    def _risks(self) -> list[dict[str, str]]:
        facts, risks = self.facts, []
        if facts["tokenizer"] == "gpt2" and facts["pre_tokenizer"] in (None, "default"):
            summary = (
                "the file names no rule for splitting text, so llama.cpp may give other token ids than in training"
            )
            risks.append({"kind": "no_pre_tokenizer", "summary": summary, "advice": "convert the model again"})
        in_blocks = (t for t in self.tensors if t.name.startswith("blk.") and t.type not in _NEVER_FALLBACKS)
        loose = sum(t.parameters for t in in_blocks if len(t.shape) > 1 and t.shape[-1] % 256)
        if loose and any(mark in (facts["recipe"] or "") for mark in ("_K", "_XS")):
            summary = (
                f"{loose:,} weights lie in rows that are no multiple of 256, and so are not in the recipe's own type"
            )
            risks.append(
                {"kind": "fallback_types", "summary": summary, "advice": "for a smaller file use iq4_nl or q4_0"}
            )
        return risks

    def as_data(self) -> dict[str, Any]:
        tensors = [tensor._asdict() for tensor in self.tensors]
        head = {"file": str(self.path), "size": self.size, "format": "gguf", **self.facts}
        return head | {"types": by_type(self.tensors), "tensors": tensors, "risks": self.risks}
