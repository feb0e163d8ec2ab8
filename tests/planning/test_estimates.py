"""The planner against measurements, against the engine's own tensors, and on the choices that it makes."""

import json
import subprocess

import pytest
import torch

import archspan
from archspan.config.load import load_settings, parse_overrides
from archspan.engine.engine import Engine
from archspan.engine.placing import towers_of
from archspan.jobs.inputs import open_inputs, resolved_course
from archspan.jobs.one_share import ImaginedWorld
from archspan.parallel.pipeline import warm_up
from tests.jobs.running import assert_same_losses, record, refusal
from tests.small import NEMOTRON_H, QWEN3, QWEN3_MOE, command, run_settings

ONE = "ranks=1 cluster.gpu=h200 train.global_batch=8 optimizer.state=bf16 layout.pp=1 layout.ep=1 train.recompute=none"


def planned(words):
    recipe, *rest = words.split()
    return archspan.plan(recipe, parse_overrides([*ONE.split(), "layout.shard_within=1", *rest]))


@pytest.mark.parametrize(
    ("words", "gib", "tokens_per_s"),
    [
        ("qwen3-8b train.micro_batch=3", 128.2, 20254),
        ("qwen3-8b train.micro_batch=3 train.precision=bf16", 119.7, 12392),
        ("qwen3-8b train.micro_batch=6 lora.rank=16", 120.7, 26323),
        ("qwen3-8b train.recompute=selective cluster.gpu=h100", 75.9, 17246),
        ("qwen3-0.6b optimizer.name=muon", 44.4, 122550),
        ("qwen3-30b-a3b model.config.num_hidden_layers=8", 79.4, 127432),
        ("nemotron-3-nano model.config.num_hidden_layers=9", 78.0, 141492),
    ],
)
def test_the_runs_that_the_rates_were_fitted_to_are_reproduced(words, gib, tokens_per_s):
    given = planned(words)["given"]
    assert given["fits"]
    assert given["peak_memory_gib"] == pytest.approx(gib, rel=0.02)
    assert given["tokens_per_s"] == pytest.approx(tokens_per_s, rel=0.06)


@pytest.mark.parametrize(
    ("words", "gib", "seconds"),
    [
        ("qwen3-8b ranks=4 layout.tp=4 train.global_batch=4 train.micro_batch=4", 59.9, 0.241),
        ("qwen3-8b ranks=4 layout.pp=4 train.micro_batch=1", 59.7, 0.460),
        ("qwen3-8b ranks=8 layout.shard=full train.global_batch=16 train.micro_batch=2", 57.6, 0.473),
        ("qwen3-0.6b data.seq_len=16384 train.global_batch=2 train.micro_batch=1 train.recompute=full", 15.6, 0.669),
    ],
)
def test_so_are_the_shares_of_larger_jobs(words, gib, seconds):
    given = planned(f"{words} optimizer.state=fp32 layout.shard_within=job")["given"]
    assert given["peak_memory_gib"] == pytest.approx(gib, rel=0.05)
    assert given["seconds"]["compute"] == pytest.approx(seconds, rel=0.06)


def test_a_teacher_needs_no_weights_to_be_planned_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    settings = run_settings("unused", "mock", ranks=2, cluster__gpu="h100", train__micro_batch=1)
    teaching = {"train.objective": "distill", "teacher.path": tmp_path}
    alone, taught = (archspan.plan(None, settings | own)["given"]["memory_gib"] for own in ({}, teaching))
    assert taught["weights"] > 1.9 * alone["weights"]
    assert archspan.plan(None, settings | teaching | {"model.path": tmp_path}, measure=True)["measured"]["compute"] > 0


@pytest.mark.parametrize(
    ("words", "micro_batch"),
    [
        ("", 3),
        ("train.global_batch=4", 2),  # two passes either way
        ("train.recompute=full", 8),
        ("cluster.gpu=h100 train.recompute=selective", 1),
        ("ranks=16 train.global_batch=128 layout.pp=4", 2),  # 16 micro-batches fill four stages
    ],
)
def test_the_default_micro_batch_fills_the_gpu_without_overfilling_it(words, micro_batch):
    assert planned(f"qwen3-8b {words}")["given"]["settings"]["train.micro_batch"] == micro_batch


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (QWEN3, "layout.tp=2 layout.pp=2 train.precision=bf16"),
        (QWEN3, "layout.shard_within=2 optimizer.name=muon optimizer.state=bf16 train.precision=bf16"),
        (QWEN3_MOE, "layout.ep=2 layout.cp=2"),
        (NEMOTRON_H, "layout.ep=4 layout.tp=2 layout.pp=2 lora.rank=8"),
    ],
)
def test_weights_gradients_and_moments_are_those_that_the_engine_allocates(config, words):
    wide = config | {
        "hidden_size": 512,
        "moe_intermediate_size" if "num_experts_per_tok" in config else "intermediate_size": 512,
    }
    given = run_settings("unused", "mock", wide, ranks=8, cluster__gpu="h100") | parse_overrides(
        [*words.split(), "out="]
    )
    inputs, held = open_inputs(load_settings(None, given), 8, 8), []
    for rank in (0, 7):
        settings, world = resolved_course(inputs).settings, ImaginedWorld(torch.device("cpu"), rank, 8, 8)
        engine = Engine(towers_of(inputs.model.decoder, settings, inputs.placement, world.device), settings, world)
        tensors = [buffer.shard for buffer in engine.stages.buffers]
        tensors += [
            own for buffer, state in engine.optimizer.state.items() for own in (buffer.gradient, *state.values())
        ]
        held.append(sum({own.untyped_storage().data_ptr(): own.untyped_storage().nbytes() for own in tensors}.values()))
    parts = archspan.plan(None, given)["given"]["memory_gib"]
    expected = (parts["weights"] + parts["gradients"] + parts["optimizer"]) * 2**30
    assert min(abs(own / expected - 1) for own in held) < 0.05


