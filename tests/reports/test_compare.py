import csv
import json
import statistics
import subprocess
import sys

import pytest
from pytest import approx

import archspan
from archspan.errors import GateMissed, InputError
from archspan.reports.compare import report
from tests.reports.folders import add_job, iteration, step_time, write_run
from tests.small import run_settings


def by_name(found):
    return {run["name"]: run for run in found["runs"]}


def csv_rows(folder):
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_real_runs_get_the_statistics_of_their_last_steps(tmp_path, documents):
    for name, steps, lr in [("long", 12, 1e-3), ("short", 3, 2e-3)]:
        more = {"optimizer__min_lr": 0, "data__validation": 0.2, "checkpoint__save": name == "short"}
        archspan.train(None, run_settings(tmp_path / name, documents, train__steps=steps, optimizer__lr=lr, **more))
    scoring = {"eval.task": "perplexity", "eval.max_perplexity": 1.5, "data.path": str(documents), "data.limit": 8}
    with pytest.raises(GateMissed) as missed:
        archspan.eval(None, scoring | {"model.path": str(tmp_path / "short"), "out": str(tmp_path / "short-eval")})

    found = report([tmp_path])
    assert found == json.loads((tmp_path / "report.json").read_text())
    *trained, scored = found["runs"]
    for run, row in zip(trained, csv_rows(tmp_path), strict=False):
        lines = [json.loads(line) for line in (tmp_path / run["name"] / "metrics.jsonl").read_text().splitlines()]
        for key in ("step_time", "tflops_per_gpu"):
            values = [line[key] for line in lines[-10:]]
            expected = {"mean": statistics.mean(values), "median": statistics.median(values)}
            expected |= {"min": min(values), "max": max(values), "std": statistics.pstdev(values)}
            assert run[key] == approx(expected)
            assert {name: float(row[f"{key}_{name}"]) for name in expected} == approx(expected)
        assert run["tokens_per_s"] == approx(statistics.median(line["tokens_per_s"] for line in lines[-10:]))
        assert run["peak_memory_gib"] == max(line["peak_memory_gib"] for line in lines)
        assert (run["state"], run["loss"], run["val_loss"]) == ("finished", lines[-1]["loss"], lines[-1]["val_loss"])
    assert [(run["steps_measured"], run["includes_first_step"]) for run in trained] == [(10, False), (3, True)]
    assert trained[1]["settings"] == {"train.steps": 3, "optimizer.lr": 2e-3, "checkpoint.save": True}
    assert (scored["state"], scored["results"]["score"]) == ("gate_missed", missed.value.result["score"])


@pytest.mark.parametrize(("metric", "best", "tp"), [("tokens_per_s", "sweep/1", 2), ("loss", "sweep/0", 1)])
def test_the_best_point_is_a_finished_one_and_the_others_give_their_cause(tmp_path, capsys, metric, best, tp):
    def point(number, state, **more):
        settings = {"layout": {"tp": number + 1}}
        return add_job(
            tmp_path, f"sweep/{number}", state, settings=settings, swept=["layout.tp"], metric=metric, **more
        )

    write_run(point(0, "finished"), tokens_per_s=[1, 10, 10], loss=[3, 2, 2])
    write_run(point(1, "finished"), tokens_per_s=[1, 20, 20], loss=[3, 3, 3])
    write_run(point(2, "running"), "running", tokens_per_s=[90], loss=[1])
    write_run(point(3, "failed", log="srun: error"), "failed", "Out of memory.", tokens_per_s=[90], loss=[1])
    write_run(point(4, None, refusal="5 does not divide 8 heads."), tokens_per_s=[90], loss=[1])  # an earlier result
    point(5, "failed", log="archspan: No such model.\nsrun: error: task 0 exited\n")
    add_job(tmp_path, "report", "running", "report")

    found = report([tmp_path, tmp_path / "sweep" / "1"])
    (sweep,) = found["sweeps"]
    assert (sweep["best"], sweep["settings"], sweep["points"], sweep["scored"]) == (best, {"layout.tp": tp}, 6, 2)
    assert [run["name"] for run in found["runs"] if run["best"]] == [best]
    assert [(run["state"], run["cause"], run["loss"]) for run in found["runs"][2:]] == [
        ("running", None, 1),
        ("failed", "Out of memory.", 1),
        ("refused", "5 does not divide 8 heads.", None),
        ("failed", "No such model.", None),
    ]
    assert [row["layout.tp"] for row in csv_rows(tmp_path)] == list("123456")
    assert f"Best of sweep: {best}, with layout.tp={tp}." in capsys.readouterr().out


def test_a_pipeline_shows_its_scores_and_the_lowest_perplexity_wins(tmp_path):
    add_job(tmp_path, "tokenize", "finished", "tokenize", {"data": {"path": "a"}})
    for number, value in enumerate([9.0, 7.0]):
        (out := add_job(tmp_path, f"eval/{number}", "finished", "eval", metric="score")).mkdir(parents=True)
        (out / "eval.json").write_text(json.dumps({"task": "perplexity", "score": value}))
    (out := add_job(tmp_path, "answer", "finished", "generate", {"data": {"path": "b"}})).mkdir()
    (out / "generate.json").write_text(json.dumps({"tokens_per_s": 140.0, "acceptance_length": 2.5}))
    add_job(tmp_path, "later/0", metric="loss")

    found = report([tmp_path])
    assert [sweep["best"] for sweep in found["sweeps"]] == ["eval/1", None]
    assert by_name(found)["answer"]["results"] == {"tokens_per_s": 140.0, "acceptance_length": 2.5}
    assert not any(run["settings"] for run in found["runs"])


