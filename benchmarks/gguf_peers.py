"""Divergence against minutes for q4_0: qatkit beside AutoRound and llm-compressor's GPTQ, each in a process of its own.

All learn from one file of text that the float model has written, which takes none of their time. Only the
contenders named qatkit:EFFORT get no text, and write their own, as the command does by default. qatkit's minutes
include verifying and scoring its file, which the others don't do.

The results are those of ``benchmarks.llama_cpp``, in OUTPUT/gguf.json, and a contender that is there runs only with
--again. The plot is OUTPUT/peers.png.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks import watching
from benchmarks.llama_cpp import CONTEXT, RIVAL, ROWS, THREADS, Bench, kept

RECIPE, PLOTTED = "q4_0", f"prose {CONTEXT}"
CONTENDERS = [
    *(f"{tool}:{effort}" for tool in ("qatkit", "qatkit-data") for effort in ("quick", "standard")),
    *("autoround:0", "autoround:20x2", "autoround:20x2+", "gptq:memoryless_minmax", "gptq:imatrix_mse"),
]
PEERS = {"autoround": "AutoRound", "gptq": "llm-compressor"}
STYLES = {"qatkit": ("#1f6feb", "o"), "AutoRound": ("#c2571a", "^"), "llm-compressor": ("#1a7f5a", "D")}
HELP = """qatkit:EFFORT; qatkit-data:EFFORT; gptq:OBSERVER; or autoround:ITERATIONS, then perhaps xROWS for a batch of
other than 8 rows, and + for its enable_alg_ext. Its own default is autoround:200"""


def write_text(name: str, path: Path) -> None:
    """Write as many tokens as the standard effort learns from."""
    import transformers

    import qatkit
    from qatkit.tuning.training.effort import EFFORTS

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    batches = qatkit.generate_batches(model, tokenizer, tokens=EFFORTS["standard"].tokens_for(model.config.hidden_size))
    rows = [ids[mask > 0] for b in batches for ids, mask in zip(b["input_ids"], b["attention_mask"], strict=True)]
    path.write_text("".join(json.dumps({"text": tokenizer.decode(ids)}) + "\n" for ids in rows))


def measure(bench: Bench, contender: str, args: argparse.Namespace) -> dict:
    tool, _, setting = contender.partition(":")
    if tool == "qatkit":
        return bench.ours(RECIPE, setting, ["--recipe", RECIPE, "--effort", setting], again=args.again)
    text = kept(bench.folder / "text.jsonl", partial(write_text, bench.name))
    if tool == "qatkit-data":  # Without --eval, it would hold some of the text out.
        options = ["--recipe", RECIPE, "--effort", setting, "--data", text, "--eval", args.wikitext / "validation.txt"]
        return bench.ours(RECIPE, f"{setting} --data", options, again=args.again)

    def write(path: Path) -> dict:
        from transformers.utils import cached_file

        files = Path(cached_file(bench.name, "config.json")).parent, text, bench.float_file(), path
        command = [args.python, "-m", "benchmarks.gguf_peer_tools", tool, setting, *files]
        return watching.watch(command, path.parent, THREADS)[0]

    return bench.make(RECIPE, PEERS[tool], setting, write, again=args.again)


def plot(rows: list[dict], reference: dict, path: Path) -> None:
    from matplotlib import pyplot

    figure, panel = pyplot.subplots(figsize=(7.2, 4.2), layout="constrained")
    panel.axhline(reference["divergence"][PLOTTED].value, color="#6b7078", linestyle="--", label=RIVAL)
    for tool, (colour, marker) in STYLES.items():
        own = [row for row in rows if row["tool"] == tool]
        values = ([row["divergence"][PLOTTED][place] for row in own] for place in (0, 1))
        panel.errorbar([row["minutes"] for row in own], *values, color=colour, marker=marker, linestyle="", label=tool)
        for row in own:
            place = row["minutes"], row["divergence"][PLOTTED].value
            panel.annotate(row["setting"], place, (6, 4), textcoords="offset points", color=colour, fontsize=8)
    panel.margins(0.15)
    panel.set(title=f"{reference['model']}, {RECIPE}", xlabel="minutes", ylabel="KL divergence on WikiText-2")
    panel.set(xlim=(0, None), ylim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder with validation.txt and test.txt")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--python", type=Path, required=True, help="that of an environment with the gguf-peers group")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--contenders", nargs="*", default=CONTENDERS, help=HELP)
    parser.add_argument("--again", action="store_true", help="also run those that have a result")
    parser.set_defaults(texts=["prose", "code"], lengths=[CONTEXT], rows=ROWS)
    args = parser.parse_args()
    if unknown := [
        each for each in args.contenders if each.rpartition(":")[0] not in ("qatkit", "qatkit-data", *PEERS)
    ]:
        parser.error(f"{unknown[0]} is no contender")
    bench = Bench(args.model, args)
    rows = [bench.reference(RECIPE), *(measure(bench, contender, args) for contender in args.contenders)]
    bench.score(rows)
    plot([row for row in rows if "minutes" in row], rows[0], args.output / "peers.png")


if __name__ == "__main__":
    main()
