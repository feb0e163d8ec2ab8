import json
import re
from statistics import fmean

import pytest
from safetensors.torch import save_file

from archspan.quant.formats import Scheme
from tests.quantized import CONFIGS, files_of, perplexity, quantize
from tests.reference import save_reference


def divergence(model, documents, out, scheme, smoothed, monkeypatch):
    monkeypatch.setattr(Scheme, "smoothed", smoothed)
    return perplexity(quantize(model, documents, out, scheme), documents, eval__reference=model)["kl"]


def save_with_large_channels(folder, kind):
    """One channel in 16 is 32 times as large, after each norm and inside each MLP, and is read by smaller weights."""
    save_reference(folder, CONFIGS[kind]).bfloat16().save_pretrained(folder)
    tensors = files_of(folder)
    for name, tensor in tensors.items():
        if re.search(r"(layernorm|\d\.norm)\.weight", name):
            tensor[::16] *= 32
        if re.search(r"([qkv]_proj|in_proj|gate|gate_proj|up_proj|input_linear|router.layer)\.weight", name):
            tensor[..., ::16] /= 32
        if re.search(r"(up_proj|input_linear)\.weight", name):
            up = tensor.chunk(2, 1)[1] if tensor.ndim == 3 else tensor
            up[..., ::16, :] *= 32**0.5 if kind == "hybrid" else 32  # whose activation squares it
        if re.search(r"(down_proj|output_linear)\.weight", name):
            tensor[..., ::16] /= 32
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kind", ["dense", "experts", "stacked", "hybrid"])
def test_smoothing_keeps_the_function_and_tames_large_channels(kind, documents, tmp_path, monkeypatch):
    assert Scheme("nvfp4", 16, "static").smoothed
    model = save_with_large_channels(tmp_path / "model", kind)
    fine, smooth, rough = (
        divergence(model, documents, tmp_path / f"{scheme}-{smoothed}", scheme, smoothed, monkeypatch)
        for scheme, smoothed in (("fp8", True), ("nvfp4", True), ("nvfp4", False))
    )
    assert fine < 0.2 * smooth
    assert smooth < 0.5 * rough


def test_each_sample_has_its_own_divergence(models, documents, tmp_path):
    out = quantize(models / "dense", documents, tmp_path)
    result = perplexity(out, documents, eval__reference=models / "dense", out=out)
    each = [json.loads(line)["kl"] for line in (out / "eval.jsonl").read_text().splitlines()]
    assert len(set(each)) == len(each)
    assert fmean(each) == pytest.approx(result["kl"])
