"""Stopping and failing under each way of starting ranks, with the real torchrun and a real Slurm cluster."""

import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

import archspan
from tests.jobs.running import assert_same_losses, faulty_run, is_alive, record, wait_until
from tests.pool import free_port
from tests.small import run_settings, saved_steps, stored, worst

pytestmark = pytest.mark.xdist_group("slurm")

LAUNCHERS = ("ranks", "torchrun", "srun")
# Of a launcher that sees a rank's death before the other ranks do.
NOTICES = r"srun: error: node.: tasks? [0-9-]+: Killed|W.* Sending process \d+ closing signal SIGTERM"


@pytest.fixture
def launch(start, request, tmp_path, documents):
    """Starts eight steps on two ranks, in a folder named after the launcher."""

    def launch(name, fault, *options, out=None, **more):
        launcher, env = (), {}
        if name == "torchrun":
            place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
            launcher = [sys.executable, "-m", "torch.distributed.run", *place, *options, "--no-python"]
        if name == "srun":
            launcher, env = ["srun", "--nodes=2", "--ntasks=2", *options], request.getfixturevalue("slurm")
        ranks = {"alone": 1, "ranks": 2}.get(name, 5)  # a launcher's count wins
        settings = faulty_run(tmp_path / (out or name), documents, ranks=ranks, train__steps=8, **more)
        return start(settings, launcher=launcher, env=env, fault=fault)

    return launch


def messages(job):
    return re.findall(r"^archspan: .*", job.stderr, re.MULTILINE)


def assert_failed_with(job, out, pattern):
    assert job.status() != 0
    assert re.match(rf"(({NOTICES})\n)*archspan: {pattern}", job.stderr), job.stderr
    assert len(job.ranks) > 1
    assert not any(map(is_alive, job.ranks))
    assert record(out)["state"] == "failed"
    assert re.match(pattern, record(out)["error"])


@pytest.mark.parametrize("name", ["alone", *LAUNCHERS])
def test_each_stop_signal_saves_after_the_step_and_the_run_resumes(name, launch, tmp_path, documents, unbroken):
    out = tmp_path / name
    options = {"torchrun": ["--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"], "srun": ["--disable-status"]}.get(name, [])
    for step, number in ((2, signal.SIGTERM), (4, signal.SIGUSR1), (6, signal.SIGINT)):
        job = launch(name, "wait 0 2", *options).reach("waiting")
        if (name, number) == ("srun", signal.SIGTERM):  # as at the time limit; srun itself answers it with SIGKILL
            job_id = subprocess.check_output(["squeue", "-ho", "%i", "-t", "R"], env=job.env, text=True).strip()
            subprocess.run(["scancel", "--signal=TERM", job_id], env=job.env, check=True)
        else:
            job.send(number)
        assert job.status() == 0 or name == "torchrun", job.stderr  # torchrun raises after any signal
        assert f"stopped at step {step}." in job.stdout
        assert (record(out)["state"], saved_steps(out)[-1]) == ("stopped", step)
        assert not messages(job)
        assert not any(map(is_alive, job.ranks))
    assert archspan.train(None, faulty_run(out, documents, train__steps=8))["state"] == "finished"
    assert_same_losses(out, unbroken)


@pytest.mark.parametrize("name", ["alone", "ranks"])
def test_a_second_ctrl_c_ends_the_job_at_once(name, launch, tmp_path):
    job = launch(name, "hang 0 2").reach("struck")
    wait_until(lambda: job.send(signal.SIGINT) or job.process.join(0.5) or not job.process.is_alive())
    assert job.status() == 130
    assert "Traceback" not in job.stderr
    assert not any(map(is_alive, job.ranks))
    assert record(tmp_path / name)["state"] == "failed"


@pytest.mark.parametrize(
    ("name", "fault", "pattern"),
    [
        *((name, "raise 1 3", "rank 1 failed: ZeroDivisionError: the objective broke") for name in LAUNCHERS),
        ("ranks", "late 1 3", "rank 1 failed: Late: the signal came"),
        ("ranks", "kill 1 3", "rank 1 was killed by SIGKILL"),
        ("torchrun", "kill 1 3", "rank 1 died"),
        ("srun", "kill 1 3", "rank 1 died"),
    ],
)
def test_when_a_rank_fails_all_end_within_30_seconds_and_its_error_comes_first(name, fault, pattern, launch, tmp_path):
    job = launch(name, fault).reach("struck")
    struck = time.monotonic()
    job.status()
    assert time.monotonic() - struck < 30
    assert_failed_with(job, tmp_path / name, pattern)
    assert len(messages(job)) == 1
    assert "noise" not in job.stderr
    assert ("noise" in (tmp_path / name / "logs/rank-0.log").read_text()) == fault.startswith("kill")


