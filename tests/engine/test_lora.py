"""LoRA computes what PEFT computes, and exports what PEFT and transformers load."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import archspan
from archspan.checkpoint.model import find_checkpoint
from tests.reference import (
    gradients_of,
    loss_and_gradients,
    open_engine,
    random_samples,
    reference_loss,
    save_reference,
)
from tests.small import GRANITE_MOE, LLAMA, NEMOTRON_H, QWEN3, QWEN3_MOE, column, distance, run_settings, stored, worst

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def adapter_of(model):
    learning = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name.removeprefix("base_model.model.").replace(".default", ""): weight for name, weight in learning}


@pytest.mark.parametrize("targets", [ALL, ["q_proj", "v_proj"], ["k_proj", "up_proj", "o_proj"]], ids=" ".join)
def test_gradients_agree_with_peft(targets, tmp_path):
    config = LoraConfig(r=4, lora_alpha=12, target_modules=targets, init_lora_weights=False)
    reference = get_peft_model(save_reference(tmp_path, LLAMA), config)
    engine = open_engine({"model.path": tmp_path, "lora": {"rank": 4, "alpha": 12, "targets": targets}})
    for box, tensor in engine.state()["weights"]:
        tensor.copy_(adapter_of(reference)[box.name].detach())

    samples = random_samples([(20, 30), (64,)])
    loss, gradients = loss_and_gradients(engine, samples)
    expected = reference_loss(reference, samples)
    expected.backward()
    assert distance(loss, expected) < 1e-5
    assert worst(gradients, {name: weight.grad for name, weight in adapter_of(reference).items()}) < 1e-4


def test_both_exports_give_the_loss_of_a_run_on_split_weights(pool, documents, tmp_path):
    base = save_reference(tmp_path / "base", QWEN3)
    run = run_settings(tmp_path / "run", documents, {}, model__path=tmp_path / "base", lora__rank=4, optimizer__lr=0.02)
    pool.run(4, archspan.train, None, run | {"layout.tp": 2, "layout.shard": "full"})
    for kind in ("weights", "mean", "square"):
        assert all(".lora_" in name for name in stored(tmp_path / "run", kind))
    archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "merged"})
    archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "adapter", "export.adapter": True})

    samples, trained = random_samples([(40,)] * 2), stored(tmp_path / "run")
    engine = open_engine({"model.path": tmp_path / "base", "lora.rank": 4})
    for box, tensor in engine.state()["weights"]:
        tensor.copy_(trained[box.name])
    loss, _ = loss_and_gradients(engine, samples)
    assert distance(reference_loss(base, samples), loss) > 1e-3
    assert distance(reference_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), samples), loss) < 1e-5
    assert distance(reference_loss(PeftModel.from_pretrained(base, tmp_path / "adapter"), samples), loss) < 1e-5


@pytest.mark.parametrize("config", [QWEN3_MOE, GRANITE_MOE, NEMOTRON_H], ids=lambda config: config["model_type"])
def test_adapted_experts_and_scans_are_those_of_the_merged_model(config, documents, tmp_path):
    base = save_reference(tmp_path / "base", config)
    run = run_settings(tmp_path / "run", documents, {}, model__path=tmp_path / "base", lora__rank=4, optimizer__lr=0.02)
    archspan.train(None, run)
    merged = AutoModelForCausalLM.from_pretrained(
        archspan.export(None, {"model.path": run["out"], "out": tmp_path / "m"})
    )

    samples, trained = random_samples([(40,)] * 2), find_checkpoint(run["out"], "out")
    loss, gradients = loss_and_gradients(
        open_engine({"model.path": tmp_path / "base", "lora.rank": 4}, trained), samples
    )
    (expected := reference_loss(merged, samples)).backward()
    assert distance(loss, expected) < 1e-5 < 1e-3 < distance(reference_loss(base, samples), expected)
    adapter, by_chain_rule = stored(run["out"]), {}
    for name, gradient in gradients_of(merged).items():
        down, up = (name.removesuffix("weight") + f"lora_{half}.weight" for half in "AB")
        if down in adapter:
            by_chain_rule |= {down: 2 * adapter[up].mT @ gradient, up: 2 * gradient @ adapter[down].mT}
    assert worst(gradients, by_chain_rule) < 1e-4

    export = {"model.path": run["out"], "out": tmp_path / "adapter", "export.adapter": True}
    if config is QWEN3_MOE:
        assert (
            distance(reference_loss(PeftModel.from_pretrained(base, archspan.export(None, export)), samples), loss)
            < 1e-5
        )
    else:
        with pytest.raises(archspan.InputError, match=r"PEFT has no place for .* merged"):
            archspan.export(None, export)


@pytest.mark.parametrize("targets", [["w2"], ["w1"], ["w1", "w3"], ["w3", "w2"], ["q_proj", "w1", "w3"]], ids=" ".join)
def test_an_adapter_of_some_of_the_experts_matrices_loads_whole_in_peft_or_is_refused(targets, documents, tmp_path):
    base = save_reference(tmp_path / "base", QWEN3 | {"model_type": "mixtral", "num_hidden_layers": 1})
    options = {"model__path": tmp_path / "base", "lora__targets": targets, "optimizer__lr": 0.02, "train__steps": 2}
    archspan.train(None, run_settings(tmp_path / "run", documents, {}, **options))
    export = {"model.path": tmp_path / "run", "out": tmp_path / "out"}
    if targets != ["w2"]:
        with pytest.raises(archspan.InputError, match="PEFT has no place"):
            archspan.export(None, export | {"export.adapter": True})
        return
    merged, samples = AutoModelForCausalLM.from_pretrained(archspan.export(None, export)), random_samples([(40,)])
    expected = reference_loss(merged, samples)
    adapted = PeftModel.from_pretrained(
        base, archspan.export(None, export | {"export.adapter": True, "out": tmp_path / "a"})
    )
    assert distance(reference_loss(adapted, samples), expected) < 1e-5


def test_frozen_matrices_are_stored_in_fp8_and_have_no_gradient():
    engine = open_engine({"model.config": QWEN3, "lora.rank": 4, "train.precision": "fp8"})
    frozen = [buffer for buffer in engine.stages.buffers if not buffer.learns]
    dtypes = {weight.dtype for buffer in frozen for weight in buffer.weights if weight.projection}
    assert dtypes == {torch.float8_e4m3fn}
    assert not any(hasattr(buffer, "gradient") or buffer in engine.optimizer.state for buffer in frozen)


def test_fp8_frozen_weights_follow_the_loss_curve_of_bf16(documents, tmp_path):
    for precision in ("bf16", "fp8"):
        options = {"lora__rank": 8, "train__precision": precision, "train__steps": 12, "optimizer__lr": 3e-3}
        archspan.train(None, run_settings(tmp_path / precision, documents, **options))
    losses = column(tmp_path / "bf16", "loss")
    assert losses[-1] < losses[0] - 0.5
    assert column(tmp_path / "fp8", "loss") == pytest.approx(losses, rel=0.01)


def test_a_run_is_refused_once_its_frozen_weights_have_changed(documents, tmp_path):
    base = save_reference(tmp_path / "base", QWEN3)
    archspan.train(None, run_settings(tmp_path / "run", documents, {}, model__path=tmp_path / "base", lora__rank=4))
    base.bfloat16().float().save_pretrained(tmp_path / "base")
    with pytest.raises(archspan.InputError, match="no longer those that the run began with"):
        archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "merged"})


def test_an_unknown_target_is_refused_with_the_known_ones(documents, tmp_path):
    with pytest.raises(archspan.InputError, match=r"lora.targets.*'query'.*q_proj, k_proj"):
        archspan.train(None, run_settings(tmp_path / "run", documents, lora__targets=["query"]))
