import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import archspan
from archspan.parallel.buffer import Buffer
from archspan.quant.formats import Scheme
from tests.generating import opened, our_logits
from tests.jobs.running import refusal
from tests.pictures import save_halves, write_captions
from tests.quantized import (
    CONFIGS,
    SCHEMES,
    config_of,
    files_of,
    on_text,
    perplexity,
    quantize,
    quantizing,
    same_bits,
)
from tests.reference import save_reference
from tests.small import GPU, run_settings, whole

TOKENS = list(b"the quick brown fox jumps over a lazy dog and then runs far away")


@pytest.mark.skipif(GPU, reason="transformers is the reference on CPU")
@pytest.mark.parametrize(("scheme", "kv_cache"), [*((scheme, False) for scheme in SCHEMES), ("fp8", True)])
def test_transformers_loads_an_export_and_gives_our_logits(scheme, kv_cache, models, documents, tmp_path):
    out = quantize(models / "llama", documents, tmp_path, scheme, quantize__kv_cache=kv_cache, quantize__skip=["1.mlp"])
    model, report = AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values())
    model(torch.tensor([TOKENS]))  # which unpacks it

    # The weights agree exactly in bf16. Rounding inputs would magnify bf16's own noise, so logits are compared in fp32.
    ours, theirs = whole(opened(out).weights()), dict(model.named_parameters())
    matrices = [name for name in ours if name.endswith("_proj.weight")]
    assert all(ours[name].bfloat16().equal(theirs[name]) for name in matrices)
    torch.nn.Module.float(model)
    for name in matrices:
        model.get_parameter(name).data = ours[name].float()
    expected, original = model(torch.tensor([TOKENS])).logits[0], our_logits(models / "llama", TOKENS)
    gaps = (our_logits(out, TOKENS) - expected).norm(dim=1) / (original - expected).norm(dim=1)
    assert gaps[:8].max() < 1e-3  # later rows may have seen a value that a last bit rounded the other way
    assert gaps.mean() < (0.3 if SCHEMES[scheme].get("activations", scheme != "int4") else 1e-3)


@pytest.mark.parametrize("kind", ["dense", "experts", "stacked", "hybrid"])
def test_gptq_is_nearer_to_the_original_than_rounding(kind, models, documents, tmp_path):
    def divergence(method):
        out = quantize(models / kind, documents, tmp_path / method, "nvfp4-weights", quantize__method=method)
        return perplexity(out, documents, eval__reference=models / kind)["kl"]

    assert 0 < divergence("gptq") < 0.6 * divergence("rtn")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_both_flavors_hold_the_same_model_and_export_turns_one_into_the_other(scheme, models, documents, tmp_path):
    options = {"quantize__kv_cache": True, "quantize__flavor": "modelopt", "quantize__skip": ["layers.0.self_attn"]}
    first = quantize(models / "stacked", documents, tmp_path / "first", scheme, **options)
    other = archspan.export(
        None, {"model.path": first, "out": tmp_path / "other", "quantize.flavor": "compressed-tensors"}
    )
    back = archspan.export(None, {"model.path": other, "out": tmp_path / "back", "quantize.flavor": "modelopt"})
    assert config_of(other)["quantization_config"]["quant_method"] == "compressed-tensors"
    assert config_of(back) == config_of(first)
    assert (back / "hf_quant_config.json").read_text() == (first / "hf_quant_config.json").read_text()
    weights = [whole(opened(path).weights()) for path in (first, other, back)]
    torch.testing.assert_close(weights[1], weights[0], rtol=2**-8, atol=0)  # scales that were in fp32 are in bf16
    torch.testing.assert_close(weights[2], weights[1], rtol=5e-7, atol=0)
    assert all(same_bits(files_of(back)[name], own) for name, own in files_of(first).items() if "scale" not in name)
    assert {own.dtype for name, own in files_of(other).items() if name.endswith("k_scale")} == {torch.bfloat16}

    fields = config_of(first)
    del fields["quantization_config"]  # as in older folders
    (first / "config.json").write_text(json.dumps(fields))
    assert opened(first).decoder.quantization == opened(back).decoder.quantization


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("dense", {"tp": 2, "pp": 2}), ("experts", {"ep": 2}), ("stacked", {"ep": 4}), ("hybrid", {"ep": 4, "cp": 2})],
)
def test_any_layout_quantizes_as_one_process_does(kind, layout, models, documents, pool, tmp_path):
    for method in ("rtn", "gptq"):
        how = {"quantize__method": method, "quantize__kv_cache": True, "train__micro_batch": 2}
        alone = files_of(quantize(models / kind, documents, tmp_path / f"alone-{method}", **how))
        run = quantizing(models / kind, documents, tmp_path / method, layout=layout, **how)
        many = files_of(pool.run(4, archspan.quantize, None, run)[0])
        assert many.keys() == alone.keys()
        for name in alone:
            if method == "rtn" and re.search(r"(input_global|k|v)_scale", name):
                assert many[name].item() == pytest.approx(alone[name].item(), rel=1e-4)
            elif method == "rtn":
                assert same_bits(many[name], alone[name]), name
            elif ".layers.0." in name and name.endswith(
                "packed"
            ):  # a tie that falls otherwise changes the rest of a row
                assert (many[name] == alone[name]).float().mean() > 0.9, name
    divergences = [
        perplexity(tmp_path / name, documents, eval__reference=models / kind)["kl"] for name in ("gptq", "alone-gptq")
    ]
    assert divergences[0] == pytest.approx(divergences[1], rel=0.2)