def test_the_loss_of_the_first_node_and_the_store_with_it_is_reported_once(launch, tmp_path):
    job = launch("srun", "kill 0,1 3", "--ntasks=3")
    assert_failed_with(job, tmp_path / "srun", "rank 0 died")
    assert len(messages(job)) == 1


def test_a_hang_ends_at_the_timeout_and_says_which_rank_was_where(launch, tmp_path):
    """The jobs run side by side, since they mostly wait."""
    frozen = launch("srun", "freeze 0 3", "--kill-on-bad-exit", out="frozen", timeout_minutes=0.1).reach("struck")
    jobs = {name: launch(name, "hang 1 3", timeout_minutes=0.1).reach("struck") for name in LAUNCHERS}
    for name, job in jobs.items():
        assert_failed_with(job, tmp_path / name, r"The job made no progress for timeout_minutes = 0\.1\.")
        assert re.search(r"rank 1: step 3, .*\(in spin, .*faults\.py:\d+\)", job.stderr)
        assert "rank 0: step 3, " in job.stderr
        assert len(messages(job)) == 1
    assert_failed_with(frozen, tmp_path / "frozen", "The job made no progress")  # although rank 0 serves the store
    assert "rank 0: does not answer" in frozen.stderr


def test_ranks_end_with_the_process_that_started_them_and_the_run_resumes(launch, tmp_path, documents, unbroken):
    job = launch("ranks", "hang 1 6", checkpoint__every=2).reach("struck")
    wait_until(lambda: saved_steps(tmp_path / "ranks"))
    job.process.kill()
    wait_until(lambda: not any(map(is_alive, job.ranks)))
    archspan.train(None, faulty_run(tmp_path / "ranks", documents, train__steps=8))
    assert record(tmp_path / "ranks")["layouts"][1]["from_step"] in (2, 4)
    assert_same_losses(tmp_path / "ranks", unbroken)


def test_bad_input_under_a_launcher_is_one_message(launch, tmp_path):
    job = launch("srun", "", layout__tp=3)
    assert job.status() == 2
    assert len(messages(job)) == 1
    assert "(rule ranks_fill_the_layout)" in job.stderr
    assert "Traceback" not in job.stderr
    assert not (tmp_path / "srun").exists()


def test_bad_input_that_only_the_started_ranks_find_gives_status_2(launch, tmp_path, documents):
    archspan.train(None, faulty_run(tmp_path / "ranks", documents, train__steps=8, train__stop_at=1))
    (tmp_path / "ranks/checkpoints/step-1/mean-00000.safetensors").write_bytes(b"")
    job = launch("ranks", "")
    assert (job.status(), job.stderr.count("\n")) == (2, 1)
    assert "mean-00000.safetensors does not match its checksum" in job.stderr


def join_a_group(path, rank):
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)


def test_a_process_group_that_the_caller_made_is_used(start, tmp_path, documents, unbroken):
    settings = run_settings(tmp_path / "run", documents, train__steps=8)
    jobs = [start(settings, before=partial(join_a_group, tmp_path / "store", rank)) for rank in range(2)]
    assert [job.status() for job in jobs] == [0, 0], jobs[0].stderr
    assert record(tmp_path / "run")["layouts"][0]["dp"] == 2
    assert_same_losses(tmp_path / "run", unbroken)


def test_two_slurm_nodes_match_one_process(start, slurm, tmp_path, documents, unbroken):
    layout = {"layout__shard": "full", "layout__shard_within": "node"}
    settings = run_settings(tmp_path, documents, train__steps=8, **layout)
    job = start(settings, launcher=["srun", "--nodes=2", "--ntasks-per-node=2"], env=slurm)
    assert (job.status(), job.stderr) == (0, "")
    assert job.stdout.count("step 8/8") == 1
    assert record(tmp_path)["hardware"]["ranks_per_node"] == 2
    assert sorted(path.name for path in (tmp_path / "logs").iterdir()) == [f"rank-{rank}.log" for rank in range(4)]
    assert_same_losses(tmp_path, unbroken)
    assert worst(stored(tmp_path), stored(unbroken)) < 1e-4
