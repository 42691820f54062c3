"""The manual's code runs as it is written, and its links, paths and tables agree with the source.

Each page runs in an empty folder, in order. A hub name is also a valid relative path, so a tiny model is saved under
that name, and the page's code finds it without a download. Commands only get options that shorten them.
"""

import ast
import contextlib
import functools
import inspect
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import qatkit
from qatkit.cli import main
from qatkit.deploy.runtimes import llama_cpp
from qatkit.jobs.tasks import TASKS
from qatkit.targets import TARGETS
from qatkit.tuning.training.effort import EFFORTS
from tests import language_models, model_table
from tests.deploy import test_projector
from tests.jobs import samples
from tests.support import torchrun

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
ONE_STEP, FEW_SAMPLES = ["--steps", "1"], ["--eval-samples", "4"]


class Step(NamedTuple):
    """A block of Python or TOML, or one line of a shell block."""

    page: str
    language: str
    code: str

    @property
    def words(self):
        return shlex.split(self.code, comments=True)


def steps_of(page, text):
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            yield from (step for line in block.splitlines() if (step := Step(page, language, line)).words)
        elif language not in ("", "text"):  # Those are diagrams.
            yield Step(page, language, block)


STEPS = [step for page, text in PAGES.items() for step in steps_of(page.name, text)]


# The models and the data that stand in for those that the pages name.


def tiny_llama(folder):
    for part in language_models.build():
        part.save_pretrained(folder)


def tiny_resnet(folder):
    import timm

    sizes = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "zero_init_last": False}
    model = timm.create_model("resnet18", num_classes=3, **sizes)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(model, folder, model_args=sizes, safe_serialization=True)


def lines(path):
    path.write_text("\n".join(samples.sentences()))


def labelled_sentences(path):
    path.write_text("sentence\tlabel\n" + "".join(f"{text}\t{int('good' in text)}\n" for text in samples.sentences()))


def quantized_file(path):
    x = torch.randn(4, 8)
    qatkit.calibrate(model := qatkit.prepare(torch.nn.Linear(8, 2), x), [x])
    qatkit.export(model, x, path, verify=False)


STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_llama,
    "HuggingFaceTB/SmolVLM-256M-Instruct": functools.partial(test_projector.saved, "idefics3"),
    "timm/resnet18.a1_in1k": tiny_resnet,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": samples.text_classifier,
    "distilbert/distilgpt2": samples.language_model,
    "sentence-transformers/all-MiniLM-L6-v2": samples.sentence_encoder,
    "openai/whisper-tiny": samples.whisper,
    "net.py": lambda path: path.write_text(samples.NETWORK),
    "photos/": samples.photos,
    "recordings/": samples.recordings,
    "train.tsv": labelled_sentences,
    "dev.tsv": labelled_sentences,
    "book.txt": lines,
    "sentences.txt": lines,
    "quantized.onnx": quantized_file,
}


def provide_stand_ins(step):
    for name, make in STAND_INS.items():
        if name in step.code and step.page != "tutorial.md" and not Path(name).exists():  # The tutorial makes its own.
            Path(name).parent.mkdir(exist_ok=True)
            make(Path(name))


# The programs that shell blocks run.


def run_qatkit(step):
    arguments = step.words[1:]
    is_stand_in = arguments[0] == "quantize" and step.page != "tutorial.md"
    if is_stand_in:
        arguments += FEW_SAMPLES if "--steps 0" in step.code else [*FEW_SAMPLES, *ONE_STEP]
    if arguments[0] == "compare" and not llama_cpp.installed("perplexity"):
        pytest.skip("llama.cpp is not on PATH")
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    # With random weights, near ties flip, so such a model may count as ruined. Its file is verified all the same.
    assert stopped.value.code in ((0, 3) if is_stand_in else (0,)), step.code
    assert "-o" not in arguments or Path(arguments[arguments.index("-o") + 1]).exists() != ("--dry-run" in arguments)


def run_torchrun(step):
    _, option, ranks, *arguments = step.words
    assert option == "--nproc-per-node"
    output = Path(arguments[arguments.index("-o") + 1])
    output.unlink(missing_ok=True)
    # The launcher starts in the repository's root.
    arguments = [Path(word).absolute() if re.search("[./]", word) else word for word in arguments]
    done = torchrun(int(ranks), *arguments, *FEW_SAMPLES, *ONE_STEP)
    assert done.returncode == 0 and output.exists(), done.stderr


