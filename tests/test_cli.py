import os
import subprocess
import sys
import time

import pytest

from archspan.cli import main
from archspan.config.load import read_table
from archspan.engine.objectives import OBJECTIVES
from tests.small import column, command, run_settings


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The exit status, and what went to stdout and stderr. An exception that escapes would be a traceback."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["archspan", *words])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["recipes"], ["recipes", "tiny"]])
def test_help_and_recipes_answer_without_importing_torch(words):
    done = subprocess.run([sys.executable, "-Ximporttime", "-m", "archspan", *words], capture_output=True, text=True)
    modules = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, bool(done.stdout)) == (0, True)
    assert "archspan.cli" in modules
    assert not modules & {"torch", "transformers", "numpy"}


def test_each_listed_recipe_prints_as_a_file_that_means_the_same(run, tmp_path):
    names = [line.split()[0] for line in run("recipes")[1].splitlines()]
    assert {"tiny", "qwen3-0.6b", "qwen3-8b", "llama3-8b"} <= set(names)
    for name in names:
        (tmp_path / "mine.toml").write_text(run("recipes", name)[1])
        assert read_table("mine.toml") == read_table(name)


def test_train_export_and_generate_follow_each_other(run, tmp_path):
    (tmp_path / "lr=1.toml").write_text('base = "tiny"\ntrain.steps = 2\nranks = 1')
    assert run("train", "lr=1.toml", "out=1.0", "train.global_batch=2", "data.validation=")[::2] == (0, "")
    assert column(tmp_path / "1.0", "samples") == [2, 4]
    assert run("export", "model.path=1.0", "out=my model")[::2] == (0, "")
    status, shown, _ = run("generate", "model.path=my model", "generate.prompt=1 + 1 =", "generate.max_tokens=2")
    assert (status, shown[:7]) == (0, "1 + 1 =")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("train tiny train.stpes=3", "train.steps"),
        ("train tiny.toml", "'tiny.toml' is neither a file nor a recipe"),
        ("train tiny data.path=missing.txt", "data.path"),
        ("train tiny model.path=./missing", "model.path"),
        ("train", "out is not set"),
        ("export model.path=somewhere", "out is not set"),
        ("export out=model", "model.path"),
        ("generate generate.prompt=a", "model.path"),
        ("recipes tinny", "tiny"),
    ],
)
def test_bad_input_gives_status_2_and_one_message(words, named, run):
    status, shown, error = run(*words.split())
    assert (status, shown, error.count("\n")) == (2, "", 1)
    assert error.startswith("archspan: ")
    assert named in error


def test_a_failed_run_gives_status_1_and_one_message(run, documents, monkeypatch):
    monkeypatch.setitem(OBJECTIVES.parts, "next_token", lambda scores: scores.target / 0)
    status, _, error = run(*command("train", run_settings("run", documents, train__steps=9))[3:])
    assert (status, error.count("\n")) == (1, 1)
    assert "non-finite gradient" in error


@pytest.mark.parametrize(("rank", "start"), [(0, "archspan: 'x'"), (1, ""), (2, "archspan: rank 2: 'x'"), (3, "")])
def test_a_file_that_one_node_lacks_is_reported_by_that_nodes_first_rank(rank, start, run, monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": str(rank), "WORLD_SIZE": "4", "LOCAL_RANK": str(rank % 2)})
    monkeypatch.setattr(time, "sleep", lambda _: None)
    status, _, error = run("train", "x")
    assert (status, error.partition(" is neither")[0]) == (2, start)