def test_only_one_block_is_in_memory_at_a_time(models, documents, tmp_path, monkeypatch):
    fill, seen, most = Buffer.fill, set(), []

    def watched(buffer, read):
        fill(buffer, read)
        seen.add(buffer)
        present = (own.weights[0].boxes[0].name for own in seen if own.shard.untyped_storage().nbytes())
        most.append(len({re.match(r"model\.(layers\.\d+|\w+)", name)[1] for name in present}))

    monkeypatch.setattr(Buffer, "fill", watched)
    quantize(models / "experts", documents, tmp_path)
    assert len(seen) > 8
    assert max(most) == 1


@pytest.mark.parametrize("flavor", ["compressed-tensors", "modelopt"])
def test_fused_matrices_share_a_scale_and_experts_that_are_never_chosen_are_calibrated(
    flavor, documents, tmp_path, monkeypatch
):
    monkeypatch.setattr(Scheme, "smoothed", False)  # so that the weights can be compared with the original's
    model = save_reference(tmp_path / "model", CONFIGS["hybrid"])
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias[:2] = -100
    model.save_pretrained(tmp_path / "model")
    gptq, rtn = (
        quantize(tmp_path / "model", documents, tmp_path / own, quantize__method=own, quantize__flavor=flavor)
        for own in ("gptq", "rtn")
    )
    scales = whole(opened(gptq).weights())
    for part in ("overall", "inputs"):
        assert len({scales[f"backbone.layers.2.mixer.{own}_proj.weight:{part}"][0].item() for own in "qkv"}) == 1
    for matrix in ("up_proj", "down_proj"):
        inputs = {scales[f"backbone.layers.1.mixer.experts.{e}.{matrix}.weight:inputs"][0].item() for e in range(8)}
        assert len(inputs) == 1
        assert 0 < min(inputs) < 1

    # Without rows of its own, GPTQ would only search for scales, and every weight would be nearest to its code.
    name = "backbone.layers.1.mixer.experts.0.up_proj.weight"
    errors = [(whole(opened(own).weights())[name] - files_of(tmp_path / "model")[name]).norm() for own in (gptq, rtn)]
    assert errors[0] > 1.1 * errors[1]


@pytest.mark.parametrize("flavor", ["compressed-tensors", "modelopt"])
def test_what_stays_unquantized_is_listed_and_unchanged(flavor, models, documents, tmp_path):
    how = {"quantize__skip": ["k_proj", "layers.1.*.experts.3.up_proj"], "quantize__flavor": flavor}
    out, original = quantize(models / "hybrid", documents, tmp_path, **how), files_of(models / "hybrid")
    written, quantization = files_of(out), opened(out).decoder.quantization
    changed = {name.removesuffix(".weight_scale") for name in written if name.endswith(".weight_scale")}
    assert {name.split(".", 2)[2] for name in changed} == {
        *("0.mixer.in_proj", "0.mixer.out_proj", "2.mixer.o_proj", "3.mixer.up_proj", "3.mixer.down_proj"),
        *("1.mixer.shared_experts.up_proj", "1.mixer.shared_experts.down_proj"),
    }
    for name, tensor in original.items():
        module = name.removesuffix(".weight")
        smoothed = module in ("backbone.layers.0.norm", "backbone.layers.3.norm")  # all that read them are quantized
        assert module in changed or same_bits(written[name], tensor) != smoothed
        if tensor.ndim > 1 and "embeddings" not in name:
            assert quantization.covers(module) == (module in changed), name


def test_a_vision_language_model_is_calibrated_on_its_images(pool, tmp_path):
    joined = {key.replace("__", "."): value for key, value in save_halves(tmp_path, CONFIGS["dense"]).items()}
    model, data = archspan.export(None, joined | {"out": tmp_path / "joined"}), write_captions(tmp_path)
    run = quantizing(model, data, tmp_path / "out", "nvfp4-weights", data__seq_len=96)
    out = pool.run(2, archspan.quantize, None, run | {"layout.vision.ranks": 1})[0]
    rtn = archspan.quantize(None, run | {"quantize.method": "rtn", "out": tmp_path / "rtn"})
    ours, theirs = (perplexity(own, data, eval__reference=model, data__seq_len=96)["kl"] for own in (out, rtn))
    assert 0 < ours < 0.6 * theirs
    assert all(name.startswith("language_model.model.layers") for name in files_of(out) if "_scale" in name)
    if not GPU:
        report = AutoModelForImageTextToText.from_pretrained(out, dtype=torch.bfloat16, output_loading_info=True)[1]
        assert not any(report.values())


