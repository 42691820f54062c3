"""Where a model came from, and under which licence, in words that can be published."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from qatkit.models.pretrained import repository_file, source_revision

HUB = "https://huggingface.co"
LICENSE_KEYS = ("license", "license_name", "license_link")
_COMMIT = re.compile("[0-9a-f]{40}")
_IN_CACHE = re.compile(rf"/models--([\w.-]+)/snapshots/({_COMMIT.pattern})/[^/]+$")
_LONGEST_VALUE = 500


class Provenance(NamedTuple):
    """A model or an adapter.

    Attributes:
        name: its name on the hub, or else the last part of its folder's path.
        commit: on the hub; None for any other model.
        license: what its card, or else its config, has of ``LICENSE_KEYS``. It is empty if the licence is not known.
    """

    name: str
    commit: str | None
    license: dict[str, str]

    @property
    def url(self) -> str | None:
        return f"{HUB}/{self.name}" if self.commit else None


def last_name(path: str | Path) -> str:
    """Return the name of a file or folder, without where it lies. A home folder would give its user's name away."""
    name = Path(path).name if Path(path).name not in ("", "..") else Path(path).resolve().name
    return name if name and os.path.realpath(path) != os.path.realpath(os.path.expanduser("~")) else "home"


def provenance(name: str, revision: str | None = None, *, downloads: bool = False) -> Provenance:
    """Read it from a folder or from the hub's cache. With ``downloads``, a card that the cache lacks is fetched."""
    from huggingface_hub.repocard import metadata_load

    configs = ("config.json", "adapter_config.json")
    config = next(
        filter(None, (repository_file(name, f, revision=revision, local_files_only=True) for f in configs)), ""
    )
    if cached := _IN_CACHE.search(Path(config).as_posix()):
        shown, commit = cached[1].replace("--", "/"), cached[2]
    elif _COMMIT.fullmatch(revision or "") and not Path(name).exists():  # It was loaded from another cache.
        shown, commit = name, revision
    else:
        shown, commit = last_name(name), None
    card: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # A card that can't be read names no licence.
        path = repository_file(name, "README.md", revision=commit, local_files_only=not (downloads and commit))
        card = (path and metadata_load(path)) or {}
        card = card if "license" in card else json.loads(Path(config).read_bytes())
    license = {key: text for key in LICENSE_KEYS if (text := _as_text(card.get(key)))}
    if commit and (link := license.get("license_link")) and "://" not in link:  # It names a file beside the card.
        license["license_link"] = f"{HUB}/{shown}/blob/{commit}/{link.removeprefix('./')}"
    return Provenance(shown, commit, license)


def provenance_of(model: Any) -> list[Provenance]:
    """Return that of a model of transformers, as far as this machine knows it. One that has no name has none."""
    name = model.config.name_or_path
    return [provenance(name, **source_revision(model.config))] if name else []


def _as_text(value: Any) -> str:
    """Some cards list several licences."""
    parts = value if isinstance(value, list) else [value]
    text = ", ".join(parts) if all(isinstance(part, str) for part in parts) else ""
    return text.strip() if len(ascii(text)) <= _LONGEST_VALUE else ""
