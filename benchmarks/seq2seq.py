"""``generate`` on folders from ``qatkit quantize``, in optimum, beside float PyTorch.

Run it where optimum-onnx is installed, which needs transformers 4. Both sides write the same number of tokens.
"""

import argparse
import statistics
import time
from pathlib import Path

import onnxruntime
import soundfile
import soxr
import torch
import transformers
from optimum import onnxruntime as optimum

TEXT = "translate English to German: The house that we saw last summer has a garden, where the children play."
TOKENS, ROUNDS = 32, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the float model's name")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--recording", type=Path, help="for a speech model")
    args = parser.parse_args()
    kind, preprocess = (
        "SpeechSeq2Seq" if args.recording else "Seq2SeqLM",
        transformers.AutoProcessor.from_pretrained(args.folders[0]),
    )
    if args.recording:
        wave, rate = soundfile.read(args.recording)
        batch = preprocess(soxr.resample(wave, rate, 16000), sampling_rate=16000, return_tensors="pt")
    else:
        batch = preprocess(TEXT, return_tensors="pt")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    models = {"float PyTorch": getattr(transformers, f"AutoModelFor{kind}").from_pretrained(args.model)}
    models |= {
        f.name: getattr(optimum, f"ORTModelFor{kind}").from_pretrained(f, session_options=options) for f in args.folders
    }
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + ROUNDS):
        for name, model in models.items():
            begin = time.perf_counter()
            model.generate(**batch, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
            times[name].append(time.perf_counter() - begin)
    seconds = {name: statistics.median(values[1:]) for name, values in times.items()}
    for name, model in models.items():
        text = preprocess.batch_decode(model.generate(**batch, max_new_tokens=64), skip_special_tokens=True)[0]
        print(f"{name:<20}{seconds[name]:.2f} s, {seconds['float PyTorch'] / seconds[name]:.2f}× the speed: {text}")


if __name__ == "__main__":
    main()