def test_a_hybrid_is_quantized_and_gated_with_experts_spread_and_exported_from_a_pipeline(
    models, documents, mmlu, pool, tmp_path
):
    out = pool.run(4, archspan.quantize, None, quantizing(models / "hybrid", documents, tmp_path / "q", layout__ep=4))[
        0
    ]
    gate = on_text(out, mmlu, eval={"shots": 1, "reference": models / "hybrid", "max_kl": 1.0}, layout__ep=4)
    assert pool.run(4, archspan.eval, None, gate)[0]["gates"]["max_kl"]["passed"]
    again = pool.run(4, archspan.export, None, {"model.path": out, "out": tmp_path / "served", "layout.pp": 4})[0]
    first, second = files_of(out), files_of(again)
    assert first.keys() == second.keys()
    assert all(same_bits(first[name], second[name]) for name in first)
    assert "every scale is above zero" in json.loads((again / "export.json").read_text())["verified"]
    assert len(archspan.generate(None, {"model.path": again, "generate": {"prompt": "the", "max_tokens": 3}})) == 1


@pytest.mark.parametrize(
    ("kind", "how", "names", "readers"),
    [
        ("dense", {}, ["0.self_attn.q_proj.weight_packed", "0.self_attn.k_scale"], ["vLLM", "transformers"]),
        ("dense", {"format": "int4", "flavor": "modelopt"}, ["0.self_attn.k_proj.k_scale"], []),
        ("stacked", {}, ["0.block_sparse_moe.experts.7.up_proj.input_global_scale"], ["vLLM"]),
        ("experts", {"format": "fp8", "activations": False}, ["0.mlp.experts.7.gate_proj.weight_scale"], []),
        (
            "hybrid",
            {"flavor": "modelopt"},
            ["1.mixer.experts.7.up_proj.weight_scale_2", "2.mixer.v_proj.v_scale"],
            ["vLLM"],
        ),
    ],
)
def test_a_folder_has_the_names_that_vllm_reads_and_says_who_loads_it(
    kind, how, names, readers, models, documents, tmp_path
):
    out = archspan.quantize(
        None, on_text(models / kind, documents, out=tmp_path, quantize=how | {"method": "rtn", "kv_cache": True})
    )
    assert {*names} <= {name.partition("layers.")[2] for name in files_of(out)}
    assert json.loads((out / "export.json").read_text())["readers"] == readers


def test_rounding_weights_alone_needs_no_data(models, tmp_path):
    out = archspan.quantize(
        None, {"model.path": models / "dense", "out": tmp_path, "quantize": SCHEMES["int4"] | {"method": "rtn"}}
    )
    assert config_of(out)["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] == 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.path": None}, "data.path is not set"),
        ({"quantize.skip": ["attn"]}, "no layer matches 'attn'"),
        ({"quantize.skip": ["*"]}, "leaves no layer"),
        ({"quantize.format": "int4", "quantize.group_size": 128}, "groups of 128, which model.layers.0"),
        ({"quantize.format": "int4", "quantize.activations": True}, "int4 is for weights only"),
        ({"quantize": {"format": "fp8", "activations": False, "flavor": "modelopt"}}, "Use compressed-tensors"),
        ({"train.precision": "fp8"}, "round a quantized model twice"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(changes, message, models, documents, tmp_path):
    run = quantizing(models / "dense", documents, tmp_path / "out")
    assert message in refusal(archspan.quantize, None, run | {"quantize": {}} | changes)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_not_what_its_config_says_is_refused(models, documents, tmp_path):
    out = quantize(models / "dense", documents, tmp_path / "out", quantize__method="rtn")
    assert "in nvfp4 already" in refusal(quantize, out, documents, tmp_path / "twice")
    assert "[lora]" in refusal(
        archspan.train, None, run_settings(tmp_path / "run", documents, {}, model__path=out, lora={})
    )
    tensors, fields = files_of(out), config_of(out)
    assert "quantize.kv_cache" in refusal(perplexity, out, documents, quantize__kv_cache=True)
    assert "is not quantized" in refusal(perplexity, models / "dense", documents, quantize__format="int4")
    tensors[missing := "model.layers.1.mlp.up_proj.input_global_scale"].zero_()
    save_file(tensors, out / "model.safetensors")
    assert missing in refusal(perplexity, out, documents)
    del tensors[missing]
    save_file(tensors, out / "model.safetensors")
    assert missing in refusal(perplexity, out, documents)
    shutil.copy(models / "dense/model.safetensors", out)
    assert "no scales" in refusal(perplexity, out, documents)
    fields["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"] = False
    (out / "config.json").write_text(json.dumps(fields))
    assert "asymmetric float4" in refusal(perplexity, out, documents)
