"""GGUF files from ``qatkit quantize``, which gets no data, beside ``llama-quantize`` with an importance matrix.

llama.cpp's programs have to be on PATH. Results collect in OUTPUT/gguf.json, from which the plot is drawn. What
llama.cpp has made and scored there before is used again. Linux only.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import watching


class Run(NamedTuple):
    """What is measured for one model. ``dtype`` is that of the float file, and ``chunks`` of each text are scored."""

    recipes: Sequence[str] = ("q4_k_m",)
    texts: Sequence[str] = ("wikitext", "reviews")
    chunks: int = 12
    dtype: str = "float32"


RUNS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Run(["q4_0", "iq4_nl"]),
    "openai-community/gpt2": Run(["q4_k_m", "q3_k_m", "q2_k"]),
    "ibm-granite/granite-3.1-1b-a400m-instruct": Run(),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Run(texts=["wikitext"], chunks=8, dtype="bfloat16"),
}
CONTEXT, CALIBRATION_CHUNKS, THREADS, ATTEMPTS = 512, 16, 2, 5
SIZES = ("-c", CONTEXT, "-b", CONTEXT, "-t", THREADS)
TOOLS = {"llama-quantize": "#6b7078", "qatkit": "#1f6feb"}
MARKS = {
    "llama-quantize": {"marker": "s", "markersize": 9, "fillstyle": "none", "linestyle": ""},
    "qatkit": {"marker": "o", "markersize": 5, "linestyle": ""},
}


def llama(program: str, *arguments: object) -> str:
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True, errors="replace")
    return done.stdout + done.stderr


def divergence(file: Path, logits: Path) -> tuple[float, float]:
    """Return the mean KL divergence and its standard error."""
    for _ in range(ATTEMPTS):  # On a busy machine, llama-perplexity may exit before it has printed its last lines.
        said = llama("perplexity", "-m", file, *SIZES, "--kl-divergence-base", logits, "--kl-divergence")
        if found := re.search(r"Mean +KLD: +(\S+) \S+ +(\S+)", said):
            return float(found[1]), float(found[2])
    raise RuntimeError(f"llama-perplexity gave no divergence for {file}:\n{said}")


def write_float(name: str, dtype: str, path: Path) -> None:
    import torch
    import transformers

    import qatkit

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    example = {"input_ids": torch.zeros(1, 8, dtype=torch.long)}
    for quantizer in qatkit.quantizers(qatkit.prepare(model, example, "q8_0")).values():
        quantizer.enabled = False
    qatkit.export(model, example, path, verify=False)


def write_reviews(sst2: Path, path: Path) -> None:
    lines = (sst2 / "validation.tsv").read_text(encoding="utf-8").splitlines()[1:]
    path.write_text("\n".join(line.partition("\t")[0] for line in lines), encoding="utf-8")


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
    """One model's reference files, and the scores of its quantized ones.

    A row of the results is known by its model, recipe, tool and setting.
    """

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self.args, self.run = name, args, RUNS.get(name, Run())
        self.folder, self.results = args.output / Path(name).name, args.output / "gguf.json"
        self.folder.mkdir(parents=True, exist_ok=True)

    def float_file(self) -> Path:
        return kept(self.folder / "float.gguf", partial(write_float, self.name, self.run.dtype))

    def logits(self, text: str) -> Path:
        def write(path: Path) -> None:
            reviews = kept(self.args.output / "reviews.txt", partial(write_reviews, self.args.sst2))
            source = (
                "-f",
                reviews if text == "reviews" else self.args.wikitext / "test.txt",
                "--chunks",
                self.run.chunks,
            )
            llama("perplexity", "-m", self.float_file(), *source, *SIZES, "--kl-divergence-base", path)

        return kept(self.folder / f"{text}.logits", write)

    def rows(self) -> list[dict]:
        return json.loads(self.results.read_text()) if self.results.exists() else []

    def measure(self, recipe: str, tool: str, setting: str, write: Callable[[Path], dict], *, again: bool) -> dict:
        """Return the row of the file that ``write`` makes, with the costs that it returns."""
        key = {"model": self.folder.name, "recipe": recipe, "tool": tool, "setting": setting}

        def is_same(row: dict) -> bool:
            return all(row.get(name, "") == value for name, value in key.items())

        if again or (row := next(filter(is_same, self.rows()), None)) is None:
            path = self.folder / ("-".join(re.findall(r"\w+", f"{tool} {recipe} {setting}")) + ".gguf")
            row = key | written(path, write) | {"size": path.stat().st_size}
            for text in self.run.texts:
                row[text], row[f"{text}_error"] = divergence(path, self.logits(text))
            self.results.write_text(json.dumps([*itertools.filterfalse(is_same, self.rows()), row], indent=1))
        return row

    def reference(self, recipe: str) -> dict:
        def write_matrix(path: Path) -> None:
            source = "-f", self.args.wikitext / "validation.txt", "--chunks", CALIBRATION_CHUNKS
            llama("imatrix", "-m", self.float_file(), *source, *SIZES, "-o", path)

        def write(path: Path) -> dict:
            matrix = kept(self.folder / "imatrix.gguf", write_matrix)
            llama("quantize", "--imatrix", matrix, self.float_file(), path, recipe, THREADS)
            return {}

        return self.measure(recipe, "llama-quantize", "", write, again=False)

    def qatkit(self, recipe: str, setting: str, options: Sequence[object], ranks: int = 0, *, again: bool) -> dict:
        """With ``ranks``, so many processes have one thread each."""
        options, threads = ["--recipe", recipe, *options], 1 if ranks else THREADS
        write = partial(watching.quantize, self.name, options=options, threads=threads, ranks=ranks or 1)
        return self.measure(recipe, "qatkit", setting, write, again=again)

    def show(self, row: dict) -> None:
        theirs = self.reference(row["recipe"])
        scores = [
            f"{text} {row[text]:.4f} ± {row[f'{text}_error']:.4f} ({row[text] / theirs[text]:.2f} of llama-quantize's)"
            for text in self.run.texts
        ]
        title = f"{row['model']} {row['recipe']}, {row['tool']} {row.get('setting', '')}".strip()
        costs = [watching.described(row)] if "minutes" in row else []
        print(f"{title}: {row['size'] / 1e6:.2f} MB", *scores, *costs, sep="\n    ", flush=True)


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib import pyplot, ticker

    rows = [row for row in rows if row["tool"] in TOOLS and row.get("setting", "") in ("", "standard")]
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure, panels = pyplot.subplots(
        1, len(models), figsize=(4.6 * len(models), 3.4), squeeze=False, layout="constrained"
    )
    for model, panel in zip(models, panels[0], strict=True):
        for tool, colour in TOOLS.items():
            own = [row for row in rows if (row["model"], row["tool"]) == (model, tool)]
            label = f"{tool}, {'no data' if tool == 'qatkit' else 'importance matrix'}"
            panel.plot(
                [r["size"] / 1e6 for r in own], [r["wikitext"] for r in own], color=colour, label=label, **MARKS[tool]
            )
            side = 1 if tool == "qatkit" else -1
            words = {"fontsize": 8, "ha": "left" if side > 0 else "right"}
            for row in own:
                place = row["size"] / 1e6, row["wikitext"]
                panel.annotate(row["recipe"], place, (side * 8, -3), textcoords="offset points", color=colour, **words)
        panel.set(title=model, xlabel="file size, MB", ylabel="KL divergence on WikiText-2", yscale="log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
        panel.margins(0.25, 0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder with validation.txt and test.txt")
    parser.add_argument("--sst2", type=Path, required=True, help="a folder with validation.tsv")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--recipes", nargs="*")
    parser.add_argument("--effort", nargs="+", default=["standard"], help="the command runs once for each")
    parser.add_argument("--max-memory", help="for the command")
    parser.add_argument("--steps", help="for the command")
    parser.add_argument(
        "--ranks", nargs="+", type=int, help="compare so many processes of one thread each, such as 1 2"
    )
    args = parser.parse_args()
    given = [f"--{name}={value}" for name, value in (("max-memory", args.max_memory), ("steps", args.steps)) if value]
    for name in [args.model] if args.model else RUNS:
        bench = Bench(name, args)
        for recipe in bench.run.recipes if args.recipes is None else args.recipes:
            bench.show(bench.reference(recipe))
            for effort in args.effort:
                minutes = []
                for ranks in args.ranks or [0]:
                    setting = " ".join([effort, *given, *([f"ranks={ranks}"] if ranks else [])])
                    bench.show(row := bench.qatkit(recipe, setting, ["--effort", effort, *given], ranks, again=True))
                    minutes.append(row["minutes"])
                    if len(minutes) > 1:
                        print(f"    {minutes[0] / minutes[-1]:.2f} times as fast as with --ranks {args.ranks[0]}")
    plot(bench.rows(), args.output / "gguf.png")


if __name__ == "__main__":
    main()
