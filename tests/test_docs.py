"""The manual's Python blocks run as they are written, each page's in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)
    written = re.findall(r'"(\w+\.onnx)"', "".join(BLOCKS[page]))
    assert all((tmp_path / name).stat().st_size for name in written)
