import json
import re
from statistics import fmean

import pytest
import torch
from safetensors.torch import save_file

from archspan.engine import calibration
from archspan.engine.observers import evened
from archspan.quant.formats import Scheme, nearest
from archspan.quant.gptq import gptq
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


def test_gptq_takes_care_of_the_rows_that_start_a_document(models, documents, tmp_path, monkeypatch):
    def divergence_at_starts(rows_to_a_start):
        monkeypatch.setattr(calibration, "ROWS_TO_A_START", rows_to_a_start)
        out = quantize(models / "dense", documents, tmp_path / str(rows_to_a_start), "nvfp4-weights", data__seq_len=256)
        how = {"data__seq_len": 1, "eval__limit": 400, "eval__reference": models / "dense", "out": out}
        result, lines = perplexity(out, documents, **how), (out / "eval.jsonl").read_text().splitlines()
        assert fmean(json.loads(line)["kl"] for line in lines) == pytest.approx(result["kl"])
        return result["kl"]

    assert divergence_at_starts(calibration.ROWS_TO_A_START) < 0.8 * divergence_at_starts(10**6)


def test_outsized_rows_leave_gptq_its_gain_on_the_others():
    torch.manual_seed(0)
    weights, scheme = torch.randn(1, 24, 256), Scheme("int4", 128, None)
    usual = torch.randn(600, 40) @ torch.randn(40, 256) + torch.randn(600, 256)
    sinks = torch.zeros(40, 256).index_fill_(1, torch.tensor([7, 99]), 1e5)
    rows = torch.cat([usual, sinks, torch.zeros(900, 256)])  # the zeros are an expert's padding

    def error(solved):
        return (usual @ (solved.values() - weights)[0].T).square().sum()

    def solved_on(x):
        return gptq(weights, (x.T @ x)[None], torch.zeros(1, 256, 256), scheme, torch.float32)

    assert error(solved_on(evened(rows, rows)[1])) < 0.5 * error(nearest(weights, scheme, torch.float32))
    assert error(solved_on(rows)) > 0.5 * error(nearest(weights, scheme, torch.float32))
