"""What a new user is told: about a command that is written another way, a short run, and slow work."""

import subprocess
import sys
import tomllib

import pytest

import archspan
from archspan.cli import main
from archspan.data.indexed import Indexed
from archspan.jobs.scoreboard import missed
from tests.jobs.running import ROOT, train
from tests.pictures import save_halves, write_captions
from tests.small import QWEN3, column, run_settings


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("train tiny --train.steps 3", "--train.steps is not an option"),
        ("train tiny --train.steps=3", "key=value, without dashes"),
        ("submit tiny --dryrun", "--help lists those"),
        ("generate run generate.prompt=a", "write model.path=run."),
        ("train Qwen/Qwen3-8B", "write model.path=Qwen/Qwen3-8B."),
        ("train configs/mine.toml", "The recipes are"),
        ("export tiny out=model", "describes a training run"),
    ],
)
def test_another_tools_habit_gets_our_way_of_writing_it(words, cure, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("run", "tiny"):
        (tmp_path / folder).mkdir()
    monkeypatch.setattr(sys, "argv", ["archspan", *words.split()])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 2
    assert cure in capsys.readouterr().err


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    shown = subprocess.check_output([sys.executable, "-m", "archspan", "--version"], text=True)
    assert shown == f"archspan {version}\n"


def test_a_run_says_its_length_first_and_where_it_carries_on(documents, tmp_path, capsys):
    length = "The run has 4 step(s) of 7 sample(s), with up to 40 tokens each."
    for stop_at, first in ((2, length), (None, f"{length} It carries on after step 2.")):
        train(tmp_path, documents, train__stop_at=stop_at)
        assert capsys.readouterr().out.splitlines()[0] == first
    train(tmp_path, documents)
    assert "has taken all of its 4 step(s)" in capsys.readouterr().out


def test_the_time_left_is_that_to_the_stop(documents, tmp_path, capsys):
    train(tmp_path, documents, train__steps=10**6, train__stop_at=2)
    (last,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("step 2/"))
    assert last.endswith(" 0:00:00 left")


def test_epochs_that_come_to_few_steps_get_a_warning(documents, tmp_path, capsys):
    train(tmp_path, documents, train__epochs=1, train__global_batch=64)
    assert len(column(tmp_path, "loss")) < 10
    assert "Warning: So few steps teach little" in capsys.readouterr().out


def test_slow_work_on_data_shows_in_a_log(documents, tmp_path, capsys, monkeypatch):
    text = {"data.path": documents, "model.tokenizer": "bytes"}
    archspan.tokenize(None, text | {"out": tmp_path / "quick"})
    assert "%" not in capsys.readouterr().out

    monkeypatch.setattr("archspan.data.progress.QUIET_SECONDS", 0)
    tokens = len(Indexed(archspan.tokenize(None, text | {"out": tmp_path / "slow"})).tokens)
    shown = capsys.readouterr().out
    assert f"Tokenizing documents.jsonl: 100%, {tokens:,} tokens\n" in shown
    assert f"Checking ids: 100%, {tokens:,} tokens\n" in shown

    halves = save_halves(tmp_path, QWEN3) | {"data__seq_len": 96}
    archspan.preview(None, run_settings(tmp_path / "run", write_captions(tmp_path), {}, **halves))
    assert "Checking images: 100%" in capsys.readouterr().out


def test_a_recovery_that_is_unknown_is_not_blamed_on_quantization():
    gate = {"limit": 0.98, "value": None, "stderr": None, "passed": False}
    message = missed({"quantized": True, "gates": {"min_recovery": gate}})
    assert "ask more questions" in message
    assert "Distillation" not in message


@pytest.mark.parametrize(("file", "what"), [("adapter_config.json", "PEFT adapter"), ("run_config.yaml", "Megatron")])
def test_a_folder_that_is_no_model_is_called_what_it_is(file, what, tmp_path):
    (tmp_path / file).touch()
    with pytest.raises(archspan.InputError, match=what):
        archspan.generate(None, {"model.path": tmp_path, "generate.prompt": "a"})
