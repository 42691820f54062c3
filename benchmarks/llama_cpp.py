"""GGUF files from ``qatkit quantize``, which gets no data, beside ``llama-quantize`` with an importance matrix.

``qatkit.compare`` scores them on four kinds of text: WikiText-2's test set, Python's standard library, the German
quotations of Debian's fortunes-de, and chats that a language model wrote for this benchmark.

llama.cpp's programs have to be on PATH. The results collect in OUTPUT/gguf.json, and each model's folder gets the plot,
gguf.png. What llama.cpp has made there before is used again, and so are the scores of an unchanged file. Linux only.
"""

import argparse
import dataclasses
import json
import pickle
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import qatkit
from benchmarks import watching


class Run(NamedTuple):
    """What is measured for one model. ``dtype`` is that of the float file."""

    recipes: Sequence[str] = ("q4_k_m",)
    dtype: str = "float32"


RUNS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Run(["q4_0", "iq4_nl"]),
    "openai-community/gpt2": Run(["q4_k_m", "q3_k_m", "q2_k"]),
    "ibm-granite/granite-3.1-1b-a400m-instruct": Run(),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Run(dtype="bfloat16"),
}
TEXTS = {"prose": ".txt", "code": ".jsonl", "german": ".txt", "chats": ".jsonl"}
CONTEXT, LENGTHS, ROWS, CALIBRATION_CHUNKS, THREADS = 512, (512, 2048), 12, 16, 2
RIVAL = "llama-quantize"


def llama(program: str, *arguments: object) -> None:
    subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True)


def write_float(name: str, dtype: str, path: Path) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    example = {"input_ids": torch.zeros(1, 8, dtype=torch.long)}
    for quantizer in qatkit.quantizers(qatkit.prepare(model, example, "q8_0")).values():
        quantizer.enabled = False
    qatkit.export(model, example, path, verify=False)


def write_text(args: argparse.Namespace, path: Path) -> None:
    """Write the one of ``TEXTS`` that the path names. Code goes into JSON, where it keeps its empty lines."""
    if path.stem == "code":
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        path.write_text("".join(json.dumps({"text": file.read_text(encoding="utf-8")}) + "\n" for file in sources))
    elif path.stem == "german":
        path.write_bytes((args.fortunes / "zitate").read_bytes().replace(b"\n%\n", b"\n"))
    else:
        chats = Path(__file__).with_name("model_written_chats.jsonl")
        shutil.copyfile(chats if path.stem == "chats" else args.wikitext / "test.txt", path)


