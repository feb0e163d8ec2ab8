"""After `kill -9` at any point, the same command carries on to the same result."""

import os
import signal
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import pytest

import archspan
from archspan.checkpoint.manifest import Checkpoint
from archspan.parallel.group import Group
from tests.jobs.running import assert_identical, faulty_run, record
from tests.small import saved_steps

OPTIONS = {"train__steps": 6, "checkpoint__every": 2, "checkpoint__keep": 1}

# The process dies just before the nth such call. With "torn", half of the file is cut off first.
POINTS = """
    os.mkdir   run/logs 1
    open       run/.lock.local 2
    os.rename  run/.lock.[0-9]* 1
    open       run/logs/rank-0.log 1
    os.rename  run/.run.json 1 torn
    os.rename  run/.config.toml 1 torn
    open       run/metrics.jsonl 1
    os.mkdir   step-2 1
    os.chmod   step-2/weights-* 1 torn
    open       step-2/manifest.json 1
    os.rename  .partial/step-2 1
    open       run/checkpoints 1
    open       step-4/mean-* 1
    os.chmod   step-4/square-* 1 torn
    open       step-4/config.json 2 torn
    open       step-4/manifest.json 2 torn
    os.rename  .partial/step-4 1
    os.rename  checkpoints/step-2 1
    os.remove  mean-* 1
    os.chmod   step-6/mean-* 1 torn
    os.rename  .partial/step-6 1
    os.rename  checkpoints/step-4 1
    os.rename  run/.run.json 2
    os.remove  run/.lock 1
"""


def die_at(event, pattern, nth, torn=False):
    left = [int(nth)]

    def hook(name, arguments):
        if name == event and fnmatchcase(f"/{arguments[0]}", f"*/{pattern}"):
            left[0] -= 1
            if left[0] == 0:
                if torn:
                    os.truncate(arguments[0], Path(arguments[0]).stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@pytest.fixture(scope="module")
def reference(documents, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    archspan.train(None, faulty_run(out, documents, **OPTIONS))
    return out


def assert_carries_on(job, settings, reference):
    assert job.status() == -signal.SIGKILL, job.stderr
    out = Path(settings["out"])
    for step in saved_steps(out):
        Checkpoint.open(out / f"checkpoints/step-{step}").verify(Group())
    saved = max(saved_steps(out), default=0)
    assert archspan.train(None, settings)["state"] == "finished"
    assert record(out)["layouts"][-1]["from_step"] == saved
    assert not (out / ".partial").exists()
    assert_identical(out, reference)
    return saved


@pytest.mark.parametrize("point", [" ".join(line.split()) for line in POINTS.strip().splitlines()])
def test_a_kill_between_two_file_operations_changes_nothing(point, start, documents, reference, tmp_path):
    settings = faulty_run(tmp_path / "run", documents, **OPTIONS)
    saved = assert_carries_on(start(settings, before=partial(die_at, *point.split())), settings, reference)
    if "step-4" in point or "step-6" in point:
        assert saved >= 2  # the old checkpoint never goes before the new one is there


@pytest.mark.parametrize("step", [1, 3, 6])
def test_a_kill_inside_a_step_and_a_torn_line_of_metrics_change_nothing(step, start, documents, reference, tmp_path):
    settings = faulty_run(tmp_path / "run", documents, **OPTIONS)
    job = start(settings, fault=f"kill 0 {step}")
    job.status()
    with (tmp_path / "run/metrics.jsonl").open("ab") as file:
        file.write(b'{"step": \0\0\0\n' if step == 3 else b'{"step": 1}')
    assert_carries_on(job, settings, reference)