def run_installed(words, env=None):
    """Run another project's program. Where it is not installed, the rest of the page is skipped."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not (program := shutil.which(words[0], path=folders)):
        pytest.skip(f"{words[0]} is not on PATH")
    done = subprocess.run([program, *words[1:]], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]


def run_ollama(step):
    """Run the command against a server of its own, on loopback, whose models are kept in the test's folder."""
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    home = Path("ollama").absolute()
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{address[1]}", "OLLAMA_MODELS": str(home / "models")}
    env |= {"OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    home.mkdir()
    with subprocess.Popen(["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError), socket.create_connection(address):
                    break
                time.sleep(0.1)
            run_installed(step.words, env)
        finally:
            server.terminate()


def run_llama_cli(step):
    """Chat for one short turn. The grammar keeps a random model from writing invalid UTF-8, which stops the program."""
    one_turn = ["--single-turn", "--prompt", "Hello", "--n-predict", "4", "--grammar", "root ::= [a-z]+"]
    run_installed([*step.words, "--offline", "--threads", "1", *one_turn])


PROGRAMS = {
    "qatkit": run_qatkit,
    "torchrun": run_torchrun,
    "llama-cli": run_llama_cli,
    "ollama": run_ollama,
    "vela": lambda step: run_installed(step.words),
}


def suite_of(step):
    """Return the mark of the test that runs a step, or None if the step is only checked."""
    if step.language == "sh" and (step.words[0] not in PROGRAMS or step.words[:2] == ["qatkit", "demo"]):
        return None
    if step.page in ("phones.md", "devices.md"):
        return "phones"
    is_long_command = step.language == "sh" and step.page not in ("tutorial.md", "inspect.md")
    return "slow" if is_long_command or step.page in ("compare.md", "llama-cpp.md", "mlx.md", "serving.md") else "quick"


SUITES = dict.fromkeys((step.page, suite) for step in STEPS if (suite := suite_of(step)))


@pytest.mark.parametrize(
    ("page", "suite"),
    [
        pytest.param(page, suite, marks=[] if suite == "quick" else getattr(pytest.mark, suite))
        for page, suite in SUITES
    ],
)
def test_code_blocks_run(page, suite, tmp_path, monkeypatch):
    if suite == "phones":
        pytest.importorskip("litert_torch")
        pytest.importorskip("executorch.runtime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(EFFORTS, "standard", EFFORTS["standard"]._replace(tokens=2048))
    monkeypatch.setattr(qatkit, "generate_batches", functools.partial(qatkit.generate_batches, tokens=256))
    monkeypatch.setattr(qatkit, "finetune", functools.partial(qatkit.finetune, steps=2))  # Unless the page says.
    names = {"__name__": "manual"}
    steps = [step for step in STEPS if (step.page, suite_of(step)) == (page, suite)]
    # Other projects' programs come last, so that their absence skips nothing else.
    for step in sorted(steps, key=lambda step: step.code.startswith(("llama-cli", "ollama", "vela"))):
        provide_stand_ins(step)
        if step.language == "sh":
            PROGRAMS[step.words[0]](step)
        elif step.language == "toml":
            (path := Path(step.code.splitlines()[0].removeprefix("# "))).write_text(step.code)
            qatkit.Recipe.load(path)
        else:
            assert step.language == "python", "no test runs a block in this language"
            exec(compile(step.code, page, "exec"), names)
            assert all(
                Path(name).stat().st_size for name in re.findall(r'"(\w+\.(?:onnx|gguf|pte|tflite))"', step.code)
            )


def options_of(script):
    """Return the options that a benchmark declares. It is not imported, since that needs the libraries it compares."""
    calls = [node for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))) if isinstance(node, ast.Call)]
    declared = [call for call in calls if getattr(call.func, "attr", "") == "add_argument"]
    return {word.value for call in declared for word in call.args if isinstance(word, ast.Constant)}


def check_command(words):
    match words:
        case ["pip", "install", "--group", group]:
            assert group in PROJECT["dependency-groups"]
        case ["pip", "install", extras] if extras.startswith(".["):
            assert set(extras[2:-1].split(",")) <= PROJECT["project"]["optional-dependencies"].keys()
        case ["make", goal]:
            assert re.search(rf"^{goal}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case [python, "-m", module, *arguments] if python.endswith("python"):
            check_command([python, module.replace(".", "/") + ".py", *arguments])
        case [python, script, *arguments] if python.endswith("python"):
            assert {word for word in arguments if word.startswith("--")} <= options_of(ROOT / script), words
        case _:
            assert words == ["qatkit", "demo"], f"no test covers {words}"  # tests/cli/test_demo.py runs the demo.


def test_commands_that_install_or_benchmark_name_what_exists():
    in_blocks = [step.words for step in STEPS if not suite_of(step)]
    in_prose = re.findall(r"`(python -m benchmarks[^`]*|make [\w-]+|pip install '\.[^`]*)`", "\n".join(PAGES.values()))
    assert len(in_blocks) > 10 and in_prose
    for words in [*in_blocks, *map(shlex.split, in_prose)]:
        check_command(words)


def table_under(page, heading):
    """Return the rows of the first table under a heading, each by the names of the columns."""
    text = PAGES[ROOT / "docs" / page].split(f"# {heading}\n")[1]
    found = re.search(r"(^\|.*\n)+", text, re.MULTILINE).group().splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in found)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_the_table_of_language_models_is_that_of_the_targets():
    assert PAGES[model_table.PAGE] == model_table.current_page(), "run python -m tests.model_table"


def test_the_table_of_models_has_each_target_and_each_kind_of_model():
    heading = "Which models go to which targets"
    legend = PAGES[ROOT / "docs/models.md"].split(heading)[1].split("|")[0]
    onnx, phones = (set(re.findall(r"`([\w-]+)`", part)) for part in legend.split('"phones"'))
    traced = {name for name, target in TARGETS.items() if not target.is_for_language_models}
    assert TARGETS.keys() - traced == set(model_table.RUNTIMES)
    assert phones == {name for name in traced if TARGETS[name].static_shapes} and onnx == traced - phones

    rows = table_under("models.md", heading)
    by_kind = {kind.removeprefix("any other "): row for row in rows for kind in row["model"].split(", ")}
    for name, task in TASKS.items():
        assert by_kind[name]["phones"] == ("yes" if task.fits_phones else "Python"), name
        assert by_kind[name]["ONNX"].startswith("yes") and ("folder" in by_kind[name]["ONNX"]) == task.generates, name


def test_the_table_of_targets_has_each_target_with_its_suffix():
    files = {re.match(r"\[`(.*?)`", row["target"])[1]: row["file"] for row in table_under("targets.md", "Targets")}
    assert files == {name: f"`{target.suffix}`" if target.suffix else "a folder" for name, target in TARGETS.items()}


def test_the_table_of_calls_has_each_function_with_its_parameters():
    calls = " ".join(row["call"] for row in table_under("api.md", "Calls"))
    signatures = dict(re.findall(r"`(?:with )?(\w+)(\(.*?\)):?`", calls))
    assert signatures.keys() == {name for name in qatkit.__all__ if inspect.isfunction(getattr(qatkit, name))}
    for name, signature in signatures.items():
        documented, real = (
            [(each.kind, each.default) for each in inspect.signature(function).parameters.values()]
            for function in (eval(f"lambda {signature[1:-1]}: None"), getattr(qatkit, name))
        )
        assert documented == real, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_in_the_repository_exist(page):
    """A path may leave out its first folders, as ``cpu/loops.py`` does."""
    tops = ("src", "tests", "benchmarks", "examples")
    known = [path.as_posix() for top in tops for path in (ROOT / top).rglob("*") if "__pycache__" not in path.parts]
    folders = {*tops, *(path.name for path in (ROOT / "src/qatkit").iterdir())}
    words = " ".join(re.findall(r"`([^`\n]+)`", PAGES[page])).split()
    paths = [word.rstrip("/") for word in words if re.fullmatch(r"[\w./-]+", word) and word not in STAND_INS]
    paths = [path for path in paths if path.endswith(".py") or ("/" in path and path.split("/")[0] in folders)]
    assert [path for path in paths if not any(each.endswith(f"/{path}") for each in known)] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, (file, anchor)


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[ROOT / "README.md"]))
    assert linked == {page.name for page in PAGES} - {"README.md"}