def written(path: Path, write: Callable[[Path], object]) -> object:
    """Write a file in a folder of its own and move it to ``path``, so that half of one is never taken for a result."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        result = write(staged := Path(folder, path.name))
        staged.replace(path)
    return result


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        written(path, write)
    return path


class Bench:
    """One model's reference files, and its quantized ones.

    A row of the results is known by its model, recipe, tool and setting.
    """

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self.args, self.run = name, args, RUNS.get(name, Run())
        self.folder, self.results = args.output / Path(name).name, args.output / "gguf.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.texts = [kept(args.output / f"{text}{TEXTS[text]}", partial(write_text, args)) for text in args.texts]

    def float_file(self) -> Path:
        return kept(self.folder / "float.gguf", partial(write_float, self.name, self.run.dtype))

    def rows(self) -> list[dict]:
        return json.loads(self.results.read_text()) if self.results.exists() else []

    def record(self, row: dict) -> dict:
        self.results.write_text(json.dumps([*(old for old in self.rows() if _key(old) != _key(row)), row], indent=1))
        return row

    def make(self, recipe: str, tool: str, setting: str, write: Callable[[Path], dict], *, again: bool) -> dict:
        """Return the row of the file that ``write`` makes, with the costs that it returns."""
        path = self.folder / ("-".join(re.findall(r"\w+", f"{tool} {recipe} {setting}")) + ".gguf")
        row = {"model": self.folder.name, "recipe": recipe, "tool": tool, "setting": setting, "file": str(path)}
        if again or not path.exists():
            return self.record(row | written(path, write))
        return next((old for old in self.rows() if _key(old) == _key(row)), {}) | row

    def existing(self, path: Path) -> dict:
        return {"model": self.folder.name, "recipe": "", "tool": "", "setting": str(path), "file": str(path)}

    def reference(self, recipe: str) -> dict:
        def write_matrix(path: Path) -> None:
            source = "-f", self.args.wikitext / "validation.txt", "--chunks", CALIBRATION_CHUNKS
            llama("imatrix", "-m", self.float_file(), *source, "-c", CONTEXT, "-b", CONTEXT, "-t", THREADS, "-o", path)

        def write(path: Path) -> dict:
            matrix = kept(self.folder / "imatrix.gguf", write_matrix)
            llama("quantize", "--imatrix", matrix, self.float_file(), path, recipe, THREADS)
            return {}

        return self.make(recipe, RIVAL, "", write, again=False)

    def ours(self, recipe: str, setting: str, options: Sequence[object], ranks: int = 0, *, again: bool) -> dict:
        """With ``ranks``, so many processes have one thread each."""
        write = partial(
            watching.quantize, self.name, options=options, threads=1 if ranks else THREADS, ranks=ranks or 1
        )
        return self.make(recipe, "qatkit", setting, write, again=again)

    def _compared(self, files: list[Path], length: int) -> qatkit.Comparison:
        """Each length gets equally many tokens. Only the files that have no scores yet are run."""
        count, cache = max(1, self.args.rows * CONTEXT // length), self.folder / "scores.pickle"
        known = pickle.loads(cache.read_bytes()) if cache.exists() else {}
        keys = {file: (file, file.stat().st_mtime_ns, length, count, *self.args.texts) for file in files}
        if new := [file for file in keys if keys[file] not in known]:
            found = qatkit.compare(self.name, new, data=self.texts, max_length=length, eval_samples=count)
            known |= {keys[file]: (found, scored) for file, scored in zip(new, found.files, strict=True)}
            written(cache, lambda path: path.write_bytes(pickle.dumps(known)))
        return dataclasses.replace(known[keys[files[0]]][0], files=[known[keys[file]][1] for file in files])

    def score(self, rows: list[dict]) -> qatkit.Comparison:
        """Give each row its size and its divergences, and print those beside its rival's, or else the first row's."""
        parts = [self._compared([Path(row["file"]) for row in rows], length) for length in self.args.lengths]
        by_file = zip(*(part.files for part in parts), strict=True)
        files = [own[0]._replace(scores=[scores for part in own for scores in part.scores]) for own in by_file]
        comparison = dataclasses.replace(parts[0], texts=[text for part in parts for text in part.texts], files=files)
        names = [f"{Path(text.name).stem} {text.length}" for text in comparison.texts]
        for row, file in zip(rows, files, strict=True):
            row["size"], row["divergence"] = (
                file.size,
                {n: s.divergence for n, s in zip(names, file.scores, strict=True)},
            )
            self.record(row)
        print(comparison, end="\n\n")
        for row in rows:
            rival = next((each for each in rows if (each["tool"], each["recipe"]) == (RIVAL, row["recipe"])), rows[0])
            if row is not rival:
                ratios = (f"{n} {row['divergence'][n].value / rival['divergence'][n].value:.2f}" for n in names)
                costs = [watching.described(row)] if "minutes" in row else []
                title = f"{Path(row['file']).name} over {Path(rival['file']).name}"
                print(title, ", ".join(ratios), *costs, sep="\n    ", flush=True)
        return comparison


def _key(row: dict) -> list[str]:
    return [row.get(name, "") for name in ("model", "recipe", "tool", "setting")]


def make_files(bench: Bench, args: argparse.Namespace) -> list[dict]:
    passed = {"max-memory": args.max_memory, "steps": args.steps, "minutes": args.minutes}
    given = [f"--{name}={value}" for name, value in passed.items() if value]
    usual = () if args.files or args.size else bench.run.recipes
    rows = [bench.existing(path) for path in args.files]
    goals = [("--recipe", recipe) for recipe in args.recipes or usual] + [("--size", size) for size in args.size]
    for option, name in goals:
        value = name
        if not name[0].isdigit():
            rows += [rival] if (rival := bench.reference(name)) not in rows else []
            value = Path(rival["file"]).stat().st_size if option == "--size" else name
        for effort in args.effort:
            for ranks in args.ranks or [0]:
                setting = " ".join(
                    [*["size"] * (option == "--size"), effort, *given, *[f"ranks={ranks}"] * bool(ranks)]
                )
                options = [option, value, "--effort", effort, *given]
                rows.append(bench.ours(name, setting, options, ranks, again=not args.keep))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder with validation.txt and test.txt")
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes/de"), help="of fortunes-de")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--recipes", nargs="+")
    parser.add_argument(
        "--size", nargs="+", default=[], help="such as 92MB, or a recipe for its size in llama-quantize"
    )
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="of --model, which exist and are only scored")
    parser.add_argument("--keep", action="store_true", help="do not make again what the command has made before")
    parser.add_argument("--texts", nargs="+", choices=TEXTS, default=list(TEXTS))
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS, help="of the rows, in tokens")
    parser.add_argument("--rows", type=int, default=ROWS, help=f"of {CONTEXT} tokens; longer rows are fewer")
    parser.add_argument("--effort", nargs="+", default=["standard"], help="the command runs once for each")
    parser.add_argument("--max-memory", help="for the command")
    parser.add_argument("--steps", help="for the command")
    parser.add_argument("--minutes", help="for the command")
    parser.add_argument("--ranks", nargs="+", type=int, help="compare so many processes of one thread, such as 1 2")
    args = parser.parse_args()
    if args.files and not args.model:
        parser.error("--files needs --model")
    for name in [args.model] if args.model else RUNS:
        bench = Bench(name, args)
        bench.score(make_files(bench, args)).plot(bench.folder / "gguf.png")


if __name__ == "__main__":
    main()
