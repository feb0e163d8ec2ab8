"""The defaults that follow a GPU's memory, for Qwen3-8B."""

import pytest
import torch

from archspan.config.load import load_settings, parse_overrides
from archspan.config.rules import Placement
from archspan.engine import memory
from archspan.models.config import decoder_of

H200, H100 = 139.8, 79.2
FP8 = "train.precision=fp8 optimizer.state=bf16"


@pytest.mark.parametrize(
    ("ranks", "words", "copies", "measured"),
    [
        (1, f"{FP8} train.micro_batch=3", 2, 125.9),
        (1, f"{FP8} train.micro_batch=1 train.recompute=selective", 0, 75.9),
        (1, "train.precision=bf16 optimizer.state=bf16 train.micro_batch=3", 0, 119.7),
        (16, "train.precision=fp8 train.micro_batch=3", 2, 116.4),
    ],
)
def test_peaks_measured_on_an_h200_lie_within_the_reserve_above_the_estimate(ranks, words, copies, measured):
    settings = load_settings("qwen3-8b", parse_overrides(words.split()))
    decoder = decoder_of(settings.model.config)
    needs = memory.estimate(decoder, Placement(decoder.sizes, settings.layout, ranks, 8), settings)
    estimate = needs.state + copies * needs.fp8_copy + settings.train.micro_batch * needs.sequence
    assert 0 < measured * 2**30 - estimate < memory.RESERVE


@pytest.mark.parametrize(
    ("gib", "ranks", "words", "micro_batch", "copies"),
    [
        (H200, 1, FP8, 3, 2),
        (H200, 1, f"{FP8} train.global_batch=2", 2, 2),
        (H200, 1, f"{FP8} train.recompute=full", 8, 2),
        (H100, 1, f"{FP8} train.recompute=selective", 1, 0),
        (H100, 16, "train.precision=fp8 train.recompute=selective", 1, 1),
        (H200, 16, f"{FP8} layout.pp=4", 2, 2),  # 32 samples a replica, and 16 micro-batches to fill four stages
    ],
)
def test_defaults_fill_the_gpu_without_overfilling_it(gib, ranks, words, micro_batch, copies, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: gib * 2**30 - memory.RESERVE)
    settings, gpu = load_settings("qwen3-8b", parse_overrides(words.split())), torch.device("cuda")
    decoder = decoder_of(settings.model.config)
    placement = Placement(decoder.sizes, settings.layout, ranks, 8)
    assert memory.default_micro_batch(decoder, placement, settings, gpu) == micro_batch
    settings = load_settings("qwen3-8b", parse_overrides([*words.split(), f"train.micro_batch={micro_batch}"]))
    assert memory.default_fp8_copies(memory.estimate(decoder, placement, settings), settings, gpu) == copies
