"""Routing: what is balanced, what is reported, and that no row is lost on its way to an expert."""

from itertools import accumulate, combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import archspan
from archspan.checkpoint.model import open_model
from archspan.config.load import load_settings
from archspan.config.schema import ModelSettings
from archspan.nn.block import Parts
from archspan.nn.cached import Cache, CachedContext
from archspan.nn.dispatch import through_experts
from archspan.parallel.group import Group
from archspan.parallel.pipeline import balance
from tests.reference import (
    gradients_of,
    joined,
    loss_and_gradients,
    open_engine,
    random_samples,
    reference_loss,
    save_reference,
)
from tests.small import GPU, NEMOTRON_H, QWEN3_MOE, distance, metrics, run_settings, stored, whole, worst

LENGTHS = [(30,), (50,), (7,)]  # in micro-batches of two, so with filler


def router_outputs(model, sample):
    """What each router gives for a sample: logits, weights and experts."""
    outputs = []
    routers = [module for name, module in model.named_modules() if name.endswith(".gate")]
    hooks = [router.register_forward_hook(lambda _, __, output: outputs.append(output)) for router in routers]
    model(torch.from_numpy(sample.tokens)[None])
    for hook in hooks:
        hook.remove()
    return outputs


def step(engine, samples):
    (batch,) = engine.loader.batches(samples.__getitem__, [range(len(samples))])
    return engine.gradient(batch, "")


def counts_of(model, samples):
    chosen = zip(*([output[2] for output in router_outputs(model, sample)] for sample in samples), strict=True)
    return torch.stack([torch.cat(layer).flatten().bincount(minlength=8) for layer in chosen]).double()


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_balancing_loss_is_transformers_for_each_layer_and_sample(recompute, tmp_path):
    model, samples = save_reference(tmp_path, QWEN3_MOE), random_samples(LENGTHS)
    expected = 0
    for sample in samples:
        layers = [load_balancing_loss_func((logits,), 8, 3) for logits, *_ in router_outputs(model, sample)]
        expected += torch.stack(layers).mean() * len(sample.tokens) / 87
    (reference_loss(model, samples) + 0.1 * expected).backward()

    engine = open_engine({"model.path": tmp_path, "train.micro_batch": 2, "train.recompute": recompute})
    loss, gradients = loss_and_gradients(engine, samples)
    assert distance(loss, reference_loss(model, samples)) < 1e-5
    assert worst(gradients, gradients_of(model)) < 1e-4

    counts = counts_of(model, samples)
    loads = counts / counts.mean(1, keepdim=True)
    assert step(engine, samples).figures == pytest.approx(
        {
            "balance_loss": expected.item(),
            "expert_load_max": loads.max().item(),
            "expert_load_min": loads.min().item(),
            "expert_load_std": loads.std(correction=0).item(),
        },
        rel=1e-5,
    )


def test_a_correction_bias_moves_against_its_experts_load_unless_the_step_is_skipped(tmp_path):
    model, samples = save_reference(tmp_path, NEMOTRON_H), random_samples(LENGTHS)
    engine = open_engine({"model.path": tmp_path, "train.micro_batch": 2, "train.balance_rate": 0.01})

    def biases():
        return torch.stack([x for name, x in joined(engine.state()["weights"]).items() if "correction" in name]).cpu()

    before, norm, counts = biases(), step(engine, samples).norm, counts_of(model, samples)
    engine.update(0.0, norm * torch.inf, 1)
    assert biases().equal(before)
    engine.update(0.0, norm, 1)
    assert distance(biases() - before, 0.01 * (counts.mean(1, keepdim=True) - counts).sign()) < 1e-5


def test_the_correction_bias_evens_out_the_loads_and_is_exported_in_fp32(documents, tmp_path):
    options = {"train__steps": 12, "optimizer__lr": 0, "train__balance_rate": 0.005, "optimizer__state": "bf16"}
    archspan.train(None, run_settings(tmp_path / "run", documents, NEMOTRON_H, **options))
    first, *_, last = metrics(tmp_path / "run")
    assert last["expert_load_std"] < 0.6 * first["expert_load_std"]
    out = archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "model", "export.dtype": "bf16"})
    exported, name = whole(open_model(ModelSettings(path=str(out)), 0).weights()), "backbone.layers.1.mixer.gate."
    assert exported[name + "weight"].dtype == torch.bfloat16
    assert exported[name + "e_score_correction_bias"].equal(stored(tmp_path / "run")[name + "e_score_correction_bias"])


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_every_row_reaches_each_of_its_experts_however_uneven_the_loads(rows, count, each, all_alike):
    def experts(x, context, segments, weights):
        owner = segments.owners.repeat_interleave(len(x) // len(segments.owners))
        assert owner[: segments.bounds[-1]].equal(torch.arange(count).repeat_interleave(segments.bounds.diff()).int())
        return x * (weights * (owner + 1))[:, None]

    generator, context = (
        torch.Generator().manual_seed(0),
        CachedContext(Cache(1, rows), torch.zeros(1, rows), torch.zeros(1)),
    )
    chosen = torch.rand(1 if all_alike else rows, count, generator=generator).argsort()[:, :each].expand(rows, -1)
    x, weights = torch.randn(rows, 3, generator=generator), torch.rand(chosen.shape, generator=generator)
    result = through_experts(x, chosen, weights, experts, count, None, Group(), False, context)
    assert distance(result, x * (weights * (chosen + 1)).sum(1, keepdim=True)) < 1e-6


def test_a_hybrids_stages_are_cut_by_cost_rather_than_by_count():
    decoder = open_model(load_settings("nemotron-3-nano").model, 0).decoder
    costs = [block.flops(4096) for block in decoder.blocks(Parts())]
    cuts = balance(costs, 4)
    sums = [0, *accumulate(costs)]
    every_way = (pairwise((0, *ends, sums[-1])) for ends in combinations(sums, 3))
    assert max(sums[cut.stop] - sums[cut.start] for cut in cuts) == min(max(b - a for a, b in way) for way in every_way)
    assert len(cuts[-1]) < len(cuts[0]) - 3  # the head costs as much as several layers


def test_flops_count_the_experts_in_use():
    decoder = open_model(load_settings("qwen3-30b-a3b").model, 0).decoder
    in_use = 48 * 2048 * (2 * 4096 + 2 * 512 + 128 + 8 * 3 * 768) + 151936 * 2048
    assert sum(block.flops(4096) for block in decoder.blocks(Parts())) == 6 * in_use + 48 * 6 * 4096 * 4096


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_without_expert_parallelism_the_host_never_waits_in_a_pass(precision):
    engine = open_engine({"model.config": NEMOTRON_H, "train.precision": precision})
    (batch,) = engine.loader.batches(random_samples([(40, 24)]).__getitem__, [range(1)])
    engine.runner.run(batch, True)  # the first pass sends constants to the GPU
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = engine.runner.run(batch, True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
