"""Pipelines and sweeps on this machine, and what is refused before anything runs."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

import archspan
from archspan.cluster.checks import Checks
from archspan.cluster.search import Search, choose
from archspan.cluster.steps import plan_jobs
from archspan.cluster.sweep import Sweep
from archspan.config.load import overridden, parse_overrides
from archspan.config.pipeline import load_pipeline
from archspan.submission import JobFiles
from tests.cluster.conftest import states
from tests.jobs.running import record, refusal, wait_until
from tests.quantized import CONFIGS
from tests.reference import save_reference
from tests.small import column, run_settings

TRAINED = {"name": "z", "model": {"path": "{steps.train}"}}
COUNT = 'echo >> "$ARCHSPAN_OUT/runs"'


def running(name, command=COUNT, **more):
    return {"name": name, "verb": "run", "command": command, **more}


def runs(folder):
    return len((folder / "runs").read_text())


def settings_of(folder, name):
    return tomllib.loads(JobFiles(folder, name).settings.read_text())


def test_a_step_wins_over_the_top_level_and_its_own_override_over_both(tmp_path):
    table = {"out": str(tmp_path), "seed": 1, "train": {"steps": 5, "global_batch": 2}, "sweep": {"seed": [3, 4]}}
    table["steps"] = [
        {"name": "a", "base": "tiny", "train": {"epochs": 2}},
        {"name": "b.1", "verb": "export", "seed": 7, "model": {"path": "{steps.a}"}},
    ]
    words = ["seed=2", "train.global_batch=3", "steps.b.1.model.revision=1.0"]
    pipeline = load_pipeline(table, parse_overrides(words))
    a, b = (step.table for step in pipeline.steps)
    assert (a["seed"], a["train"], a["data"]["path"], pipeline.steps[0].sweep) == (
        2,
        {"epochs": 2, "global_batch": 3},
        "pydoc",
        {},
    )
    assert b == {"seed": 7, "train": {"global_batch": 3}, "model": {"path": str(tmp_path / "a"), "revision": "1.0"}}
    assert pipeline.notes == ["The step b.1 keeps its own seed. steps.b.1.seed would change that."]
    assert load_pipeline(table, {"steps.b.1.seed": 9}).steps[1].table["seed"] == 9


def test_a_step_with_a_model_of_its_own_does_not_inherit_random_weights(tmp_path):
    steps = [{"name": "a"}, {"name": "b", "verb": "eval", "model": {"path": "{steps.a}"}}]
    table = {"out": str(tmp_path), "model": {"path": "x", "init": "random", "tokenizer": "bytes"}, "steps": steps}
    assert load_pipeline(table, {}).steps[1].table["model"] == {"path": str(tmp_path / "a"), "tokenizer": "bytes"}


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({"name": "train"}, "two steps have this name"),
        ({"name": "../up"}, "steps.../up: name"),
        ({"name": "jobs"}, "archspan's own"),
        ({"name": "z", "verb": "trian"}, "verb: Input should be 'train'"),
        ({"name": "z", "verb": "run"}, "command belong together"),
        ({"name": "z", "after": "later"}, "not an earlier step"),
        ({"name": "z", "after": [], "model": {"path": "{steps.train}"}}, "no step that this one comes after"),
        ({"name": "z", "out": "elsewhere"}, "Remove its own `out`"),
        ({"name": "z", "train": {"stepz": 1}}, "The nearest one is train.steps"),
        ({"name": "z", "data": {"path": "missing.jsonl"}}, "no file matches missing.jsonl"),
        ({"name": "z", "verb": "export", "model": {"path": "./missing"}}, "model.path"),
        (TRAINED | {"verb": "quantize", "ranks": 3, "layout": {"tp": 3}}, "heads_split_evenly"),
        (TRAINED | {"verb": "generate", "generate": {"draft": "{steps.train}"}}, "not an EAGLE3 draft"),
        ({"name": "z", "cluster": {"env": {"HF_TOKEN": "abc"}}}, "HF_TOKEN would be written"),
        ({"name": "z", "cluster": {"setup": ["export WANDB_API_KEY=abc"]}}, "WANDB_API_KEY would be written"),
        (running("z", "curl -H 'Bearer s3cr3t-s3cr3t'"), "the value of MY_TOKEN would be written"),
        (running("z", "OPENAI_API_KEY=sk-abc-s3cr3t python"), "the value of OPENAI_API_KEY would be written"),
        (running("z", ["hf", "auth", "login", "--token", "abcdefghij"]), "a key would be written"),
        ({"name": "z", "sweep": {"seed": 3}}, "sweep.seed must be a list"),
        ({"name": "z", "sweep": {"seed": [1, -1]}}, "seed = -1"),
        ({"name": "z", "sweep": {"layout.tp": [2, 3]}}, "no point that can run"),
        ({"name": "z", "sweep": {"seed": [1], "metric": "los"}}, "sweep.metric"),
        ({"name": "z", "sweep": {"seed": [*range(40)], "train.steps": [*range(40)]}}, "1,600 points"),
    ],
)  # fmt: skip
def test_a_fault_in_the_last_step_is_refused_before_the_first_starts(last, words, submit, documents, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-s3cr3t")
    message = refusal(submit, run_settings("", documents), [{"name": "train"}, last])
    assert words in message
    assert "abc" not in message
    assert "s3cr3t" not in message
    assert not submit.out.exists()


@pytest.mark.parametrize(
    ("first", "verb", "words"),
    [
        ("quantize", "quantize", "nvfp4 already"),
        *(("train", verb, "is a draft") for verb in ("eval", "generate", "quantize")),
    ],
)
def test_a_model_that_the_next_step_cannot_take_is_refused_at_once(first, verb, words, submit, documents, tmp_path):
    save_reference(tmp_path / "target", CONFIGS["llama"] | {"num_hidden_layers": 8})
    path = str(tmp_path / "target")
    drafting = {"teacher": {"path": path}, "train": {"objective": "eagle3", "steps": 1}}
    steps = [
        {"name": "a", "verb": first} | (drafting if first == "train" else {"model": {"path": path}}),
        {"name": "z", "verb": verb, "model": {"path": "{steps.a}"}},
    ]
    message = refusal(submit, {"data.path": str(documents), "eval.task": "perplexity"}, steps, dry_run=True)
    assert message.startswith("steps.z: model.path")
    assert words in message


def test_submitting_again_runs_what_failed_or_changed_and_what_follows_it(submit, tmp_path):
    steps = [running("a"), running("b", f"test -e ready && {COUNT}"), running("c"), running("d", after="a")]
    with pytest.raises(archspan.RunError, match="b failed"):
        submit({}, steps, wait=True)
    assert [*states(archspan.status(submit.out)).values()] == ["finished", "failed", "skipped", "finished"]
    (tmp_path / "ready").touch()
    assert {*submit({}, steps, wait=True).values()} == {"finished"}
    assert [runs(submit.out / name) for name in "abcd"] == [1, 1, 1, 1]

    submit({}, steps[:1], wait=True)  # which forgets nothing
    changed = {"steps.b.command": f"{COUNT}; true"}
    submit({}, steps, changed, dry_run=True)
    assert "; true" not in JobFiles(submit.out, "b").script.read_text()
    submit({}, steps, changed, wait=True)
    assert [runs(submit.out / name) for name in ("a", "b", "b.earlier-1", "c", "d")] == [1, 1, 1, 2, 1]


def test_an_export_that_lost_its_weights_is_written_again(submit, models):
    settings, steps = {"model.path": str(models / "dense")}, [{"name": "served", "verb": "export"}]
    submit(settings, steps, wait=True)
    weights = submit.out / "served" / "model.safetensors"
    written = weights.stat().st_mtime_ns
    submit(settings, steps, wait=True)
    assert weights.stat().st_mtime_ns == written
    weights.unlink()
    submit(settings, steps, wait=True)
    assert weights.exists()


def test_changed_data_trains_anew_while_another_layout_carries_on(submit, warm_python, documents, tmp_path):
    (data := tmp_path / "data.jsonl").write_bytes(documents.read_bytes())
    run = run_settings("", data, cluster__python=warm_python)
    submit(run | {"train.stop_at": 2}, wait=True)
    submit(run | {"train.micro_batch": 3}, wait=True)
    assert [own["from_step"] for own in record(submit.out / "train")["layouts"]] == [0, 2]
    data.write_text(documents.read_text() + '{"text": "one more"}\n')
    submit(run, wait=True)
    assert [own["from_step"] for own in record(submit.out / "train")["layouts"]] == [0]
    assert column(submit.out / "train.earlier-1", "step") == [1, 2, 3, 4]


def test_a_missed_gate_stops_what_follows_a_sweep_and_is_asked_again(submit, documents):
    steps = [running("gate", "exit 3"), {"name": "train", "sweep": {"seed": [1, 2]}}, running("publish")]
    for _ in range(2):
        with pytest.raises(archspan.GateMissed):
            submit(run_settings("", documents), steps, wait=True)
        assert [*states(archspan.status(submit.out)).values()] == ["gate_missed", *["skipped"] * 3]
    assert JobFiles(submit.out, "gate").log.read_text().count("== ") == 2


def test_a_step_starts_afresh_when_its_script_its_variables_or_what_it_reads_are_new(submit, tmp_path):
    def made():
        submit({}, steps, wait=True)
        return (submit.out / "b/copy").read_text().split()

    (tmp_path / "make.sh").write_text('echo "one $N $(cat source)" > "$ARCHSPAN_OUT/made"')
    (tmp_path / "source").write_text("x")
    steps = [running("a", "bash make.sh"), running("b", 'cat "{steps.a}/made" >> "$ARCHSPAN_OUT/copy"')]
    assert made() == ["one", "x"]
    (tmp_path / "make.sh").write_text((tmp_path / "make.sh").read_text().replace("one", "two"))
    assert made() == ["two", "x"]
    steps[0]["cluster"] = {"env": {"N": 5}}
    assert made() == ["two", "5", "x"]
    (tmp_path / "source").write_text("y")
    shutil.rmtree(submit.out / "a")
    assert made() == ["two", "5", "y"]


@pytest.mark.parametrize(
    ("sweep", "change", "is_new"),
    [
        ({"train.micro_batch": [1]}, {"train.recompute": "full"}, True),
        ({"optimizer.lr": [0.1]}, {"train.recompute": "full"}, False),
        ({"optimizer.lr": [0.1]}, {"optimizer.clip": 2}, True),
    ],
)
def test_how_a_point_runs_counts_only_where_its_speed_does(sweep, change, is_new, documents, tmp_path):
    keys = []
    for own in ({}, change):
        steps = load_pipeline(overridden({"sweep": sweep}, run_settings(tmp_path / "out", documents)), own)
        keys.append(plan_jobs(steps, Checks([], tmp_path, dry_run=False))[0].job.key)
    assert (keys[0] != keys[1]) == is_new


def test_a_folder_that_no_job_made_is_left_alone(submit, tmp_path):
    (tmp_path / "mine/data").mkdir(parents=True)
    assert "no job made it" in refusal(submit, {}, [running("data")], name="mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["data"]


def test_a_partition_means_slurm(submit):
    submit({"cluster.partition": "batch"}, [running("a")], dry_run=True)
    assert "#SBATCH --partition=batch\n" in JobFiles(submit.out, "a").script.read_text()


def test_users_text_stays_text(submit):
    text = "a 'b' \"c\" $(touch x) `touch x` \\ %j\n#d"
    steps = [running("a", ["printf", "%s", text]), running("b", 'printf %s "$TEXT" > {steps.a}/text')]
    submit({"cluster.env.TEXT": text}, steps, wait=True)
    assert JobFiles(submit.out, "a").log.read_text().endswith(text)
    assert (submit.out / "a/text").read_text() == text


def test_a_failing_line_of_the_setup_is_named(submit):
    with pytest.raises(archspan.RunError, match="this line failed: module_that_is_missing load"):
        submit({"cluster.setup": ["true", "module_that_is_missing load"]}, [running("a")], wait=True)


def test_cancel_ends_the_running_step_and_status_needs_no_torch(submit):
    assert submit({}, [running("a", f"{COUNT}; sleep 600"), running("b")])["b"] == "waiting"
    wait_until((submit.out / "a/runs").exists)
    command = [sys.executable, "-Ximporttime", "-m", "archspan", "status", submit.out]
    shown = subprocess.run(command, capture_output=True, text=True)
    assert shown.stdout.split()[3:5] == ["a", "running"]
    assert "torch" not in shown.stderr
    assert states(archspan.cancel(submit.out)) == {"a": "cancelled", "b": "cancelled"}


@pytest.mark.parametrize(("image", "words"), [("a.sqsh", "--container-image=a.sqsh"), ("a.sif", "apptainer exec --nv")])
def test_a_container_runs_the_frozen_code_and_mounts_what_it_needs(image, words, submit, documents, tmp_path):
    (tmp_path / "site.toml").write_text(f'[cluster]\nscheduler = "slurm"\ncontainer = "{image}"\nmounts = ["/data"]')
    submit(run_settings("", documents), overrides={"cluster": "site.toml"}, name="out", dry_run=True)
    script = JobFiles(submit.out, "train").script
    (code,) = (submit.out / "code").iterdir()
    assert words in script.read_text()
    assert f"{submit.out}:{submit.out},{tmp_path}:{tmp_path},/data:/data" in script.read_text()
    assert f"export PYTHONPATH={shlex.quote(str(code))}$" in script.read_text()
    assert 'env PYTHONPATH="$PYTHONPATH"' in script.read_text()
    assert subprocess.run(["bash", "-n", script]).returncode == 0
    bare = [sys.executable, "-S", "-c", "from importlib.metadata import version; print(version('archspan'))"]
    assert subprocess.check_output(bare, env={"PYTHONPATH": str(code)}, text=True).strip()


def test_a_point_that_cannot_fit_is_listed_and_a_swept_value_reaches_its_job(tmp_path):
    sweep = {"sweep.train.micro_batch": [1, 8], "sweep.cluster.nodes": [2, 4], "out": tmp_path}
    sweep["train.global_batch"] = 256
    jobs = archspan.submit("qwen3-8b", sweep | {"cluster.scheduler": "slurm", "cluster.gpu": "h200"}, dry_run=True)[
        "jobs"
    ]
    assert [job["refusal"] and job["refusal"][:14] for job in jobs] == [None, None, "It needs about", "It needs about"]
    assert [JobFiles(tmp_path, job["name"]).script.exists() for job in jobs] == [True, True, False, False]
    assert "#SBATCH --nodes=4\n" in JobFiles(tmp_path, "train/2").script.read_text()
    assert settings_of(tmp_path, "train/2")["checkpoint"] == {"save": False}


def test_a_search_runs_the_points_that_it_chose_and_none_that_breaks_a_rule(submit, warm_python, documents):
    sweep = {
        "method": "optuna",
        "trials": 2,
        "optimizer.lr": {"low": 1e-4, "high": 1e-2, "log": True},
        "layout.tp": [1, 3],
    }
    settings = run_settings("", documents, cluster__python=warm_python)
    found = submit(settings, [{"name": "train", "sweep": sweep}], wait=True)
    assert found == {"train/1": "finished", "train/2": "finished", "train/refused-1": "refused"}
    rates = [settings_of(submit.out, f"train/{number}")["optimizer"]["lr"] for number in (1, 2)]
    assert [max(column(submit.out / "train" / own, "lr")) for own in "12"] == rates
    assert rates[0] != rates[1]
    assert archspan.report(submit.out)["sweeps"][0]["scored"] == 2


def test_a_search_closes_in_on_the_best_value(tmp_path):
    sweep = Sweep.of({"method": "optuna", "optimizer.lr": {"low": 0.0, "high": 1.0}})
    search, trials, errors = Search(sweep=sweep, metric="loss", table={}, allowed=[{}]), [], []
    for number in range(1, 31):
        point, files = choose(search, trials, number), JobFiles(tmp_path, f"train/{number}")
        errors.append(abs(point["optimizer.lr"] - 0.7))
        for folder, name, line in (
            (files.folder, "point.json", point),
            (files.out, "metrics.jsonl", {"step": 1, "loss": errors[-1]}),
        ):
            folder.mkdir(parents=True)
            (folder / name).write_text(json.dumps(line) + "\n")
        files.set_state("finished")
        trials.append(files)
    assert sorted(errors[-15:])[7] < 0.25 / 2  # half of the median that chance gives
