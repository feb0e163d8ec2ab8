"""Quantize a model with a peer's defaults, in the environment that `make .venv-peers/installed` builds.

    .venv-peers/bin/python benchmarks/quantize_peer.py PEER FORMAT MODEL CALIBRATION.npy OUT [--test TEST.npy]

The .npy files hold tokens as [sequences, length]. OUT gets the peer's own export, and `result.json` with the seconds
that quantizing took, the number of quantized matrices in the export and, with --test, the mean KL divergence from the
original per token, in nats, under the peer's simulated forward pass.
"""

import argparse
import copy
import json
import math
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch.nn.functional import kl_div
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

# Each format's name as a config of ModelOpt, and as a scheme of llmcompressor.
FORMATS = {
    "nvfp4": ("NVFP4_DEFAULT_CFG", "NVFP4"),
    "nvfp4-weights": ("W4A16_NVFP4_CFG", "NVFP4A16"),
    "fp8": ("FP8_DEFAULT_CFG", "FP8_DYNAMIC"),
    "int4": ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "W4A16"),
}
HEAD_AND_ROUTERS = ["lm_head", r"re:.*\.(gate|shared_expert_gate)$", r"re:.*\.router(\..*)?$"]
TEST_BATCH = 16  # Both peers round every weight again in each forward pass.


def widened_linear(inputs, weight, bias=None):
    """Without bf16 instructions a CPU multiplies several times faster in fp32, in which it accumulates anyway."""
    product = inputs.float() @ weight.float().T
    return (product if bias is None else product + bias).to(inputs.dtype)


def nvfp4_on_cpu(inputs, quantizer):
    """ModelOpt simulates NVFP4 only on CUDA, so elsewhere pack and unpack as its export does."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    overall = NVFP4QTensor.get_weights_scaling_factor_2_from_quantizer(quantizer)

    def rounded(rows):
        packed, scale, _ = NVFP4QTensor.quantize(rows, 16, weights_scaling_factor_2=overall)
        return packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})

    return torch.cat([rounded(rows) for rows in inputs.flatten(0, -2).split(512)]).view_as(inputs)


def modelopt(model, calibration, options):
    """Return what quantizes the model in place, and what then exports it to a folder."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn.modules.tensor_quantizer import register_quant_backend

    register_quant_backend("nvfp4_on_cpu", nvfp4_on_cpu)
    config = copy.deepcopy(getattr(mtq, FORMATS[options.format][0]))
    for quantizer in [rule["cfg"] for rule in config["quant_cfg"] if "cfg" in rule]:
        if options.format == "int4":
            quantizer["block_sizes"][-1] = options.group_size
        elif options.format.startswith("nvfp4") and model.device.type == "cpu":
            quantizer["backend"] = "nvfp4_on_cpu"

    def calibrate(model):
        for tokens in calibration.split(1):
            model(tokens.to(model.device), use_cache=False, logits_to_keep=1)

    loop = calibrate if options.format in ("nvfp4", "fp8") else None  # Rounding weights needs no data.
    return partial(mtq.quantize, model, config, loop), lambda out: export_hf_checkpoint(model, export_dir=out)


def llmcompressor(model, calibration, options):
    """As `modelopt`. It computes on a GPU wherever it sees one, whatever the model's device."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import linearize_moe
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    linearize_moe(model)
    scheme = preset_name_to_scheme(FORMATS[options.format][1], ["Linear"])
    if options.format == "int4":
        scheme.weights.group_size = options.group_size
    modifier = GPTQModifier if options.method == "gptq" else QuantizationModifier
    quantize = partial(
        oneshot,
        model=model,
        recipe=modifier(config_groups={"group_0": scheme}, ignore=HEAD_AND_ROUTERS),
        dataset=DataLoader([{"input_ids": tokens} for tokens in calibration]),
        processor=PreTrainedTokenizerBase(),  # It insists on one, though the data is tokens already.
    )
    return quantize, lambda out: model.save_pretrained(out, save_compressed=True)


def logits(model, sequences):
    for tokens in sequences.split(TEST_BATCH):
        yield from model(tokens.to(model.device), use_cache=False).logits.cpu()


def original_logits(model, sequences, cache):
    if cache and cache.exists():
        return torch.load(cache, mmap=True)
    original = list(logits(model, sequences))
    if cache:
        torch.save(original, cache)
    return original


def divergence(original, quantized):
    expected, found = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    return kl_div(found, expected, reduction="none", log_target=True).sum(-1).mean().item()


def quantized_matrices(folder):
    count = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            scales = [name for name in file.offset_keys() if name.endswith("weight_scale")]
            count += sum(math.prod(file.get_slice(name).get_shape()[:-2]) for name in scales)
    return count


def clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=["modelopt", "llmcompressor"])
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--original", type=Path, help="keeps MODEL's logits on TEST from one run to the next")
    parser.add_argument("--method", choices=["rtn", "gptq"], help="default: rtn for modelopt, gptq for llmcompressor")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--group-size", type=int, help="of int4; default: 128, halved until it divides the width")
    options = parser.parse_args()
    if options.peer == "modelopt" and options.method == "gptq":
        parser.error("modelopt is compared at its default, which is --method rtn")
    options.method = options.method or ("rtn" if options.peer == "modelopt" else "gptq")
    return options


@torch.no_grad()
def main():
    options = parse_options()
    calibration = torch.from_numpy(np.load(options.calibration))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, experts_implementation="eager")
    model.to(options.device)
    if model.device.type == "cpu":
        torch.library.impl("aten::linear", "cpu", widened_linear)
    result = {"peer": options.peer, "format": options.format, "method": options.method, "device": options.device}
    if options.format == "int4":
        result["group_size"] = options.group_size = options.group_size or math.gcd(128, model.config.hidden_size)
    if options.test:
        test = torch.from_numpy(np.load(options.test))
        original = original_logits(model, test, options.original)

    peer, package = (modelopt, "nvidia-modelopt") if options.peer == "modelopt" else (llmcompressor, "llmcompressor")
    quantize, export = peer(model, calibration, options)
    start = clock()
    quantize()
    result["seconds"] = clock() - start
    if options.test:
        result["kl"] = float(np.mean(list(map(divergence, original, logits(model, test)))))

    export(options.out)
    result["matrices"] = quantized_matrices(options.out)
    result["versions"] = {name: version(name) for name in (package, "torch", "transformers")}
    (options.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    print(json.dumps(result))


if __name__ == "__main__":
    main()
