"""Distillation, and training that simulates quantization."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import archspan
from archspan.config.load import load_settings
from archspan.engine.engine import Engine
from archspan.engine.placing import towers_of
from archspan.jobs.inputs import open_inputs
from archspan.jobs.rendezvous import choose_device
from archspan.nn import head
from archspan.parallel.world import World
from tests.generating import opened
from tests.jobs.running import assert_identical, refusal
from tests.quantized import CONFIGS, SCHEMES, config_of, files_of, perplexity, quantize, same_bits
from tests.reference import gradients_of, loss_and_gradients, random_samples, save_reference
from tests.small import GPU, column, run_settings, whole, worst

SAMPLES = random_samples([(20, 13), (40,)])


def tuning(out, documents, student, teacher=None, **more):
    taught = {"train__objective": "distill", "teacher__path": teacher} if teacher else {}
    return run_settings(out, documents, {}, model__path=student, model__tokenizer=None, **taught | more)


def engine_of(run):
    inputs, world = open_inputs(settings := load_settings(None, run)), World(choose_device(0))
    towers = towers_of(inputs.model.decoder, settings, inputs.placement, world.device, inputs.teacher.decoder)
    engine = Engine(towers, settings, world)
    engine.load(inputs.base(), None, inputs.teacher.weights())
    return engine


def reference_divergence(student, teacher):
    documents = [own for sample in SAMPLES for own in torch.from_numpy(sample.tokens).split(list(sample.lengths))]
    ours, theirs = (
        torch.cat([model(own[None]).logits[0] for own in documents])[:, :263] for model in (student, teacher)
    )
    loss = torch.nn.functional.kl_div(ours.log_softmax(1), theirs.detach().softmax(1), reduction="batchmean")
    loss.backward()
    return loss.item()


def in_transformers(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def test_the_loss_and_its_gradient_are_the_divergence_from_a_wider_teacher_chunk_by_chunk(
    models, documents, tmp_path, monkeypatch
):
    monkeypatch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 2 * 16 * 272))
    teacher = save_reference(tmp_path / "teacher", CONFIGS["llama"] | {"vocab_size": 300})
    student = in_transformers(models / "stacked")
    engine = engine_of(tuning(tmp_path / "run", documents, models / "stacked", tmp_path / "teacher"))
    loss, gradients = loss_and_gradients(engine, SAMPLES)
    assert loss == pytest.approx(reference_divergence(student, teacher), rel=1e-5)
    assert worst(gradients, gradients_of(student)) < 1e-4


@pytest.mark.parametrize("scheme", ["nvfp4-weights", "int4"])
def test_a_quantized_students_gradient_is_that_of_its_rounded_weights(scheme, models, documents, tmp_path):
    out = quantize(models / "llama", documents, tmp_path / "quantized", scheme)
    student, rounded = in_transformers(models / "llama"), whole(opened(out).weights())
    student.load_state_dict({name: tensor for name, tensor in rounded.items() if ":" not in name})
    loss, gradients = loss_and_gradients(engine_of(tuning(tmp_path / "run", documents, out, models / "dense")), SAMPLES)
    assert loss == pytest.approx(reference_divergence(student, in_transformers(models / "dense")), rel=1e-5)
    assert worst(gradients, gradients_of(student)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "scheme", "flavor"),
    [
        ("dense", "nvfp4", "compressed-tensors"),
        ("stacked", "int4", "compressed-tensors"),
        ("experts", "fp8", "modelopt"),
        ("hybrid", "nvfp4-weights", "modelopt"),
    ],
)
def test_distilling_wins_accuracy_back_and_exports_what_was_trained(kind, scheme, flavor, models, documents, tmp_path):
    how = {"quantize__method": "rtn", "quantize__flavor": flavor, "quantize__kv_cache": kind == "dense"}
    student, rate = (
        quantize(models / kind, documents, tmp_path / "student", scheme, **how),
        2e-4 if scheme == "fp8" else 1e-3,
    )
    run = tuning(tmp_path / "run", documents, student, models / kind, train__steps=30, optimizer__lr=rate)
    archspan.train(None, run)
    served = archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "served"})
    before, after = (perplexity(own, documents, eval__reference=models / kind)["kl"] for own in (student, served))
    assert after < 0.9 * before

    assert config_of(served) == config_of(student)
    first, second = files_of(student), files_of(served)
    assert {name: own.shape for name, own in first.items()} == {name: own.shape for name, own in second.items()}
    assert any(
        not same_bits(first[name], second[name])
        for name in first
        if first[name].dtype != torch.bfloat16 and "scale" not in name
    )
    trained, written = whole(opened(tmp_path / "run").weights()), whole(opened(served).weights())
    for name in (name for name in trained if f"{name}:scales" in trained):
        torch.testing.assert_close(written[name], trained[name], rtol=5e-7, atol=0)


def test_a_run_is_evaluated_as_it_was_trained(models, documents, tmp_path):
    run = tuning(tmp_path, documents, models / "dense", quantize=SCHEMES["nvfp4"], optimizer__lr=0.01)
    archspan.train(None, run | {"data.validation": documents})
    measured = torch.tensor(perplexity(tmp_path, documents, eval__limit=None)["score"]).log().item()
    assert measured == pytest.approx(column(tmp_path, "val_loss")[-1], rel=2e-3)
    assert column(tmp_path, "loss")[-1] < column(tmp_path, "loss")[0]
    assert not (tmp_path / ".partial").exists()


@pytest.mark.skipif(GPU, reason="sums on a GPU have no fixed order")
def test_quantization_aware_training_resumes_exactly_and_only_as_it_was(models, documents, tmp_path):
    whole_run, parts = (
        tuning(tmp_path / own, documents, models / "hybrid", models / "dense", quantize={"samples": 8}) for own in "ab"
    )
    archspan.train(None, whole_run)
    archspan.train(None, parts | {"train.stop_at": 2})
    assert "[quantize] is not as it was" in refusal(archspan.train, None, parts | {"quantize.format": "fp8"})
    assert "teacher.path" in refusal(archspan.train, None, parts | {"teacher.path": models / "llama"})
    archspan.train(tmp_path / "b/config.toml")
    assert_identical(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher.path": None}, "needs a model in teacher.path"),
        ({"train.objective": "next_token"}, "teacher.path is set"),
        ({"model.init": "random", "model.config.vocab_size": 400}, "has a vocabulary of 263 tokens"),
        ({"layout.teacher.ranks": 1}, "leaves the language model none"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(changes, message, models, documents, tmp_path):
    run = tuning(tmp_path / "run", documents, models / "dense", models / "llama")
    assert message in refusal(archspan.train, None, run | changes)


def test_a_teacher_with_other_tokens_is_refused(models, documents, tmp_path):
    save_reference(tmp_path / "teacher", CONFIGS["dense"])
    path = tmp_path / "teacher/tokenizer.json"
    path.write_text(path.read_text().replace('"a": 97', '"b": 97').replace('"b": 98', '"a": 98'))
    assert "token 97" in refusal(
        archspan.train, None, tuning(tmp_path / "run", documents, models / "dense", path.parent)
    )
