"""A template: the float GGUF file of a model that has no row, and where in the model its tensors are.

``prepare`` finds them once, and the plan keeps the match, since tuning changes the values that it rests on.
"""

import base64
import math
import os
import re
import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qatkit.plan import TEMPLATE_MATCH
from qatkit.run.engine import find_engine
from qatkit.support.errors import QuantizationError, warn
from qatkit.targets.decoders import LanguageModel, plain_path
from qatkit.targets.gguf.finding import find_origins
from qatkit.targets.gguf.header import FLOATS, Header, read_header
from qatkit.targets.gguf.origins import Layout, Origin, Part, block_of

_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_).*")
_LIKE, _SAME = 0.9, 1 - 2.0**-14  # The cosines between a weight and its fine-tuned self.
_SAMPLED_ROWS = 64


class Template(NamedTuple):
    """A file, and the match of its tensors with one model's.

    Attributes:
        digest: that of the file's header when the match was made.
        fixed: the paths of the model's parameters that the file can't be given new values of.
    """

    path: str
    digest: str
    layout: Layout
    fixed: frozenset[str]

    def header(self) -> Header:
        if (header := read_header(self.path)).digest != self.digest:
            raise QuantizationError(f"the template {self.path} has changed since prepare; put the earlier file back")
        return header

    def lets_train(self, name: str) -> bool:
        """Whether a change to a parameter, which may be an adapter's, reaches the file."""
        module, _, attribute = _ADAPTER.sub(".weight", name).rpartition(".")
        return f"{plain_path(module)}.{attribute}" not in self.fixed

    def as_request(self) -> dict[str, Any]:
        """Return its entries in ``Plan.request``."""
        origins = [
            [o.name, o.shape, o.width, o.change, [[part.path, _packed(part.rows), part.turned] for part in o.parts]]
            for o in self.layout.origins
        ]
        match = {"path": self.path, "origins": origins, "names": self.layout.names, "keys": self.layout.keys}
        return {"template": self.digest, TEMPLATE_MATCH: match | {"fixed": sorted(self.fixed)}}


def template_of(root: nn.Module) -> Template | None:
    """Return the template that a model was prepared with, if any."""
    engine = find_engine(root)
    if engine is None or (match := engine.plan.request.get(TEMPLATE_MATCH)) is None:
        return None
    origins = [
        Origin(name, tuple(shape), width, tuple(Part(p, _unpacked(rows), t) for p, rows, t in parts), change=change)
        for name, shape, width, change, parts in match["origins"]
    ]
    layout = Layout(origins, match["names"], match["keys"])
    return Template(match["path"], engine.plan.request["template"], layout, frozenset(match["fixed"]))


def _packed(rows: Tensor | None) -> str | None:
    """The steps from row to row repeat, and so take little room."""
    steps = None if rows is None else np.diff(rows.numpy(), prepend=0).astype("<i4").tobytes()
    return None if steps is None else base64.b64encode(zlib.compress(steps)).decode()


def _unpacked(text: str | None) -> Tensor | None:
    steps = None if text is None else np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i4")
    return None if steps is None else torch.from_numpy(steps.cumsum(dtype=np.int64))


def matched(path: str | os.PathLike[str], model: LanguageModel) -> Template:
    """Find a template's tensors in a model that still has its float weights. Raise if it is another model's."""
    header = read_header(path)
    parameters = {
        model.prefix + f"{plain_path(name.rpartition('.')[0])}.{name.rpartition('.')[2]}".removeprefix("."): parameter
        for name, parameter in model.module.named_parameters(remove_duplicate=False)
        if parameter.is_floating_point() and not _ADAPTER.search(name)
    }
    origins = find_origins(header, parameters)
    _check_same_model(header, model, origins, parameters)
    whole = _covered(origins, parameters)
    origins = [origin for origin in origins if any(id(parameters[part.path]) in whole for part in origin.parts)]
    fixed = frozenset(path for path, parameter in parameters.items() if id(parameter) not in whole)
    found = {origin.name for origin in origins}
    if missed := [
        e.name for e in header.entries.values() if e.name not in found and e.type != "F32" and len(e.shape) > 1
    ]:
        warn(
            f"these tensors of the template were not found in the model, and stay as they are: {', '.join(missed[:5])}"
            + f", and {len(missed) - 5} more" * (len(missed) > 5)
        )
    return Template(str(header.path), header.digest, Layout(origins, list(header.entries), header.keys), fixed)


def _covered(origins: list[Origin], parameters: dict[str, Tensor]) -> set[int]:
    """Return the ids of the parameters that may change, since the file has all their rows and can be given each anew.

    The converter may leave out an embedding's unused rows. Other missing rows may be there in another form.
    """
    rows, counts = defaultdict[int, list[Tensor | None]](list), dict[int, int]()
    for origin in origins:
        for part in origin.parts:
            rows[key := id(parameters[part.path])].append(part.rows)
            counts[key] = (
                0 if origin.kind in ("token_embd", "output") else parameters[part.path].numel() // origin.width
            )
    return {
        key
        for key, some in rows.items()
        if any(each is None for each in some) or len(torch.cat(some).unique()) >= counts[key]  # type: ignore[arg-type]
    }


def _check_same_model(
    header: Header, model: LanguageModel, origins: list[Origin], parameters: dict[str, Tensor]
) -> None:
    def other_model(reason: str) -> QuantizationError:
        return QuantizationError(f"the template {header.path} is of another model: {reason}; convert this very model")

    found, used = {origin.name for origin in origins}, {part.path for origin in origins for part in origin.parts}
    sizes = {name: math.prod(entry.shape) for name, entry in header.entries.items()}
    if (share := sum(sizes[name] for name in found) / max(sum(sizes.values()), 1)) < 0.5:
        raise other_model(f"only {share:.0%} of its weights are in this one")
    if (depth := header.keys["block_count"]) < model.config.num_hidden_layers:
        raise other_model(f"it has {depth} blocks, and this one {model.config.num_hidden_layers}")
    for entry in (e for e in header.entries.values() if e.name not in found and e.type in FLOATS and len(e.shape) > 1):
        theirs = header.values(entry).flatten(0, -2)[:_SAMPLED_ROWS].double().flatten()
        for path in (p for p in parameters if p not in used and block_of(p) == block_of(entry.name)):
            if parameters[path].shape == entry.shape and entry.name.endswith(".weight") and "norm" not in entry.name:
                ours = parameters[path].detach().flatten(0, -2)[:_SAMPLED_ROWS].cpu().double().flatten()
                if _LIKE < torch.cosine_similarity(ours, theirs, 0) < _SAME:
                    raise other_model(f"{entry.name} is close to {path}, but one of them has been trained further")