def test_logs_runs_and_submissions_stand_side_by_side(tmp_path):
    (logs := tmp_path / "all" / "cloudai" / "0").mkdir(parents=True)
    (logs / "log-7.out").write_text("".join(step_time(n * 1e3, n) + iteration(n, n * 1e3) for n in range(1, 21)))
    (logs / "other.log").write_text("Nothing to see.\n")
    (logs / "circle").symlink_to(tmp_path / "all")
    write_run(tmp_path / "all" / "run10", "running")
    write_run(tmp_path / "all" / "run9", "failed", "Diverged.", loss=[None, None])
    add_job(tmp_path / "all" / "submitted", "train")

    runs = by_name(report([logs / "log-7.out", tmp_path / "all"], last=4))
    assert list(runs) == ["cloudai/0/log-7.out", "run9", "run10", "submitted/train"]
    assert runs["cloudai/0/log-7.out"]["step_time"] == approx(
        {"mean": 18.5, "median": 18.5, "min": 17, "max": 20, "std": 1.25**0.5}
    )
    assert (runs["run9"]["loss"], runs["run9"]["nonfinite_losses"], runs["run10"]["step"]) == (None, 2, None)
    assert sorted(path.name for path in logs.glob("report.*")) == ["report.csv", "report.html", "report.json"]


def test_the_terminal_loses_nothing_at_80_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    columns = {"step_time": [123.4], "tflops_per_gpu": [0.01234], "tokens_per_s": [12345678], "loss": [11.93]}
    for number in range(2):
        settings = {"train": {f"some_long_setting_{key}": number for key in "abcdef"}}
        write_run(tmp_path / f"{'qwen3-30b-a3b-' * 4}{number}", settings=settings, **columns)
    report([tmp_path])
    text = capsys.readouterr().out.rpartition("Wrote")[0]
    assert max(map(len, text.splitlines())) <= 80
    assert "\N{HORIZONTAL ELLIPSIS}" not in text
    assert [text.count(own) for own in ("123.4", "0.01234", "12,345,678", "11.93", "setting_f=")] == [8, 8, 2, 2, 2]
    assert "includes the first" in text


def test_users_text_stays_text_in_the_terminal_and_the_csv(tmp_path, capsys):
    write_run(tmp_path / "=1+1", "failed", "[/bold] :smile: \x1b[2J", {"prompt": " @SUM(A1)", "bias": -1})
    write_run(tmp_path / "[red]b", settings={"prompt": 'a,"b"\nc', "bias": float("inf")})
    report([tmp_path])
    text, rows = capsys.readouterr().out, csv_rows(tmp_path)
    assert "[/bold] :smile:" in text and "[red]b" in text and "\x1b" not in text
    assert [(row["name"], row["prompt"], row["bias"]) for row in rows] == [
        ("'=1+1", "' @SUM(A1)", "-1"),
        ("[red]b", 'a,"b"\nc', "inf"),
    ]


def test_no_secret_reaches_a_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "SESAME-from-the-shell")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    settings = {
        "generate": {"server": "http://me:SESAME@localhost:1", "server_command": "serve --api-key 'a SESAME' --port 1"},
        "data": {"path": "s3://bucket/a?X-Amz-Signature=SESAME&part=1", "max_tokens": 1},
        "cluster": {"env": {"MY_TOKEN": "SESAME"}, "setup": ["export AWS_SECRET_ACCESS_KEY=SESAME"]},
        "model": {"config": {"eos_token_id": 1}},
    }
    error = f'401 for hf_{"SESAME" * 6}, Bearer SESAME, {{"password": "SESAME"}} and SESAME-from-the-shell'
    write_run(tmp_path / "a", "failed", error, settings)
    write_run(tmp_path / "b")
    shown = report([tmp_path])["runs"][0]["settings"]
    for text in [capsys.readouterr().out, *(path.read_text() for path in tmp_path.glob("report.*"))]:
        assert "SESAME" not in text and "401 for" in text
    assert shown["generate.server_command"] == "serve --api-key *** --port 1"
    assert shown["model.config.eos_token_id"] == shown["data.max_tokens"] == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", "{", "run.json is damaged"),
        ("run.json", "[]", "run.json does not hold a JSON object"),
        ("run.json", '{"layouts": []}', "is not as archspan writes it"),
        ("config.toml", "a = ", "config.toml is damaged"),
        ("eval.json", '{"gates": 1}', "is not as archspan writes it"),
        ("submission.json", "{}", "not a readable record"),
        ("report.csv/in the way", "", r"Cannot write .*report\.csv"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, text, message):
    (path := write_run(tmp_path / "run") / name).parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        report([tmp_path / "run"])


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path):
    run = write_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    (tmp_path / "weights.bin").write_bytes(bytes(range(256)))
    for paths, last, message in [
        ([], 10, "nothing to report"),
        ([run], 0, "--last 0"),
        ([run, tmp_path / "absent"], 10, "absent: No such file"),
        ([run, tmp_path / "empty"], 10, "empty holds no run"),
        ([tmp_path / "weights.bin"], 10, "no step of a Megatron log"),
    ]:
        with pytest.raises(InputError, match=message):
            report(paths, last)
    assert not list(tmp_path.rglob("report.*"))


def test_a_report_imports_no_torch(tmp_path):
    script = "import sys; from archspan.reports.compare import report; report(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, write_run(tmp_path / "run", loss=[1])]
    modules = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "matplotlib" in modules and not {"torch", "transformers", "archspan.jobs"} & {*modules}
