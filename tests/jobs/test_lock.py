"""One job to a run folder. A dead job on this host is in test_kill.py."""

import fcntl
import signal
import socket
import time
from contextlib import ExitStack
from functools import partial

import pytest

import archspan
from archspan import lock
from archspan.jobs import train as train_job
from archspan.jobs.scratch import scratch
from archspan.reports.find import find_runs
from tests.jobs.running import assert_same_losses, faulty_run, record, refusal, train, wait_until
from tests.small import column


def on_another_host():
    """As seen through a file system that doesn't carry locks between hosts."""
    socket.gethostname = lambda: "elsewhere"
    fcntl.flock = lambda *_: None


@pytest.mark.parametrize("before", [None, on_another_host])
def test_a_second_job_is_refused_and_the_first_goes_on(before, start, documents, unbroken, tmp_path):
    settings = faulty_run(tmp_path, documents, train__steps=8)
    first = start(settings, fault="wait 0 8", before=before).reach("waiting")
    host = "elsewhere" if before else socket.gethostname()
    assert f"is in use by process {first.process.pid} on {host}" in refusal(archspan.train, None, settings)
    assert record(tmp_path)["state"] == find_runs([tmp_path])[0].state == "running"
    first.send(signal.SIGTERM)
    assert first.status() == 0
    assert_same_losses(tmp_path, unbroken)


@pytest.mark.parametrize("server_keeps_its_lock", [False, True])
def test_a_dead_job_on_another_host_never_blocks(server_keeps_its_lock, start, documents, tmp_path, monkeypatch):
    settings = faulty_run(tmp_path, documents)
    assert start(settings, fault="kill 0 2", before=on_another_host).status() == -signal.SIGKILL
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.5)
    wait_until(lambda: find_runs([tmp_path])[0].state == "killed")
    with (tmp_path / ".lock.local").open() as file:
        if server_keeps_its_lock:
            fcntl.flock(file, fcntl.LOCK_EX)
        assert archspan.train(None, settings)["state"] == "finished"


def test_a_dead_job_on_this_host_costs_no_wait(tmp_path, monkeypatch):
    (tmp_path / ".lock").write_text(f"{socket.gethostname()} 1 0 0")
    monkeypatch.setattr(time, "sleep", partial(pytest.fail, "waited"))
    with lock.locked(tmp_path):
        assert (tmp_path / ".lock").read_text() != f"{socket.gethostname()} 1 0 0"


def test_a_job_that_was_taken_for_dead_ends_when_it_wakes(start, documents, tmp_path, monkeypatch):
    first = start(faulty_run(tmp_path, documents), fault="hang 0 2", before=on_another_host).reach("struck")
    first.send(signal.SIGSTOP)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.5)
    with lock.locked(tmp_path):
        first.send(signal.SIGCONT)
        assert first.status() == 1
    assert "It took over" in first.stderr


def test_a_run_made_while_this_job_read_its_data_is_resumed_and_not_overwritten(documents, tmp_path, monkeypatch):
    open_inputs = train_job.open_inputs

    def overtaken(*arguments):
        inputs = open_inputs(*arguments)
        monkeypatch.undo()
        train(tmp_path, documents, train__stop_at=2)
        return inputs

    monkeypatch.setattr(train_job, "open_inputs", overtaken)
    train(tmp_path, documents, checkpoint__every=2)
    assert [layout["from_step"] for layout in record(tmp_path)["layouts"]] == [0, 2]
    assert column(tmp_path, "step") == [1, 2, 3, 4]


def test_a_job_gets_a_scratch_folder_that_is_given_up_while_it_waits(tmp_path, monkeypatch):
    with ExitStack() as first:
        first.enter_context(scratch(tmp_path, ".work"))
        monkeypatch.setattr(lock.time, "sleep", lambda _: first.close())
        with scratch(tmp_path, ".work"):
            assert lock.seems_held(tmp_path / ".work")
    assert not list(tmp_path.iterdir())
