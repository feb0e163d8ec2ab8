"""A checkpoint that is not what was written is never loaded."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import archspan
from archspan.checkpoint.tensors import Entry, Files
from archspan.parallel.boxes import Box
from tests.jobs.running import assert_identical, assert_same_losses, record, refusal
from tests.reference import save_reference
from tests.small import QWEN3, metrics, run_settings, saved_steps, stored, worst


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def change_a_count(path):
    path.write_text(path.read_text().replace('"samples": 28', '"samples": 20'))


DAMAGE = [
    ("weights-00000.safetensors", flip_last_bit),
    ("weights-00000.safetensors", os.remove),
    ("square-00000.safetensors", lambda path: os.truncate(path, 100)),
    ("config.json", flip_last_bit),
    ("tokenizer.json", os.remove),
    ("manifest.json", os.remove),
    ("manifest.json", flip_last_bit),
    ("manifest.json", change_a_count),
]


@pytest.fixture(scope="module")
def source(documents, tmp_path_factory):
    """Settings, and their finished run, with checkpoints 2 and 4 and a tokenizer in each."""
    folder = tmp_path_factory.mktemp("source")
    save_reference(folder / "model", QWEN3)
    model = {"config": {}, "model__path": folder / "model", "model__tokenizer": None}
    settings = run_settings(folder / "run", documents, checkpoint__every=2, **model)
    archspan.train(None, settings)
    return settings


@pytest.fixture
def out(source, tmp_path):
    return shutil.copytree(source["out"], tmp_path / "run")


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_a_run_goes_back_to_its_newest_whole_checkpoint_and_says_so(name, damage, source, out, capsys):
    files = set(os.listdir(out / "checkpoints/step-4"))  # noqa: PTH208
    damage(out / "checkpoints/step-4" / name)
    archspan.train(None, source | {"out": out})
    assert f"step-4/{name} " in capsys.readouterr().out
    assert (out / "damaged/step-4.0").is_dir()
    assert {path.name for path in (out / "checkpoints/step-4").iterdir()} == files
    assert_identical(out, source["out"])


def test_several_ranks_go_back_together(pool, source, out):
    flip_last_bit(out / "checkpoints/step-4/mean-00000.safetensors")
    pool.run(3, archspan.train, None, source | {"out": out})
    assert (out / "checkpoints/step-4/weights-00002.safetensors").exists()
    assert_same_losses(out, source["out"])


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_with_no_whole_checkpoint_nothing_starts_again_and_nothing_reads_it(name, damage, source, out, tmp_path):
    shutil.rmtree(out / "checkpoints/step-2")
    damage(out / "checkpoints/step-4" / name)
    assert name in refusal(archspan.train, None, source | {"out": out})
    assert saved_steps(out) == [4]
    assert name in refusal(archspan.train, None, source | {"out": tmp_path / "a", "train.fork": out, "train.steps": 5})
    if not name.startswith("square"):
        message = refusal(archspan.export, None, {"out": tmp_path / "b", "model.path": out})
        assert name in message and "earlier checkpoint" in message
        assert name in refusal(archspan.generate, None, {"generate.prompt": "a", "model.path": out})


def test_a_run_whose_newest_checkpoint_is_gone_says_where_it_goes_on(source, out, capsys):
    shutil.rmtree(out / "checkpoints/step-4")
    archspan.train(None, source | {"out": out})
    assert "Warning: The run got beyond step 2" in capsys.readouterr().out
    assert_identical(out, source["out"])
    dropped = (out / "logs/dropped-metrics.jsonl").read_text().splitlines()
    assert dropped == (Path(source["out"]) / "metrics.jsonl").read_text().splitlines()[2:]


def test_a_damaged_line_of_metrics_costs_no_other(source, out, capsys):
    (out / "metrics.jsonl").write_text(damaged := "x" + (out / "metrics.jsonl").read_text()[1:])
    archspan.train(None, source | {"out": out})
    assert (out / "metrics.jsonl").read_text() == damaged
    assert "got beyond" not in capsys.readouterr().out


def test_a_run_whose_checkpoints_are_all_gone_does_not_start_again_over_its_metrics(source, out):
    shutil.rmtree(out / "checkpoints")
    assert "its checkpoints are gone" in refusal(archspan.train, None, source | {"out": out})
    assert metrics(out) == metrics(source["out"])


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text("{}\n")])
def test_checkpoints_outlive_the_runs_other_files(name, damage, source, out, tmp_path):
    damage(out / name)
    exported = archspan.export(None, {"model.path": out, "out": tmp_path / "model"})
    assert worst(load_file(exported / "model.safetensors"), stored(source["out"])) == 0
    assert archspan.train(None, source | {"out": out})["state"] == "finished"
    assert record(out)["layouts"][-1]["from_step"] == 4


def test_a_newer_format_is_refused_and_not_taken_for_damage(source, out):
    path = out / "checkpoints/step-4/manifest.json"
    path.write_text(json.dumps({"format_version": 2}))
    assert "needs a newer archspan" in refusal(archspan.train, None, source | {"out": out})
    assert saved_steps(out) == [2, 4]


def test_a_read_joins_stored_boxes_and_fails_unless_they_cover_it(tmp_path):
    matrix, whole = torch.arange(24.0).view(4, 6), Box.all_of("w", (4, 6))
    boxes = {"top": whole.row_part(0, 2), "left": whole.row_part(1, 2).column_part(0, 2)}
    save_file({"top": matrix[:2].clone(), "left": matrix[2:, :3].contiguous()}, tmp_path / "file")
    files = Files(Entry(box, tmp_path / "file", key) for key, box in boxes.items())
    assert files.read(Box("w", (4, 6), range(1, 4), range(1, 3))).equal(matrix[1:, 1:3])
    assert "cover 18 of the 24" in refusal(files.read, whole)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: min(folder.glob("model-*")).unlink(), "model-00001"),
        (lambda folder: os.truncate(min(folder.glob("model-*")), 1000), "model-00001"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{"), "index of shards"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "Pickled weights are never loaded"),
    ],
)
def test_a_damaged_model_folder_is_refused(damage, words, documents, tmp_path):
    save_reference(tmp_path / "model", QWEN3, max_shard_size="200KB")
    damage(tmp_path / "model")
    assert words in refusal(
        archspan.train, None, run_settings(tmp_path / "run", documents, model__path=tmp_path / "model")
    )
    assert not (tmp_path / "run").exists()
