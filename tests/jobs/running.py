"""Runs of the command line in processes of their own, and ways to compare what runs wrote."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

import archspan
from tests.collector import set_aside
from tests.small import column, command, run_settings, stored

ROOT = Path(__file__).parents[2]
PATIENCE = 240  # seconds; only a failing test waits that long


def train(out, data, **more):
    return archspan.train(None, run_settings(out, data, **more))


def refusal(verb, *arguments, **more):
    with pytest.raises(archspan.InputError) as caught:
        verb(*arguments, **more)
    return str(caught.value)


def record(out):
    return json.loads((Path(out) / "run.json").read_text())


def assert_identical(out, reference):
    for key in ("step", "loss", "grad_norm", "lr", "samples", "tokens"):
        assert column(out, key) == column(reference, key)
    for kind in ("weights", "mean", "square"):
        ours, theirs = stored(out, kind), stored(reference, kind)
        assert ours.keys() == theirs.keys()
        assert all(ours[name].equal(theirs[name]) for name in theirs)


def assert_same_losses(out, reference):
    assert column(out, "samples") == column(reference, "samples")
    assert column(out, "loss") == pytest.approx(column(reference, "loss"), rel=1e-5)


def faulty_run(out, data, **more):
    """Settings under which each rank calls the plugin's objective once a step."""
    plugin = {"plugins": ["tests.jobs.faults"], "train__objective": "faulty", "train__micro_batch": 8}
    return run_settings(out, data, **plugin | more)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _main(words, launcher, env, folder, before):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if launcher:
        os.execvp(launcher[0], [*launcher, *words])
    set_aside()
    import torch

    from archspan.cli import main

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if before:
        before()
    sys.argv = words[2:]
    main()


class Job:
    """`archspan VERB`, as a shell would start it. Without a launcher it is forked with torch already imported."""

    def __init__(self, context, folder, settings, verb="train", launcher=(), fault="", env=None, before=None):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        own = {"FAULT": fault, "FAULT_FOLDER": str(self.folder), "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        self.env = os.environ | own | (env or {})
        arguments = command(verb, settings), launcher, self.env, self.folder, before
        self.process = context.Process(target=_main, args=arguments)
        self.process.start()

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def ranks(self):
        """The ids of the processes that have called the objective."""
        return [int(path.name.removeprefix("pid-")) for path in self.folder.glob("pid-*")]

    def reach(self, note):
        wait_until(lambda: (self.folder / note).exists() or not self.process.is_alive())
        assert (self.folder / note).exists(), self.stderr
        return self

    def send(self, number):
        """To the process group, as a terminal does."""
        os.killpg(self.process.pid, number)

    def status(self):
        wait_until(lambda: not self.process.is_alive())
        return self.process.exitcode

    def close(self):
        if self.process.is_alive():
            for pid in filter(is_alive, self.ranks):
                os.kill(pid, signal.SIGKILL)
            self.process.kill()
        self.process.join()
