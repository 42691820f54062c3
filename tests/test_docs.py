"""The manual's code runs as it is written, each page's in order."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from qatkit.cli import app, main

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {page.name: re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}


def commands(block):
    return [shlex.split(line, comments=True) for line in re.findall(r"^(?:torchrun .* )?qatkit (.*)", block, re.M)]


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if "python" in dict(blocks)])
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "manual"}
    for language, block in BLOCKS[page]:
        if language == "python":
            exec(compile(block, page, "exec"), names)
            assert all((tmp_path / name).stat().st_size for name in re.findall(r'"(\w+\.onnx)"', block))
        for arguments in commands(block) if page == "tutorial.md" else ():
            with pytest.raises(SystemExit, match=r"^0$"):
                main(arguments)


def test_commands_that_need_downloads_have_real_options():
    found = [arguments for blocks in BLOCKS.values() for _, block in blocks for arguments in commands(block)]
    assert len(found) > 5
    for name, *arguments in found:
        typer.main.get_command(app.app).commands[name].make_context(name, arguments)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
