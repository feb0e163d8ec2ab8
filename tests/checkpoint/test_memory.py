"""No rank holds the whole model while loading, saving or exporting. `pytest -s` prints the figures."""

import ctypes
import gc
import re
from pathlib import Path
from unittest.mock import patch

import pytest

import archspan
from archspan.engine.engine import Engine
from archspan.jobs.loop import Loop
from tests.small import GPU, QWEN3, run_settings

RANKS, LAYERS, HIDDEN, WIDE, WORDS = 4, 16, 512, 2048, 2048
CONFIG = QWEN3 | {
    "vocab_size": WORDS,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDE,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
MODEL = 4 * HIDDEN * (WORDS + LAYERS * (4 * HIDDEN + 3 * WIDE)) / 2**20  # MiB in fp32
SHARE = MODEL / RANKS


class Meter:
    """The kernel's count of resident memory, mapped files included, in MiB above what the process had before."""

    def __init__(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        self.peak()
        self.before, self.peaks = self.read("VmRSS"), []

    def read(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def peak(self):
        """Since the last call."""
        highest = self.read("VmHWM")
        Path("/proc/self/clear_refs").write_text("5")
        return highest

    def after(self, function):
        def measured(*arguments, **more):
            function(*arguments, **more)
            self.peaks.append(round(self.peak() - self.before))

        return measured


def peaks_of_training(settings):
    meter = Meter()
    with patch.object(Engine, "load", meter.after(Engine.load)), patch.object(Loop, "run", meter.after(Loop.run)):
        archspan.train(None, settings)
    return meter.peaks


def peaks_of_export(settings):
    meter = Meter()
    meter.after(archspan.export)(None, settings)
    return meter.peaks


@pytest.mark.skipif(GPU or not Path("/proc/self/clear_refs").exists(), reason="it reads Linux's count of host memory")
def test_no_rank_holds_the_whole_model_while_loading_saving_or_exporting(pool, tmp_path):
    def training(name, **more):
        settings = run_settings(tmp_path / name, "mock", CONFIG, train__steps=0, **more)
        return zip(*pool.run(RANKS, peaks_of_training, settings), strict=True)

    export = {"model.path": tmp_path / "first", "out": tmp_path / "model", "export.shard_gib": 1 / 32}
    drawn, saved = training("first", layout__shard="full")
    (exported,) = zip(*pool.run(RANKS, peaks_of_export, export), strict=True)
    from_folder, _ = training("second", model__path=tmp_path / "model", layout__pp=4, checkpoint__save=False)
    from_checkpoint, _ = training("first", layout__tp=4)

    # A rank's own state is its share of the weights, gradients and two moments. A save copies three of those.
    phases = {
        "drawing random weights": (drawn, 4 * SHARE),
        "loading a model folder": (from_folder, 4 * SHARE),
        "loading a checkpoint": (from_checkpoint, 4 * SHARE),
        "saving": (saved, 7 * SHARE),
        "exporting": (exported, 32),
    }
    print(f"\nThe model is {MODEL:.0f} MiB.")
    for phase, (peaks, own) in phases.items():
        print(f"| {phase} | {own:.0f} | {' | '.join(map(str, peaks))} |")
    for peaks, own in phases.values():
        assert own / 2 < min(peaks) <= max(peaks) < own + (MODEL - SHARE)  # which the others' shares would take
