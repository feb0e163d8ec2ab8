"""Which checkpoints a run writes and keeps, and what they hold."""

import errno
import json
import os
import stat
import threading
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import xxhash
from safetensors.torch import load_file

import archspan
from archspan.checkpoint import saver
from archspan.jobs import loop
from archspan.jobs.loop import Loop
from tests.jobs.running import assert_identical, record, train
from tests.small import run_settings, saved_steps, stored, worst


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [9]),
        ({"every": 2}, [6, 8, 9]),
        ({"every": 1, "keep": 1}, [9]),
        ({"every": 2, "keep": 2, "keep_every": 3}, [3, 6, 8, 9]),
        ({"keep": 1, "keep_every": 4}, [4, 8, 9]),
        ({"every": 1, "save": False}, []),
    ],
)
def test_the_newest_checkpoints_stay_and_so_do_those_of_keep_every(options, kept, documents, tmp_path):
    train(tmp_path, documents, train__steps=9, train__global_batch=1, checkpoint=options)
    assert saved_steps(tmp_path) == kept


def test_what_stays_for_good_outlasts_another_keep_every(documents, tmp_path):
    run = {"train__steps": 6, "train__global_batch": 1, "checkpoint__keep": 1}
    train(tmp_path, documents, **run, checkpoint__keep_every=2, train__stop_at=3)
    train(tmp_path, documents, **run, checkpoint__keep_every=5)
    assert saved_steps(tmp_path) == [2, 5, 6]


def train_on_a_clock_of_its_own(settings):
    """On the last rank a step takes ten minutes, and on the others no time."""
    last, now, update = os.environ["RANK"] == "1", [0], Loop.update

    def slow_update(*arguments):
        now[0] += 600 * last
        update(*arguments)

    clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=count().__next__)
    with patch.object(loop, "time", clock), patch.object(Loop, "update", slow_update):
        archspan.train(None, settings)


def test_all_ranks_save_once_one_ranks_clock_says_that_the_minutes_are_up(pool, documents, tmp_path):
    settings = run_settings(tmp_path, documents, train__steps=9, checkpoint__every_minutes=25, checkpoint__keep=9)
    pool.run(2, train_on_a_clock_of_its_own, settings)
    assert saved_steps(tmp_path) == [4, 8, 9]  # the step that begins after 30 minutes is the fourth


def test_a_slow_save_holds_its_own_steps_state_while_training_goes_on(documents, tmp_path, monkeypatch):
    train(tmp_path / "stopped", documents, train__steps=5, train__stop_at=3)
    later, write, update = threading.Event(), saver.write_tensors, Loop.update

    def noted_update(loop, totals):
        update(loop, totals)
        if loop.progress.step == 5:
            later.set()

    def held_back(*arguments):
        assert later.wait(120)
        write(*arguments)

    monkeypatch.setattr(Loop, "update", noted_update)
    monkeypatch.setattr(saver, "write_tensors", held_back)
    train(tmp_path / "run", documents, train__steps=5, checkpoint__every=3)
    for kind in ("weights", "mean", "square"):
        assert worst(stored(tmp_path / "run/checkpoints/step-3", kind), stored(tmp_path / "stopped", kind)) == 0


def fill_the_disk_at(step, rank="0", function="write_tensors"):
    write = getattr(saver, function)

    def full(*arguments):
        if f"step-{step}/" in str(arguments) and os.environ.get("RANK", "0") == rank:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    return patch.object(saver, function, full)


@pytest.mark.parametrize(("step", "function"), [(4, "write_tensors"), (4, "_write_bytes"), (8, "write_tensors")])
def test_a_failed_save_fails_the_run_and_costs_no_checkpoint(step, function, documents, tmp_path):
    options = {"train__steps": 8, "checkpoint__every": 2, "checkpoint__keep": 1}
    with fill_the_disk_at(step, function=function), pytest.raises(archspan.RunError, match=f"step {step} .*No space"):
        train(tmp_path / "run", documents, **options)
    assert (saved_steps(tmp_path / "run"), record(tmp_path / "run")["state"]) == ([step - 2], "failed")
    train(tmp_path / "run", documents, **options)
    train(tmp_path / "unbroken", documents, **options)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def train_with_rank_1s_disk_full(settings):
    with fill_the_disk_at(4, rank="1"):
        archspan.train(None, settings)


def test_one_ranks_failed_save_commits_nothing_and_ends_the_job(pool, documents, tmp_path):
    with pytest.raises(RuntimeError, match="The ranks ended"):
        pool.run(2, train_with_rank_1s_disk_full, run_settings(tmp_path, documents, checkpoint__every=2))
    assert saved_steps(tmp_path) == [2]
    assert "(rank 1: [Errno 28] No space left on device)" in record(tmp_path)["error"]


def test_a_checkpoint_can_be_read_from_the_documented_format_alone(pool, documents, tmp_path):
    pool.run(4, archspan.train, None, run_settings(tmp_path, documents, layout__tp=2))
    folder = tmp_path / "checkpoints/step-4"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest.pop("checksum") == xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())
    assert (manifest["format_version"], manifest["run"]["progress"]["samples"]) == (1, 28)
    others = [path for path in folder.iterdir() if path.name != "manifest.json"]
    assert manifest["checksums"] == {path.name: xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in others}
    assert {path.suffix for path in others} == {".safetensors", ".json"}
    assert len({stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}) == 1

    files, tensors = {path.name: load_file(path) for path in folder.glob("*.safetensors")}, {}
    for name, entry in manifest["tensors"]["weights"].items():
        tensors[name] = torch.zeros(entry["shape"])
        matrix = tensors[name].view(entry["shape"][0], -1)
        for file, row, rows, column, columns in entry["boxes"]:
            matrix[row : row + rows, column : column + columns] += files[file][f"{name}@{row},{column}"]
    assert worst(tensors, stored(tmp_path)) == 0
