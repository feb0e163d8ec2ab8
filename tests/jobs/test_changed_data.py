"""Data that changes under a run either does not reach it, or ends it by the file's name before any step has seen it."""

import os
import shutil
from itertools import count

import numpy as np
import pytest
from PIL import Image

import archspan
from archspan.data.tokenizer import load_tokenizer
from archspan.engine.objectives import OBJECTIVES, next_token
from tests.data.reading import opened, write_jsonl, write_pair
from tests.jobs.running import assert_identical, refusal
from tests.pictures import save_halves, write_captions
from tests.small import QWEN3, TEMPLATE, run_settings, write_documents

SMALL = QWEN3 | {"num_hidden_layers": 1}
OPTIONS = {"train__steps": 6, "train__micro_batch": 8, "checkpoint__every": 1}


def write_tokens(prefix, seed):
    return write_pair(prefix, np.random.default_rng(seed).integers(256, size=(40, 50)))


def replace_by_rename(data):
    write_tokens(data / "new", 1)
    (data / "new.bin").replace(data / "a.bin")


def paint_black(data):
    for path in data.glob("*.png"):
        Image.new("RGB", Image.open(path).size).save(path)


@pytest.fixture
def changing(tmp_path, monkeypatch):
    """Gives the settings of a run whose second step calls `change`, after an unbroken run and a copy of the data."""

    def prepare(kind, change):
        (data := tmp_path / "data").mkdir()
        if kind == "images":
            options = save_halves(tmp_path, SMALL) | {"config": {}, "data__seq_len": 96, "data": write_captions(data)}
        else:
            path = write_tokens(data / "a", 0) if kind == "pair" else write_documents(data / "a.jsonl")
            options = {"config": SMALL, "data": path}
        archspan.train(None, run_settings(tmp_path / "unbroken", **options, **OPTIONS))
        shutil.copytree(data, tmp_path / "copy")
        steps = count(1)

        def objective(scores):
            if next(steps) == 2:
                change(data)
            return next_token(scores)

        monkeypatch.setitem(OBJECTIVES.parts, "next_token", objective)
        return run_settings(tmp_path / "run", **options, **OPTIONS)

    return prepare


@pytest.mark.parametrize(
    ("kind", "change", "name"),
    [
        ("pair", lambda data: write_tokens(data / "a", 1), "a.bin"),
        ("pair", lambda data: os.truncate(data / "a.bin", 10), "a.bin"),
        ("images", paint_black, ".png"),
    ],
)
def test_an_edit_ends_the_run_by_name_and_it_resumes_once_that_is_undone(kind, change, name, changing, tmp_path):
    run = changing(kind, change)
    assert name in refusal(archspan.train, None, run)
    shutil.copytree(tmp_path / "copy", tmp_path / "data", dirs_exist_ok=True)
    archspan.train(None, run)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("pair", lambda data: (data / "a.bin").touch()),
        ("pair", replace_by_rename),
        ("pair", shutil.rmtree),
        ("text", lambda data: write_documents(data / "a.jsonl", seed=1)),
    ],
)
def test_a_change_that_cannot_reach_the_run_leaves_it_alone(kind, change, changing, tmp_path):
    archspan.train(None, changing(kind, change))
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("suffix", [".bin", ".idx", ".contents", ".packing"])
@pytest.mark.parametrize("damage", ["zeroed", "cut", "purged"])
def test_a_damaged_cache_is_made_again(suffix, damage, tmp_path):
    def samples():
        data = opened(chats, tokenizer, cache=str(tmp_path / "cache"), seq_len=64)
        return data.fingerprint, [data.stream()[number].tokens.tolist() for number in range(data.epoch)]

    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "a" * n, "completion": "b"} for n in range(1, 9)])
    (tokenizer := load_tokenizer("bytes")).chat_template = TEMPLATE
    expected = samples()
    (path,) = (tmp_path / "cache").glob(f"*{suffix}")
    half = path.read_bytes()[: path.stat().st_size // 2]
    path.unlink() if damage == "purged" else path.write_bytes(half + bytes(len(half) * (damage == "zeroed")))
    assert samples() == expected


def test_a_resume_names_the_source_that_has_changed(tmp_path):
    blend = {str(write_tokens(tmp_path / name, seed)): 1 for seed, name in enumerate("ab")}
    run = run_settings(tmp_path / "run", "", SMALL, train__stop_at=1) | {"data.path": blend}
    archspan.train(None, run)
    assert f"have changed for {write_tokens(tmp_path / 'b', 2)}. Undo" in refusal(archspan.train, None, run)
