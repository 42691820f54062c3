"""BERT-like encoders with 7-bit weights, beside ONNX Runtime's transformer optimizer and ``quantize_dynamic``."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

import qatkit
from benchmarks import data, report
from benchmarks.running import first_output, latencies
from qatkit.deploy.metrics import snr
from qatkit.jobs.scoring.sessions import open_session

MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "AutoModelForSequenceClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
}
SHAPES = ((1, 16, 30), (1, 128, 12), (8, 64, 6))


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def write_rival(source: Path, config: Any, path: Path) -> dict[str, int]:
    fused = optimizer.optimize_model(str(source), "bert", config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(str(path))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, path, per_channel=True, reduce_range=True, extra_options=options)
    return {op: count for op, count in fused.get_fused_operator_statistics().items() if count}


def measure(name: str, source: Path, exports: Path, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, MODELS[name]).from_pretrained(name)
    train = [inputs for inputs, _ in data.sentences(source / "train.tsv", tokenizer, batch_size=16, seed=0)][:16]
    scored = [inputs for inputs, _ in data.sentences(source / "validation.tsv", tokenizer, batch_size=1)][:300]
    files = {"float": exports / name / "model.onnx", "rival": folder / "rival.onnx", "qatkit": folder / "ours.onnx"}
    report.show("rival", f"{name}: fused {write_rival(files['float'], model.config, files['rival'])}")
    ours = qatkit.prepare(FirstOutput(model), train[0], target="onnxruntime-7bit")
    qatkit.refine(ours, train)
    qatkit.export(ours, train[0], files["qatkit"])
    scored = [batch | {"token_type_ids": torch.zeros_like(batch["input_ids"])} for batch in scored]
    outputs = {tool: torch.cat([y.flatten() for y in predict_each(path, scored)]) for tool, path in files.items()}
    report.show(
        "  SNR to float",
        ", ".join(f"{tool} {snr([outputs['float']], [outputs[tool]]):.1f} dB" for tool in ("rival", "qatkit")),
    )
    tokens = torch.cat([batch["input_ids"][0] for batch in scored])
    for size, length, rounds in SHAPES:
        ids = tokens[: size * length].view(size, length)
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        seconds = latencies(files, batch, rounds=rounds)
        times = ", ".join(f"{tool} {1e3 * value:.1f} ms" for tool, value in seconds.items())
        report.show(f"  [{size}, {length}]", f"{times}: {seconds['rival'] / seconds['qatkit']:.2f}× the rival's speed")


def predict_each(path: Path, batches: list[dict[str, torch.Tensor]]) -> list[torch.Tensor]:
    session = open_session(path)
    return [first_output(session, batch) for batch in batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="SST-2, as a folder with train.tsv and validation.tsv")
    parser.add_argument(
        "--exports", type=Path, required=True, help="has NAME/model.onnx from `optimum-cli export onnx`"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    report.show_setup("onnxruntime", "transformers")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, args.data, args.exports, Path(folder))


if __name__ == "__main__":
    main()
