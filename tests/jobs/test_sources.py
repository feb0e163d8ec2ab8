"""A verb uses the weights that the user means, and loses none of them on the way."""

import shutil
from pathlib import Path

import pytest

import archspan
from tests.jobs.running import assert_identical, refusal, train
from tests.pictures import save_halves, write_captions
from tests.reference import save_reference
from tests.small import QWEN3, run_settings, saved_steps

UNTIED = QWEN3 | {"tie_word_embeddings": False}


@pytest.mark.parametrize("verb", [archspan.export, archspan.generate])
def test_a_training_config_does_not_stand_for_its_result(verb, documents, tmp_path):
    save_reference(tmp_path / "base", QWEN3)
    archspan.train(None, run_settings(tmp_path / "run", documents, {}, model__path=tmp_path / "base", train__steps=1))
    rest = {"out": tmp_path / "new", "generate.prompt": "a", "generate.max_tokens": 1}
    for config in (tmp_path / "run/config.toml", "tiny"):
        with pytest.raises(archspan.InputError, match=r"untrained.*model.path="):
            verb(config, rest)
    with pytest.raises(archspan.InputError, match="names no weights"):
        verb(None, rest | {"model.path": tmp_path / "base/config.json"})
    assert verb(tmp_path / "run/config.toml", rest | {"model.path": tmp_path / "run"})


def test_a_fork_keeps_every_trained_tensor(documents, tmp_path):
    archspan.train(None, run_settings(tmp_path / "run", documents, UNTIED, train__steps=1))
    with pytest.raises(archspan.InputError, match=r"lm_head.weight, for which"):
        archspan.train(None, run_settings(tmp_path / "fork", documents, QWEN3, train__fork=tmp_path / "run"))


def test_the_checkpoint_under_a_lora_run_is_never_pruned(documents, tmp_path):
    base = run_settings(tmp_path / "base", documents, checkpoint__every=1, checkpoint__keep=1)
    archspan.train(None, base | {"train.stop_at": 1})
    archspan.train(None, run_settings(tmp_path / "lora", documents, {}, model__path=tmp_path / "base", lora__rank=2))
    archspan.train(None, base)
    assert saved_steps(tmp_path / "base") == [1, 4]
    assert archspan.export(None, {"model.path": tmp_path / "lora", "out": tmp_path / "merged"}).is_dir()


def test_a_lora_run_follows_its_base_to_another_folder(documents, tmp_path):
    save_reference(tmp_path / "base", QWEN3)
    run = run_settings(tmp_path / "run", documents, {}, model__path=tmp_path / "base", lora__rank=2)
    archspan.train(None, run | {"train.stop_at": 2})
    shutil.move(tmp_path / "base", tmp_path / "moved")
    export = {"model.path": tmp_path / "run", "out": tmp_path / "merged"}
    with pytest.raises(archspan.InputError, match="needs its base model"):
        archspan.export(None, export)
    assert (archspan.export(None, export | {"export.adapter": True}) / "adapter_model.safetensors").exists()
    assert archspan.train(None, run | {"model.path": tmp_path / "moved"})["state"] == "finished"
    assert (archspan.export(None, export) / "model.safetensors").exists()


def test_a_finished_lora_run_finds_a_base_that_moved_with_it_or_whose_new_place_it_was_told(documents, tmp_path):
    def merged(run):
        return (archspan.export(None, {"model.path": run, "out": tmp_path / "out"}) / "model.safetensors").read_bytes()

    old, new = tmp_path / "old", tmp_path / "new"
    archspan.train(None, run_settings(old / "base", documents, train__steps=1))
    archspan.train(None, run_settings(old / "run", documents, {}, model__path=old / "base", lora__rank=2))
    expected = merged(old / "run")
    old.rename(new)
    assert merged(new / "run") == expected

    (new / "base").rename(new / "aside")
    archspan.train(None, run_settings(old / "base", documents, train__steps=1, seed=1))
    with pytest.raises(archspan.InputError, match=r"no longer those.*model.path=NEW"):
        merged(new / "run")
    archspan.train(new / "run/config.toml", {"model.path": new / "aside"})
    assert merged(new / "run") == expected


@pytest.mark.parametrize("key", ["model.path", "model.vision"])
def test_the_command_that_mends_a_moved_base_works_for_a_fork_and_for_an_encoder(key, documents, tmp_path):
    (old := tmp_path / "old").mkdir()
    if key == "model.path":
        save_reference(old / "base", QWEN3)
        first = run_settings(old / "first", documents, {}, model__path=old / "base", lora__rank=2, train__steps=1)
        archspan.train(None, first)
        archspan.train(None, first | {"out": old / "run", "train.fork": old / "first", "train.steps": 2})
    else:
        halves = save_halves(old, QWEN3) | {"data__seq_len": 96, "train__steps": 1}
        first = run_settings(old / "run", write_captions(tmp_path), {}, **halves, model__freeze=["vision", "language"])
        archspan.train(None, first)
    new = old.rename(tmp_path / "new")
    moved = (new / Path(first[key]).name).rename(tmp_path / "moved")
    export = {"model.path": new / "run", "out": tmp_path / "out"}
    assert f"`archspan train {new}/run/config.toml {key}=NEW`" in refusal(archspan.export, None, export)
    archspan.train(new / "run/config.toml", {key: moved})
    assert (archspan.export(None, export) / "model.safetensors").exists()


def test_a_student_keeps_its_teacher_while_that_run_goes_on(documents, tmp_path):
    teacher = run_settings(tmp_path / "teacher", documents, checkpoint__every=1, checkpoint__keep=1, seed=1)
    archspan.train(None, teacher | {"train.stop_at": 1})
    taught = {"train__objective": "distill", "teacher__path": tmp_path / "teacher"}
    train(tmp_path / "whole", documents, **taught)
    train(tmp_path / "parts", documents, **taught, train__stop_at=2)
    archspan.train(None, teacher)
    train(tmp_path / "parts", documents, **taught)
    assert_identical(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("key", ["out", "model.path", "data.path", "data.validation", "train.fork"])
def test_the_home_of_nobody_is_refused_by_its_key(key):
    with pytest.raises(archspan.InputError, match=f"{key}: .*no user"):
        archspan.train("tiny", {key: "~nosuchuser/x"})
