"""`submit`, `status` and `cancel` on a real Slurm cluster of two nodes."""

import json
import subprocess
import time

import pytest

import archspan
import tests.jobs.faults  # noqa: F401, which must register its objective for good, and not under `troubled`
from archspan.engine.objectives import OBJECTIVES
from tests.cluster.conftest import states
from tests.jobs.running import assert_same_losses, record, refusal, wait_until
from tests.small import column, run_settings, stored, worst

TOKEN = "hf_" + "n0tAr3alT0k3n" * 3
# An objective that can hold a run at a step, or kill a rank there, once.
PLUGIN = """
import os, signal, time
from pathlib import Path
from archspan.engine.objectives import OBJECTIVES, next_token
from tests.jobs.faults import wait_for_a_signal

calls = 0

@OBJECTIVES.register("troubled")
def troubled(scores):
    global calls
    calls += 1
    once = Path(os.environ["FAULT_FOLDER"], "struck")
    if calls == 5 and os.environ["SLURM_PROCID"] == "1" and not once.exists():
        once.touch()
        os.kill(os.getpid(), signal.SIGKILL) if os.environ["TROUBLE"] == "kill" else wait_for_a_signal()
    return next_token(scores)
"""


@pytest.fixture(autouse=True)
def cluster(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm["SLURM_CONF"])


def on_slurm(documents, **more):
    settings = run_settings("", documents, **{"train__steps": 8, "ranks": None, "train__micro_batch": 8} | more)
    return {"cluster.scheduler": "slurm", "cluster.nodes": 2, "cluster.gpus_per_node": 1} | settings


@pytest.fixture
def troubled(submit, documents, tmp_path, monkeypatch):
    """Submits two ranks, and returns the job's id once the trouble has begun. The plugin's own file is then broken."""

    def start(trouble, **more):
        (plugin := tmp_path / f"trouble_{tmp_path.name}.py").write_text(PLUGIN)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(OBJECTIVES, "parts", dict(OBJECTIVES.parts))
        env = {"FAULT_FOLDER": str(tmp_path), "TROUBLE": trouble}
        submit(on_slurm(documents, plugins=[plugin.stem], train__objective="troubled", cluster__env=env, **more))
        plugin.write_text("raise SystemExit('this is not the code that was submitted')")
        wait_until((tmp_path / ("struck" if trouble == "kill" else "waiting")).exists)
        return archspan.status(submit.out)["jobs"][0]["id"]

    return start


def slurm_says(job, form="%T"):
    return subprocess.check_output(["squeue", "-ht", "all", "-j", job, "-o", form], text=True).strip()


def run_on(job, folder):
    """Skips the wait that Slurm gives a requeued job."""
    wait_until(lambda: slurm_says(job) == "PENDING")
    assert states(archspan.status(folder)) == {"train": "waiting"}
    time.sleep(2)  # within the second of its last end, a node would refuse it
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
    return ended(folder)


def ended(folder):
    wait_until(lambda: not {"waiting", "running"} & {*states(archspan.status(folder)).values()})
    return states(archspan.status(folder))


