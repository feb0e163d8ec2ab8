"""One run: its folder, what it shows, and how it ends."""

import gc
import json
import math
import re
import struct
import threading
import tomllib
from itertools import count

import pytest
import torch

import archspan
from archspan.engine.engine import Engine
from archspan.engine.objectives import OBJECTIVES, next_token
from archspan.jobs import launch
from tests.collector import real_collector
from tests.jobs.running import record, refusal, train
from tests.reference import save_reference
from tests.small import QWEN3, column, metrics, run_settings, saved_steps, stored, worst


@pytest.fixture
def each_step(monkeypatch):
    """Has a function of the step multiply that step's loss. Returns the settings that this takes."""

    def install(factor):
        steps = count(1)
        monkeypatch.setitem(OBJECTIVES.parts, "next_token", lambda scores: next_token(scores) * factor(next(steps)))
        return {"train__micro_batch": 8}

    return install


def test_the_run_folder_has_every_documented_file_and_field(unbroken):
    shown = {path.name for path in unbroken.iterdir() if not path.name.startswith(".")}
    assert shown == {"config.toml", "run.json", "metrics.jsonl", "checkpoints", "logs"}
    fields = "step loss grad_norm lr samples tokens step_time data_wait tokens_per_s tflops_per_gpu peak_memory_gib"
    for step, line in enumerate(metrics(unbroken), 1):
        assert list(line) == fields.split()
        assert (line["step"], line["samples"], line["tokens"]) == (step, 7 * step, 7 * 40 * step)
        assert line["tokens_per_s"] == pytest.approx(7 * 40 / line["step_time"])
        assert min(line.values()) > 0
    assert (record(unbroken)["state"], step) == ("finished", 8)
    assert record(unbroken)["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    config = tomllib.loads((unbroken / "config.toml").read_text())
    assert (config["optimizer"]["min_lr"], config["checkpoint"]["every_minutes"]) == (1e-4, 30)


def test_validation_comes_at_its_interval_and_at_the_end_and_changes_nothing(documents, unbroken, tmp_path):
    train(tmp_path, documents, train__steps=8, data__validation=str(documents), train__validate_every=3)
    assert [line["step"] for line in metrics(tmp_path) if "val_loss" in line] == [3, 6, 8]
    assert column(tmp_path, "val_loss") == sorted(column(tmp_path, "val_loss"), reverse=True)
    assert column(tmp_path, "loss") == column(unbroken, "loss")


@pytest.mark.parametrize("terminal", [False, True])
def test_the_progress_line_has_loss_speed_and_time_left(terminal, documents, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    end, shown = train(tmp_path, documents), capsys.readouterr().out
    assert re.search(rf"step 4/4  loss {end['loss']:.4f}  [\d,]+ tokens/s  \S+ TFLOP/s  0:00:00 left", shown)
    assert sum("tokens/s" in line for line in shown.split("\n")) == (1 if terminal else 4)


def test_many_passes_over_the_data_are_announced_unless_asked_for(documents, tmp_path, capsys):
    train(tmp_path / "steps", documents, train__steps=1000, train__stop_at=1)
    assert re.search(r"Warning: This run passes over its \d+ samples \d+ times", capsys.readouterr().out)
    train(tmp_path / "epochs", documents, train__epochs=50, train__stop_at=1)
    assert "Warning" not in capsys.readouterr().out


def test_pretrained_weights_get_a_fine_tuning_learning_rate(documents, tmp_path):
    save_reference(tmp_path / "model", QWEN3)
    options = {"model__path": tmp_path / "model", "optimizer__lr": None, "train__steps": 2}
    assert train(tmp_path / "tuned", documents, **options)["lr"] == 2e-5
    assert train(tmp_path / "random", documents, model__init="random", **options)["lr"] == 3e-4


def test_a_non_finite_step_is_skipped_and_logged(each_step, documents, tmp_path, capsys):
    options = each_step(lambda step: {2: math.nan, 4: math.inf}.get(step, 1)) | {"train__max_skipped_steps": 2}
    assert train(tmp_path, documents, train__stop_at=1, train__steps=5, **options)["step"] == 1
    train(tmp_path, documents, train__stop_at=2, train__steps=5, **options)
    for kind in ("weights", "mean", "square"):
        assert worst(*(stored(tmp_path / f"checkpoints/step-{step}", kind) for step in (2, 1))) == 0
    assert train(tmp_path, documents, train__steps=5, **options)["state"] == "finished"
    assert [(line["step"], line["loss"]) for line in metrics(tmp_path) if "skipped" in line] == [(2, None), (4, None)]
    assert "Step 4 has a non-finite gradient" in capsys.readouterr().out
    assert all(tensor.isfinite().all() for tensor in stored(tmp_path).values())


def test_non_finite_steps_in_a_row_end_the_run_with_the_last_good_checkpoint_intact(each_step, documents, tmp_path):
    options = each_step(lambda step: math.nan if step > 3 else 1) | {"checkpoint__every": 1, "checkpoint__keep": 1}
    with pytest.raises(archspan.RunError, match="5 steps in a row, up to step 8"):
        train(tmp_path, documents, train__steps=20, **options)
    assert saved_steps(tmp_path) == [2, 3]  # step 2's weights are the last that gave a finite gradient
    assert record(tmp_path)["state"] == "failed"


@real_collector()
def test_an_error_in_one_process_finishes_the_save_and_leaves_nothing_running(each_step, documents, tmp_path):
    threads, frozen = set(threading.enumerate()), []
    options = each_step(lambda step: frozen.append(gc.get_freeze_count()) or 1 / (3 - step))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, documents, checkpoint__every=2, **options)
    assert set(threading.enumerate()) <= threads
    assert saved_steps(tmp_path) == [2]
    assert (record(tmp_path)["state"], record(tmp_path)["error"]) == ("failed", "division by zero")
    assert min(frozen) > 100 * gc.get_freeze_count()  # Python 3.12 keeps its immortal objects there


@pytest.mark.parametrize("method", ["load", "gradient"])
def test_running_out_of_gpu_memory_offers_settings_that_take_less(method, documents, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. And so on.")

    monkeypatch.setattr(Engine, method, exhausted)
    with pytest.raises(archspan.RunError, match=r"allocate 2 GiB.*This would fit: .*train.micro_batch=\d\b"):
        train(tmp_path, documents, data__path="mock", data__seq_len=8192, train__micro_batch=64, train__global_batch=64)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"out": None}, "out is not set"),
        ({"out": ""}, "out is not set"),
        ({"train.steps": None}, "must state its length"),
        ({"layout.tp": 3}, "(rule ranks_fill_the_layout)"),
        ({"ranks": 3, "layout.tp": 3}, "(rule heads_split_evenly)"),
        ({"data.path": "missing.jsonl"}, "data.path"),
        ({"data.path": "mock", "train.epochs": 1}, "train.epochs"),
        ({"model.config.hidden_act": "gelu"}, "model.config.hidden_act"),
        ({"model.tokenizer": None}, "model.tokenizer"),
        ({"model.init": "pretrained"}, "model.init"),
        ({"optimizer.min_lr": 1}, "optimizer.min_lr"),
        ({"train.objective": "other"}, "train.objective"),
        ({"checkpoint.store": "other"}, "checkpoint.store"),
        ({"lora.targets": ["qkv"]}, "lora.targets"),
        ({"plugins": ["no_such_plugin"]}, "plugins"),
    ],
)
def test_bad_input_is_refused_before_any_process_or_folder_is_made(change, words, documents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "spawn", lambda *_: pytest.fail("processes were started"))
    assert words in refusal(archspan.train, None, run_settings("run", documents, ranks=2) | change)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["config.json", "config.toml", "metrics.jsonl", "run.json"])
