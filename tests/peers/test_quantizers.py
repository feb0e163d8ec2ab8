"""Against ModelOpt and llmcompressor themselves, which need the environment that `make test-peers` builds."""

import re
import subprocess

import numpy as np
import pytest
import torch

import archspan
from archspan.data.indexed import IndexedWriter
from tests.generating import opened
from tests.jobs.running import ROOT
from tests.quantized import CONFIGS, SCHEMES, config_of, files_of, perplexity, quantizing, same_bits
from tests.reference import save_reference

TOKENS = np.random.default_rng(0).integers(256, size=8 * 40 + 1)


def by_peer(peer, scheme, model, folder):
    np.save(folder / "tokens.npy", TOKENS[:-1].reshape(8, 40))
    script = ROOT / ".venv-peers/bin/python", ROOT / "benchmarks/quantize_peer.py"
    subprocess.run([*script, peer, scheme, model, folder / "tokens.npy", folder / "theirs"], check=True)
    return folder / "theirs"


def by_us(scheme, model, folder, **more):
    with IndexedWriter(folder / "tokens", np.dtype(np.uint16), "") as writer:
        writer.write(TOKENS.tolist())
        writer.end_document()
        writer.finish()
    return archspan.quantize(None, quantizing(model, folder / "tokens", folder / "ours", scheme, **more))


def has_largest_scale(name, tensors):
    """In FP8, ModelOpt leaves it to the server to bring fused projections to one scale. We write that one."""
    start, own = match.groups() if (match := re.match(r"(.*\.)(\w+)_proj\.", name)) else ("", "")
    fused = next((group for group in (("q", "k", "v"), ("gate", "up")) if own in group), ())
    return all(
        tensors[f"{start}{own}_proj.weight_scale"] >= tensors[f"{start}{other}_proj.weight_scale"] for other in fused
    )


@pytest.mark.parametrize(
    ("kind", "scheme"), [*(("llama", own) for own in SCHEMES), ("stacked", "nvfp4"), ("stacked", "fp8")]
)
def test_with_rounding_our_tensors_are_modelopts_bit_for_bit(kind, scheme, tmp_path):
    how = {"quantize__method": "rtn", "quantize__flavor": "modelopt", "train__precision": "bf16"}
    # Every token takes every expert, since transformers routes in bf16, and so chooses others where scores nearly tie.
    model = tmp_path / "model"
    save_reference(
        model, CONFIGS[kind] | ({"num_experts_per_tok": 8} if kind == "stacked" else {})
    ).bfloat16().save_pretrained(model)
    folders = by_us(scheme, model, tmp_path, **how), by_peer("modelopt", scheme, model, tmp_path)
    ours, theirs = map(files_of, folders)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        if name.endswith("input_scale"):  # the largest activation, which each computes with its own rounding in bf16
            torch.testing.assert_close(ours[name], theirs[name], rtol=0.03, atol=0)
        elif scheme != "fp8" or has_largest_scale(name, theirs):
            assert same_bits(ours[name], theirs[name]), name
    assert len({config_of(own)["quantization_config"]["quant_algo"] for own in folders}) == 1
    assert len({opened(own).decoder.quantization.scheme for own in folders}) == 1
    assert len({tuple(opened(own).decoder.quantized_matrices) for own in folders}) == 1


@pytest.mark.parametrize(("kind", "scheme"), [*(("llama", own) for own in SCHEMES), ("stacked", "nvfp4")])
def test_llmcompressors_files_are_laid_out_as_ours_and_we_pack_them_back_to_its_bytes(kind, scheme, models, tmp_path):
    folders = by_us(scheme, models / kind, tmp_path), by_peer("llmcompressor", scheme, models / kind, tmp_path)
    ours, theirs = ({name: (own.shape, own.dtype) for name, own in files_of(folder).items()} for folder in folders)
    assert ours == theirs
    other = archspan.export(None, {"model.path": folders[1], "out": tmp_path / "other", "quantize.flavor": "modelopt"})
    back = {"model.path": other, "out": tmp_path / "back", "quantize.flavor": "compressed-tensors"}
    again = files_of(archspan.export(None, back))
    assert all(same_bits(again[name], own) for name, own in files_of(folders[1]).items() if "scale" not in name)
    ours, theirs = (
        perplexity(own, tmp_path / "tokens", eval__reference=models / kind, model__tokenizer="bytes")["kl"]
        for own in folders
    )
    assert 0 < ours < theirs < 1