def test_four_ranks_match_one_process_a_missed_gate_stops_what_follows_and_no_token_is_written(
    submit, documents, unbroken, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    gate = {"task": "perplexity", "limit": 2, "max_perplexity": 1.5}
    steps = [
        {"name": "train", "cluster": {"gpus_per_node": 2}, "layout": {"tp": 2}},
        {"name": "gate", "verb": "eval", "ranks": 1, "model": {"path": "{steps.train}"}, "eval": gate},
        {"name": "publish", "verb": "run", "command": "true"},
        {"name": "note", "verb": "run", "after": "gate", "when": "gate_missed", "cluster": {"gpus_per_node": 0},
         "command": 'ls {steps.gate} > "$ARCHSPAN_OUT/seen" && echo ${#HF_TOKEN} >> "$ARCHSPAN_OUT/seen"'},
        {"name": "other", "verb": "run", "after": "train", "when": "gate_missed", "command": "true"},
    ]  # fmt: skip
    expected = {
        "train": "finished",
        "gate": "gate_missed",
        "publish": "skipped",
        "note": "finished",
        "other": "skipped",
    }
    assert submit(on_slurm(documents), steps, wait=True) == expected
    assert [record(submit.out / "train")["layouts"][0][key] for key in ("ranks", "tp")] == [4, 2]
    assert_same_losses(submit.out / "train", unbroken)
    assert worst(stored(submit.out / "train"), stored(unbroken)) < 1e-4
    assert (submit.out / "note/seen").read_text().split() == ["eval.json", "eval.jsonl", str(len(TOKEN))]
    assert not [path for path in submit.out.parent.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]

    with pytest.raises(archspan.GateMissed, match=r"gate: eval\.max_perplexity"):
        submit(on_slurm(documents), steps[:3], wait=True)
    assert len(record(submit.out / "train")["layouts"]) == 1


def test_a_preempted_run_resumes_on_the_nodes_that_it_gets(troubled, submit, unbroken, tmp_path):
    job = troubled("wait", cluster__min_nodes=1, cluster__max_restarts=0)
    command = ["sbatch", "--parsable", "-p", "urgent", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 600"]
    urgent = subprocess.check_output(command, text=True).strip()
    try:
        assert run_on(job, submit.out) == {"train": "finished"}
    finally:
        subprocess.run(["scancel", urgent], check=True)
    assert [(own["ranks"], own["from_step"]) for own in record(submit.out / "train")["layouts"]] == [(2, 0), (1, 5)]
    assert_same_losses(submit.out / "train", unbroken)


def test_a_run_saves_and_requeues_before_its_time_limit(troubled, submit, unbroken):
    job = troubled("wait", cluster__time="30", cluster__max_restarts=0)
    subprocess.run(["scontrol", "update", f"JobId={job}", "TimeLimit=4"], check=True)  # within cluster.save_minutes
    assert run_on(job, submit.out) == {"train": "finished"}
    assert [own["from_step"] for own in record(submit.out / "train")["layouts"]] == [0, 5]
    assert_same_losses(submit.out / "train", unbroken)


def test_a_run_that_loses_a_rank_restarts_from_its_checkpoint(troubled, submit, unbroken):
    troubled("kill", checkpoint__every=2)
    assert ended(submit.out) == {"train": "finished"}
    assert record(submit.out / "train")["layouts"][1]["from_step"] in (2, 4)
    assert_same_losses(submit.out / "train", unbroken)


def test_a_lost_node_counts_as_a_restart(troubled, submit):
    troubled("wait", cluster__max_restarts=0)
    subprocess.run(["scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=test"], check=True)
    subprocess.run(["scontrol", "update", "NodeName=node1", "State=IDLE"], check=True)
    assert ended(submit.out) == {"train": "failed"}
    assert "cluster.max_restarts" in archspan.status(submit.out)["jobs"][0]["note"]


def test_a_cancelled_run_saves_and_is_not_requeued(troubled, submit, documents):
    job = troubled("wait")
    assert "has jobs that wait or run" in refusal(submit, on_slurm(documents))
    assert states(archspan.cancel(submit.out)) == {"train": "cancelled"}
    assert slurm_says(job) == "CANCELLED"
    assert (record(submit.out / "train")["state"], column(submit.out / "train", "step")[-1]) == ("stopped", 5)


def test_a_sweep_lists_its_invalid_point_and_gives_a_report(submit, documents):
    steps = [{"name": "train", "sweep": {"layout.tp": [1, 2, 3]}}, {"name": "report", "verb": "report"}]
    found = submit(on_slurm(documents, train__steps=3), steps, wait=True)
    assert found == {"train/1": "finished", "train/2": "finished", "train/3": "refused", "report": "finished"}
    assert [record(submit.out / "train" / own)["layouts"][0]["tp"] for own in "12"] == [1, 2]
    assert not list(submit.out.glob("train/*/checkpoints/step-*"))
    report = json.loads((submit.out / "report.json").read_text())
    assert "ranks_fill_the_layout" in report["runs"][2]["cause"]
    assert report["sweeps"][0]["best"] in ("train/1", "train/2")
    assert [job["id"] is None for job in archspan.status(submit.out)["jobs"]] == [False, False, True, False]


def test_nothing_is_queued_if_slurm_would_refuse_any_step(submit, documents):
    steps = [{"name": "small"}, {"name": "large", "cluster": {"gpus_per_node": 8, "nodes": 1}}]
    assert "Slurm would refuse" in refusal(submit, on_slurm(documents), steps)
    assert "Choose from batch, urgent" in refusal(submit, on_slurm(documents, cluster__partition="gpu"))
    assert not subprocess.check_output(["squeue", "-ht", "PD,R"])


def test_tasks_get_their_share_of_the_cores_and_tokenizing_holds_no_gpu(submit, documents):
    submit(
        on_slurm(documents, cluster__gpus_per_node=None),
        [{"name": "a", "verb": "tokenize"}, {"name": "b"}],
        dry_run=True,
    )
    tokenize, train = ((submit.out / "jobs" / name / "job.sh").read_text().splitlines() for name in "ab")
    assert {"#SBATCH --ntasks-per-node=4", "#SBATCH --cpus-per-task=2", "#SBATCH --gres=gpu:4"} <= {*train}
    assert {"#SBATCH --nodes=1", "#SBATCH --ntasks-per-node=1", "#SBATCH --cpus-per-task=8"} <= {*tokenize}
    assert not any("gres" in line for line in tokenize)
