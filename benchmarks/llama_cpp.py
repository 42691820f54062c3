"""GGUF files from ``qatkit quantize``, which gets no data, beside ``llama-quantize`` with an importance matrix.

llama.cpp's programs have to be on PATH. Results collect in OUTPUT/gguf.json, from which the plot is drawn.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

import qatkit

RUNS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["q4_0", "iq4_nl"],
    "openai-community/gpt2": ["q4_k_m", "q3_k_m", "q2_k"],
    "ibm-granite/granite-3.1-1b-a400m-instruct": ["q4_k_m"],
}
CONTEXT, CALIBRATION_CHUNKS = 512, 16
TOOLS = {"llama-quantize": "#6b7078", "qatkit": "#1f6feb"}
MARKS = {
    "llama-quantize": {"marker": "s", "markersize": 9, "fillstyle": "none", "linestyle": ""},
    "qatkit": {"marker": "o", "markersize": 5, "linestyle": ""},
}


def llama(program: str, *arguments: object) -> str:
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True, errors="replace")
    return done.stdout + done.stderr


def write_float(name: str, path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    example = {"input_ids": torch.zeros(1, 8, dtype=torch.long)}
    for quantizer in qatkit.quantizers(qatkit.prepare(model, example, "q8_0")).values():
        quantizer.enabled = False
    qatkit.export(model, example, path, verify=False)


def run_qatkit(name: str, recipe: str, path: Path) -> dict[str, float]:
    begin = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "qatkit", "quantize", name, "--recipe", recipe, "-o", path])
    peak = 0
    while process.poll() is None:  # getrusage would count what this process held when it started that one.
        found = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max([peak, *map(int, found)])
        time.sleep(0.5)
    if process.returncode:
        sys.exit(f"qatkit failed on {name}")
    return {"minutes": (time.perf_counter() - begin) / 60, "peak_gb": peak * 1024 / 1e9}


def measure(name: str, recipes: list[str], texts: dict[str, Path], args: argparse.Namespace) -> list[dict]:
    folder = args.output / name.rpartition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    exact, matrix, sizes = folder / "float.gguf", folder / "imatrix.gguf", ("-c", CONTEXT, "-b", CONTEXT, "-t", 2)
    if not matrix.exists():
        write_float(name, exact)
        for text, path in texts.items():
            saved = "--kl-divergence-base", folder / f"{text}.logits"
            llama("perplexity", "-m", exact, "-f", path, *sizes, "--chunks", args.chunks, *saved)
        calibration = args.wikitext / "validation.txt"
        llama("imatrix", "-m", exact, "-f", calibration, *sizes, "--chunks", CALIBRATION_CHUNKS, "-o", matrix)
    rows = []
    for recipe in recipes:
        files = {tool: folder / f"{tool}-{recipe}.gguf" for tool in TOOLS}
        llama("quantize", "--imatrix", matrix, exact, files["llama-quantize"], recipe, 2)
        costs = run_qatkit(name, recipe, files["qatkit"])
        for tool, path in files.items():
            row = {"model": folder.name, "recipe": recipe, "tool": tool, "size": path.stat().st_size}
            for text in texts:
                saved = "--kl-divergence-base", folder / f"{text}.logits"
                said = llama("perplexity", "-m", path, *sizes, *saved, "--kl-divergence")
                row[text] = float(re.search(r"Mean +KLD: +(\S+)", said)[1])
            rows.append(row | (costs if tool == "qatkit" else {}))
            print(rows[-1], flush=True)
    return rows


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib import pyplot, ticker

    models = list(dict.fromkeys(row["model"] for row in rows))
    figure, panels = pyplot.subplots(
        1, len(models), figsize=(4.6 * len(models), 3.4), squeeze=False, sharex=True, layout="constrained"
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
    parser.add_argument("--chunks", type=int, default=12)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    texts = {"wikitext": args.wikitext / "test.txt", "reviews": args.output / "reviews.txt"}
    lines = (args.sst2 / "validation.tsv").read_text(encoding="utf-8").splitlines()[1:]
    texts["reviews"].write_text("\n".join(line.partition("\t")[0] for line in lines), encoding="utf-8")
    results = args.output / "gguf.json"
    rows = json.loads(results.read_text()) if results.exists() else []
    for name in [args.model] if args.model else RUNS:
        rows += measure(name, RUNS[name] if args.recipes is None else args.recipes, texts, args)
        rows = list({(row["model"], row["recipe"], row["tool"]): row for row in rows}.values())
        results.write_text(json.dumps(rows, indent=1))
    plot(rows, args.output / "gguf.png")


if __name__ == "__main__":
    main()