def test_a_users_files_in_out_are_not_overwritten(name, documents, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).write_text('{"state": "mine"}')
    assert name in refusal(train, tmp_path, documents)
    assert "cannot write" in refusal(train, tmp_path / name, documents)
    assert (tmp_path / name).read_text() == '{"state": "mine"}'


def test_tensorboard_has_each_step_once_after_going_back_to_a_checkpoint(documents, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, documents, log__tensorboard=True, train__stop_at=1)
    train(tmp_path, documents, log__tensorboard=True, train__stop_at=3, checkpoint__save=False)
    train(tmp_path, documents, log__tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx(column(tmp_path, "loss"))


def wandb_history(path):
    """The file is a LevelDB log: a header of 7 bytes, then records with one of 7, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            if items:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_gets_every_step_under_one_id_and_no_secret_is_written(start, documents, tmp_path):
    out, secret = tmp_path / "run", "0123456789abcdef0123456789abcdef01234567"
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": secret, "HF_TOKEN": secret}
    env |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for stop in (2, 4):
        job = start(run_settings(out, documents, log__wandb="tests", train__stop_at=stop), env=env)
        assert job.status() == 0, job.stderr
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    rows = [(row["step"], row["loss"]) for path in files for row in wandb_history(path)]
    assert rows == list(enumerate(column(out, "loss"), 1))
    assert not [path for path in out.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("tracker", [{"log__tensorboard": True}, {"log__wandb": "tests"}])
def test_a_tracker_that_is_not_installed_is_refused(tracker, documents, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install" in refusal(train, tmp_path, documents, **tracker)
