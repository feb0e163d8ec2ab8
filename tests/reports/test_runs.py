import json

import pytest

from archspan.errors import InputError
from archspan.reports import runs
from archspan.reports.runs import is_maximized, score
from tests.reports.folders import write_run


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        ("step_time", [90, 1, 2, 9], 2),
        ("tokens_per_s", [1, 10, 20, 90], 20),
        ("tflops_per_gpu", [5, 7], 6),
        ("loss", [90, 1, 2, 9], 4),
        ("loss", [90, 1, None, 9], 5),
        ("loss", [1, None, None, None], None),
        ("grad_norm", [90, 1, 2, 9], 4),
        ("val_loss", [3, 4, ..., ..., ..., ...], 4),
        ("val_loss", [3, ..., None], None),
        ("val_loss", [..., ...], None),
        ("loss", [], None),
    ],
)
def test_a_score_is_the_median_the_mean_or_the_last_value(tmp_path, metric, values, expected):
    assert score(write_run(tmp_path / "run", **{metric: values}), metric, last=3) == expected


def test_a_score_may_come_from_an_evaluation_or_a_generation(tmp_path):
    assert score(tmp_path, "score") is None
    (tmp_path / "eval.json").write_text(json.dumps({"score": 0.61}))
    (tmp_path / "generate.json").write_text(json.dumps({"tokens_per_s": 140}))
    assert (score(tmp_path, "score"), score(tmp_path, "tokens_per_s")) == (0.61, 140)


def test_speeds_and_accuracies_are_maximized_and_losses_are_not():
    assert all(map(is_maximized, ["tokens_per_s", "tflops_per_gpu", "score", "accuracy_1", "acceptance_length"]))
    assert not any(map(is_maximized, ["step_time", "loss", "val_loss", "peak_memory_gib", "kl"]))
    assert not is_maximized("score", "perplexity")


@pytest.mark.parametrize("chunk", [7, 2**24])
@pytest.mark.parametrize(("tail", "expected"), [('{"step": 3, "loss": 1', 5), ("\0\0\0", 5), ('{"loss": 2}\r', 4)])
def test_only_a_torn_last_line_is_left_out(tmp_path, monkeypatch, chunk, tail, expected):
    monkeypatch.setattr(runs, "CHUNK", chunk)
    with (write_run(tmp_path / "run", loss=[4, 6]) / "metrics.jsonl").open("a") as file:
        file.write(tail)
    assert score(tmp_path / "run", "loss") == expected


@pytest.mark.parametrize("chunk", [7, 2**24])
@pytest.mark.parametrize("line", ['{"step": 3, "lo', '{"loss": "high"}', "[1]"])
def test_a_damaged_line_is_named(tmp_path, monkeypatch, chunk, line):
    monkeypatch.setattr(runs, "CHUNK", chunk)
    with (write_run(tmp_path / "run", loss=[4, 6]) / "metrics.jsonl").open("a") as file:
        file.write(line + '\n{"step": 4, "loss": 1}\n')
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 3,"):
        score(tmp_path / "run", "loss")
