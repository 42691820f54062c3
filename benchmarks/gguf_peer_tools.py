"""Write a Llama's q4_0 file with AutoRound or with llm-compressor's GPTQ. ``gguf_peers`` runs this.

It runs in the peers' own environment, and so imports nothing of qatkit. Both get the model in float32, which is
much the faster on a CPU without bfloat16 arithmetic.
"""

import argparse
import json
import subprocess
from pathlib import Path

import gguf
import torch
import transformers
from torch import Tensor

AUTOROUND_LENGTH = 256  # qatkit's window for --data.


def as_sample(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}


def autoround(model, tokenizer, rows: list[Tensor], args: argparse.Namespace) -> None:
    """The setting is the iterations, then perhaps ``x`` and the rows of each, and ``+`` for ``enable_alg_ext``."""
    from auto_round import AutoRound

    iterations, _, batch = args.setting.removesuffix("+").partition("x")
    # It takes rows of one length only, and would skip the shorter ones.
    samples = [as_sample(ids) for ids in torch.cat(rows).unfold(0, AUTOROUND_LENGTH, AUTOROUND_LENGTH)]
    tuner = AutoRound(
        model,
        tokenizer,
        scheme="GGUF:Q4_0",
        dataset=samples,
        nsamples=len(samples),
        seqlen=AUTOROUND_LENGTH,
        iters=int(iterations),
        batch_size=int(batch or 8),
        device_map="cpu",
        amp=False,
        enable_torch_compile=False,  # Compiling takes longer than it saves in a run of minutes.
        **({"enable_alg_ext": True} if args.setting.endswith("+") else {}),
    )
    tuner.quantize_and_save(str(folder := args.output.parent / "autoround"), format="gguf:q4_0")
    (path,) = folder.rglob("*.gguf")
    path.replace(args.output)


def gptq(model, tokenizer, rows: list[Tensor], args: argparse.Namespace) -> None:
    """The setting is the observer that chooses the scales.

    llm-compressor writes no GGUF, but q4_0 holds its symmetric groups of 32 as they are. So its codes and scales
    replace those in a file from llama-quantize, which then has the size, the head and the kernels of the others.
    """
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32, "observer": args.setting}
    if args.setting == "imatrix_mse":
        weights["observer_kwargs"] = {"strict": True}  # Otherwise it may fall back to a plain search.
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"], actorder="static")
    samples = torch.utils.data.DataLoader([as_sample(ids) for ids in rows], batch_size=None)
    oneshot(model, processor=tokenizer, dataset=samples, recipe=recipe, num_calibration_samples=len(rows))
    subprocess.run(["llama-quantize", args.float, args.output, "q4_0"], check=True, capture_output=True)
    config, stored = model.config, {tensor.name: tensor for tensor in gguf.GGUFReader(args.output, "r+").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            blocks = q4_0_blocks(layer.weight.detach(), layer.weight_scale.detach())
            if name.endswith(("q_proj", "k_proj")):  # llama.cpp rotates neighbours, where transformers rotates halves.
                blocks = blocks.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            stored[f"{names.get_name(name)}.weight"].data[:] = blocks.numpy()


def q4_0_blocks(weight: Tensor, scales: Tensor) -> Tensor:
    """Return the bytes of each row of a weight that lies on the grid of its ``scales``."""
    levels = weight.unflatten(1, (-1, 32)) / scales[..., None]
    torch.testing.assert_close(levels, levels.round().clamp(-8, 7), atol=1e-3, rtol=0)
    low, high = (levels.round() + 8).to(torch.uint8).chunk(2, 2)
    return torch.cat([scales.half()[..., None].view(torch.uint8), low | high << 4], 2).flatten(1)


TOOLS = {"autoround": autoround, "gptq": gptq}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("setting")
    for name in ("model", "text", "float", "output"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    rows = [torch.tensor(tokenizer(json.loads(line)["text"]).input_ids) for line in args.text.read_text().splitlines()]
    TOOLS[args.tool](model, tokenizer, rows, args)


if __name__ == "__main__":
    main()
