"""What a finished run has to tell, for the summary and for ``--json``."""

from dataclasses import dataclass
from typing import Any

import qatkit
from qatkit.jobs.scoring.scorer import Score


@dataclass(frozen=True, kw_only=True)
class Results:
    """The outcome of ``qatkit quantize``.

    Attributes:
        kind: the name of the model's task.
        steps: those that were taken. A language model takes fewer than were asked for if its text runs out.
        scores: by stage, from "float" to the model that was written.
        samples: how many were scored.
        conditions: sentences that say on what data, and in what runtime, the scores were measured.
        ruined: why nobody would ship the file, and what to try, if its scores say so.
        why_slower: the likeliest cause and what to do, if the file is slower than the float one.
    """

    model: str
    kind: str
    recipe: str
    steps: int
    ranks: int
    device: str
    export: qatkit.ExportResult
    report: qatkit.Report | None
    scores: dict[str, Score]
    samples: int
    conditions: str
    ruined: str | None
    why_slower: str | None

    def as_data(self) -> dict[str, Any]:
        export = self.export
        return {
            "model": self.model,
            "kind": self.kind,
            "recipe": self.recipe,
            "target": export.target,
            "steps": self.steps,
            "ranks": self.ranks,
            "samples": self.samples,
            "output": str(export.path),
            "report": None if self.report is None else str(self.report.path),
            "verified": export.verified,
            "ruined": self.ruined,
            "integer_layers": export.integer_layers,
            "float_layers": export.float_layers,
            "scores": {name: score.as_data() for name, score in self.scores.items()},
            "why_slower": self.why_slower,
            "device": self.device,
            "runtime": export.runtime,
            "read_back": export.read_back,
            "stand_in": export.stand_in,
        }
