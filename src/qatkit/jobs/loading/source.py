"""The files of a model or an adapter, in a folder or on the hub, and what to say when they can't be loaded."""

import contextlib
import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qatkit.support.errors import QuantizationError, causes, explained, first_line, import_extra


def import_quietly(name: str) -> Any:
    """Import timm, transformers or PEFT, with their own notes and bars off unless someone is watching."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    module = import_extra(name, "hub")
    if name == "transformers":
        module.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            module.logging.disable_progress_bar()
    return module


def could_be_on_hub(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


class _NamedError(QuantizationError):
    """Its message already says which source failed, and why."""


@dataclass(frozen=True)
class Source:
    """A folder, or a name on the hub.

    Attributes:
        revision: a branch, tag or commit on the hub.
        is_base: whether an adapter named it, and not the user.
    """

    name: str
    revision: str | None = None
    is_base: bool = False

    def fetch(self, *files: str) -> Path | None:
        """Return the first of these files that it has."""
        return next(filter(None, map(self._fetch, files)), None)

    def _fetch(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        with explained("it is no folder and no timm model, and Hugging Face did not give it", (OSError,)):
            found = import_quietly("transformers").utils.cached_file(
                self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        return found and Path(found)

    def settings(self, file: str) -> Any:
        """Return what a JSON file holds, which is nothing if there is no such file."""
        return json.loads(path.read_bytes()) if (path := self.fetch(file)) else {}

    @contextlib.contextmanager
    def named(self) -> Iterator[None]:
        """Raise every failure with this name, and the hub's refusals as what they are."""
        try:
            yield
        except Exception as error:
            if isinstance(error, _NamedError) and str(error).startswith(f"{self.name}: "):
                raise
            raise _NamedError(f"{'its base ' * self.is_base}{self.name}: {self._cause(error)}") from error

    def _cause(self, error: Exception) -> str:
        hub = None if isinstance(error, _NamedError) else sys.modules.get("huggingface_hub.errors")
        if hub and any(isinstance(cause, hub.GatedRepoError) for cause in causes(error)):
            return f"it is gated; accept its terms at https://huggingface.co/{self.name}, then run hf auth login"
        if hub and any(isinstance(cause, hub.RevisionNotFoundError) for cause in causes(error)):
            given = "the adapter's revision" if self.is_base else "--revision"
            return f"{given} {self.revision} is none of its branches, tags or commits"
        if isinstance(error, QuantizationError):
            return str(error)
        if "trust_remote_code" in str(error):  # transformers raises a plain ValueError.
            return "it comes with code of its own, which was not run; read it, then pass --trust-remote-code"
        words = first_line(error)
        if words.endswith(":"):  # PyTorch lists the tensors that are missing on the next lines.
            words = textwrap.shorten(str(error), 400, placeholder=" ...")
        return f"it could not be loaded ({words})"