def test_a_lane_is_as_far_ahead_as_one_forward_one_backward_needs():
    assert [warm_up(1, 16, 4, after) for after in (3, 2, 1, 0)] == [3, 2, 1, 0]
    assert warm_up(2, 16, 4, 3) == 2 * 3 + 4  # Narayanan et al. 2021: 2 (p - 1) + (v - 1) p


def test_every_ranked_layout_is_one_that_the_trainer_takes_and_the_fastest_that_fit_come_first(capsys):
    result = archspan.plan("qwen3-30b-a3b", {"cluster.gpu": "h100", "cluster.nodes": 2, "train.tokens": 10**11})
    rows = result["layouts"]
    assert [(not row["fits"], row["fits"] and row["step_time"]) for row in rows] == sorted(
        (not row["fits"], row["fits"] and row["step_time"]) for row in rows
    )
    assert all(row["fits"] == (row["needed_gib"] <= 79.2) for row in rows)
    assert rows[0]["days"] == pytest.approx(10**11 / rows[0]["tokens_per_s"] / 86400)
    pasted = parse_overrides(capsys.readouterr().out.splitlines()[-1].split())
    assert pasted == rows[0]["settings"]
    for row in rows[:: len(rows) // 5]:
        assert (
            open_inputs(load_settings("qwen3-30b-a3b", row["settings"] | {"out": None}), 16, 8).placement.dp
            == row["dp"]
        )


def test_a_layout_that_cannot_fit_is_refused_with_one_that_does():
    overrides = {"cluster.gpu": "h100", "train.micro_batch": 4}
    message = refusal(archspan.plan, "qwen3-8b", overrides)
    offered = parse_overrides(message.partition("This would fit: ")[2].split())
    assert archspan.plan("qwen3-8b", overrides | offered)["given"]["fits"]
    assert "No layout of 1 GPU(s) fits" in refusal(archspan.plan, "qwen3-8b", {"cluster.gpu": "h100", "ranks": 1})
    assert "no FP8" in refusal(archspan.plan, "qwen3-8b", {"cluster.gpu": "a100"})


def test_one_sequence_is_no_faster_on_a_pipeline_than_on_one_gpu():
    alone, spread = (
        planned(f"qwen3-0.6b train.global_batch=1 {own}")["given"] for own in ("", "ranks=4 layout.pp=4 layout.vp=4")
    )
    assert spread["step_time"] > 0.9 * alone["step_time"]  # only the update is shared out


def test_a_users_own_figures_count():
    slow = {"cluster.gpu": "h100", "cluster.nodes": 2, "layout.shard": "full"}
    usual, slower = (
        archspan.plan("qwen3-8b", slow | own)["given"] for own in ({}, {"cluster.figures.network_gb_s": 2})
    )
    assert slower["seconds"]["communication"] > 5 * usual["seconds"]["communication"]
    assert slower["seconds"]["compute"] == usual["seconds"]["compute"]
    assert "bf16_tflops" in refusal(archspan.plan, "qwen3-8b", {"cluster.figures.memory_gib": 24})


def test_short_documents_at_hand_shorten_the_time_and_not_the_memory(documents):
    data = {"model.tokenizer": "bytes", "data.path": documents, "data.seq_len": 2048, "data.isolate_documents": True}
    full, short = (planned_with(own)["given"] for own in (data | {"data.path": "mock"}, data))
    assert short["peak_memory_gib"] == full["peak_memory_gib"]
    assert short["step_time"] < 0.9 * full["step_time"]


def planned_with(overrides):
    return archspan.plan("qwen3-0.6b", overrides | {"cluster.gpu": "h200", "ranks": 1, "train.micro_batch": 16})


def test_json_is_all_that_is_printed(documents):
    settings = run_settings("unused", documents, ranks=4, cluster__gpu="b200")

    done = subprocess.run([*command("plan", settings), "--json"], capture_output=True, text=True)
    assert {row["dp"] for row in json.loads(done.stdout)["layouts"]} == {1, 2, 4}


@pytest.mark.parametrize(
    "words",
    [
        "layout.pp=2 layout.ep=2 layout.tp=2",
        "layout.cp=2 layout.ep=4 layout.shard=full",
        "layout.tp=4 model.config.num_hidden_layers=30",
    ],
)
def test_one_ranks_share_is_measured_without_the_others(words, caplog):
    settings = run_settings("unused", "mock", QWEN3_MOE, ranks=8, cluster__gpu="h100") | parse_overrides(words.split())
    measured = archspan.plan(None, settings, measure=True)["measured"]
    assert measured.keys() == {"peak_memory_gib", "compute"}
    assert min(measured.values()) > 0
    assert "non-finite" not in caplog.text


def test_auto_replaces_a_bases_layout_keeps_what_is_stated_and_leaves_the_result_alone(
    pool, documents, unbroken, tmp_path
):
    assert load_settings("qwen3-30b-a3b", {"layout.tp": 2, "layout.auto": True}).layout.model_dump(
        exclude_unset=True
    ) == {
        "auto": True,
        "tp": 2,
    }
    settings = run_settings(tmp_path, documents, train__steps=8, layout__auto=True, layout__cp=2)
    pool.run(4, archspan.train, None, settings)
    first = archspan.plan(None, settings | {"ranks": 4, "cluster.gpu": "h100"})["layouts"][0]["settings"]
    used = record(tmp_path)["layouts"][0]
    assert [used[key] for key in ("cp", "tp", "pp")] == [2, first["layout.tp"], first["layout.pp"]]
    assert_same_losses(tmp_path, unbroken)
