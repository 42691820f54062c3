"""The manual's table of language models. ``python -m tests.model_table`` writes it again from the targets' lists."""

import re
from pathlib import Path

from qatkit.targets import TARGETS
from qatkit.targets.architectures import ARCHITECTURES

PAGE = Path(__file__).parents[1] / "docs/models.md"
RUNTIMES = sorted(name for name, target in TARGETS.items() if target.architectures)
_TABLE = re.compile(r"^\| `model_type` \|.*\n(\|.*\n)*", re.MULTILINE)


def _cell(model_type, runtime):
    if model_type not in TARGETS[runtime].architectures:
        return "with a template" if runtime == "llama.cpp" else "no"
    if runtime != "llama.cpp":
        return "yes"
    ropes = ", ".join(f"`{kind}`" for kind in ARCHITECTURES[model_type].ropes if kind != "default")
    return f"yes, with {ropes}" if ropes else "yes"


def table():
    """Types that have the same cells share a row."""
    rows = {}
    for model_type in sorted({each for runtime in RUNTIMES for each in TARGETS[runtime].architectures}):
        rows.setdefault(tuple(_cell(model_type, runtime) for runtime in RUNTIMES), []).append(f"`{model_type}`")
    lines = [("`model_type`", *RUNTIMES), ("---",) * (1 + len(RUNTIMES))]
    lines += [(", ".join(types), *cells) for cells, types in sorted(rows.items(), reverse=True)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def current_page():
    return _TABLE.sub(lambda _: table(), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
