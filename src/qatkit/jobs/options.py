"""What the user asked ``qatkit quantize`` for."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's arguments as they were given. None leaves the choice to the library.

    Attributes:
        output: a name that ends in a slash is a folder's. Only a string can say that, since ``Path`` drops the slash.
        recipe: one, or several with commas between them, and ``size`` likewise. ``Settings`` has only one.
    """

    model: str
    output: str | Path
    data: Path | None = None
    eval: Path | None = None
    recipe: str | None = None
    size: str | None = None
    max_loss: float | None = None
    target: str | None = None
    template: Path | None = None
    layout: str | None = None
    input_type: str | None = None
    steps: int | None = None
    effort: str | None = None
    minutes: float | None = None
    max_memory: str | None = None
    dry_run: bool = False
    report: Path | None = None
    resume: bool = False
    batch_size: int | None = None
    max_length: int | None = None
    eval_samples: int | None = None
    text_column: list[str] | None = None
    label_column: str | None = None
    encoding: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    revision: str | None = None
