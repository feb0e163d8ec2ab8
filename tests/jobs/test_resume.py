"""Stopping and carrying on: what stays the same, what may change, and what is refused."""

import shlex
import shutil
import threading
from collections import defaultdict
from unittest.mock import patch

import pytest

import archspan
from archspan.config.load import load_settings, read_toml
from archspan.engine.batch import Batch
from archspan.engine.engine import Engine
from tests.jobs.running import assert_identical, assert_same_losses, record, refusal, train
from tests.reference import save_reference
from tests.small import QWEN3, column, metrics, run_settings, saved_steps, stored, worst, write_documents


def samples_seen(settings):
    """The samples that this rank's model is given, by step."""
    seen, labels, gradient, share = defaultdict(dict), [], Engine.gradient, Batch.share

    def labelled(engine, batch, label, *rest):
        labels.append(label)
        return gradient(engine, batch, label, *rest)

    def noted(batch, tower, micro, replica):
        own = share(batch, tower, micro, replica)
        if threading.current_thread() is threading.main_thread():  # the loader's lays out the next step
            seen[labels[-1]][micro] = [tuple(sample.tokens.tolist()) for sample in own.samples]
        return own

    with patch.object(Engine, "gradient", labelled), patch.object(Batch, "share", noted):
        archspan.train(None, settings)
    return {step: [sample for samples in micros.values() for sample in samples] for step, micros in seen.items()}


def by_step(ranks):
    return [sorted(sample for rank in ranks for sample in rank[step]) for step in ranks[0]]


def flat(steps):
    return sorted(sample for step in steps for sample in step)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Twenty different samples: 40 bytes each, and the end token as the last target."""
    path = tmp_path_factory.mktemp("few") / "few.txt"
    path.write_text("".join(f"{number:03} ".ljust(39, chr(97 + number)) + "." for number in range(20)))
    return path


@pytest.fixture(scope="module")
def halfway(documents, tmp_path_factory):
    out = tmp_path_factory.mktemp("halfway")
    train(out, documents, train__steps=8, train__stop_at=4)
    return out


@pytest.fixture
def out(halfway, tmp_path):
    """A run stopped after four of eight steps."""
    return shutil.copytree(halfway, tmp_path / "run")


def test_four_then_three_then_one_rank_see_exactly_the_samples_of_an_unbroken_run(pool, few, tmp_path):
    expected = by_step([samples_seen(run_settings(tmp_path / "unbroken", few, train__steps=7))])
    seen = []
    for ranks, stop in ((4, 2), (3, 4), (1, 7)):  # the epochs end inside steps 3 and 6
        part = run_settings(tmp_path / "run", few, train__steps=7, train__stop_at=stop)
        seen += by_step(pool.run(ranks, samples_seen, part))
    assert seen == expected
    assert [len(step) for step in seen] == [7] * 7
    assert len(set(flat(seen[:2]))) == 14
    assert len(set(flat(seen[:3]))) == 20
    assert_same_losses(tmp_path / "run", tmp_path / "unbroken")
    assert worst(stored(tmp_path / "run"), stored(tmp_path / "unbroken")) < 1e-4
    assert [(own["ranks"], own["from_step"]) for own in record(tmp_path / "run")["layouts"]] == [(4, 0), (3, 2), (1, 4)]


def test_another_global_batch_repeats_and_skips_no_sample_and_continues_the_warm_up(few, tmp_path):
    run = run_settings(tmp_path, few, train__steps=None, train__epochs=1, optimizer__warmup_steps=4)
    seen = by_step([samples_seen(run | {"train.global_batch": 2, "train.stop_at": 3})])
    seen += by_step([samples_seen(run | {"train.global_batch": 8})])
    assert [len(step) for step in seen] == [2, 2, 2, 8, 6]
    assert len(set(flat(seen))) == 20
    assert column(tmp_path, "lr")[:4] == pytest.approx([0.25e-3, 0.5e-3, 0.75e-3, 1e-3])


@pytest.mark.parametrize("options", [{"optimizer__state": "bf16"}, {"optimizer__name": "muon"}, {"lora__rank": 2}])
def test_a_resumed_blend_is_bit_for_bit_the_unbroken_one(options, documents, few, tmp_path):
    options = options | {"data__path": {str(documents): 0.7, str(few): 0.3}}
    train(tmp_path / "unbroken", None, **options)
    train(tmp_path / "run", None, train__stop_at=3, **options)
    train(tmp_path / "run", None, **options)
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_config_toml_resumes_the_run_from_any_folder(documents, unbroken, tmp_path, monkeypatch, capsys):
    shutil.copy(documents, tmp_path / "a $b.jsonl")
    monkeypatch.chdir(tmp_path)
    assert train("my run", "a $b.jsonl", train__steps=8, train__stop_at=3)["state"] == "stopped"
    monkeypatch.chdir("/")
    _, _, config = shlex.split(capsys.readouterr().out.split("`")[-2])  # the command that the run ends by showing
    assert archspan.train(config)["state"] == "finished"
    assert_identical(tmp_path / "my run", unbroken)


def test_config_toml_resumes_the_copy_that_it_lies_in_unless_out_was_edited(halfway, unbroken, tmp_path):
    config = shutil.copytree(halfway, tmp_path / "copy") / "config.toml"
    archspan.train(config)
    assert_identical(tmp_path / "copy", unbroken)
    assert saved_steps(halfway) == [4]
    config.write_text(config.read_text().replace(str(tmp_path / "copy"), str(tmp_path / "other")))
    assert load_settings(config).out_folder == tmp_path / "other"


def test_a_fork_by_config_toml_derives_the_defaults_from_its_own_settings(documents, tmp_path):
    train(tmp_path / "run", documents, train__micro_batch=None, train__steps=2)
    fork = {"out": tmp_path / "fork", "train.fork": tmp_path / "run", "train.steps": 3, "optimizer.lr": 1e-5}
    archspan.train(tmp_path / "run/config.toml", fork | {"train.global_batch": 16})
    resolved = read_toml(tmp_path / "fork/config.toml")
    assert (resolved["optimizer"]["min_lr"], resolved["train"]["micro_batch"]) == (1e-5 / 10, 16)


def test_a_finished_run_is_left_as_it_is(out, documents):
    first, lines = train(out, documents, train__steps=8), metrics(out)
    assert train(out, documents, train__steps=8) == first
    assert metrics(out) == lines


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("seed", 7),
        ("data.seq_len", 32),
        ("data.path", "mock"),
        ("data.limit", 50),
        ("data.validation", 0.1),
        ("data.isolate_documents", True),
        ("model.config.num_hidden_layers", 4),
        ("model.config.rope_theta", 5e5),
        ("optimizer.name", "muon"),
        ("lora.rank", 4),
        ("train.objective", "other"),
        ("train.fork", "elsewhere"),
        ("train.steps", 80),
        ("train.epochs", 9.0),
        ("optimizer.lr", 2e-3),
        ("optimizer.schedule", "constant"),
        ("optimizer.warmup_steps", 4),
    ],
)
def test_a_change_that_makes_another_run_is_refused_by_its_key(key, value, out, documents):
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert f" {key} " in refusal(archspan.train, None, run_settings(out, documents, train__steps=8) | {key: value})
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_other_contents_under_the_same_names_are_refused(tmp_path):
    model, data = tmp_path / "model", write_documents(tmp_path / "data.jsonl")
    reference = save_reference(model, QWEN3)
    run = run_settings(tmp_path / "run", data, config={}, model__path=model, model__tokenizer=None, train__stop_at=2)
    archspan.train(None, run)
    write_documents(data, seed=1)
    assert "the contents of data.path" in refusal(archspan.train, None, run)
    write_documents(data)
    reference.model.norm.weight.data += 1
    reference.model.embed_tokens.weight.data += 1
    reference.save_pretrained(tmp_path / "other")
    assert " model.path is " in refusal(archspan.train, None, run | {"model.path": tmp_path / "other"})
    reference.save_pretrained(model)
    assert "the weights in model.path" in refusal(archspan.train, None, run)


def test_changes_that_leave_the_result_alone_are_allowed(out, documents, unbroken, tmp_path):
    moved = shutil.copy(documents, tmp_path / "moved.jsonl")
    changes = {"train__micro_batch": 3, "train__recompute": "full", "layout__shard": "full", "checkpoint__every": 1}
    train(out, moved, train__steps=8, data__cache=tmp_path / "cache", **changes)
    assert_same_losses(out, unbroken)


@pytest.mark.parametrize(
    "change",
    [
        {"train__global_batch": 3},
        {"train__precision": "bf16", "optimizer__state": "bf16"},
        {"optimizer__weight_decay": 0, "optimizer__clip": 0.5, "optimizer__betas": [0.8, 0.9]},
        {"data__validation": "mock"},
    ],
)
def test_other_batches_precisions_optimizer_settings_and_validation_are_allowed(change, out, documents, unbroken):
    assert train(out, documents, train__steps=8, **change)["state"] == "finished"
    assert column(out, "lr") == column(unbroken, "lr")


@pytest.mark.parametrize("schedule", ["constant", "wsd"])
def test_more_steps_are_allowed_while_the_learning_rate_is_flat(schedule, documents, tmp_path):
    options = {"optimizer__schedule": schedule, "optimizer__warmup_steps": None, "train__global_batch": 1}
    train(tmp_path, documents, train__steps=20, train__stop_at=3, **options)
    train(tmp_path, documents, train__steps=2000, train__stop_at=5, **options)
    assert column(tmp_path, "lr") == [1e-3] * 5


def test_a_fork_that_changes_nothing_continues_like_its_source(out, documents, unbroken, tmp_path):
    train(tmp_path / "fork", documents, config={}, model__tokenizer=None, train__steps=8, train__fork=out)
    assert column(tmp_path / "fork", "step") == [5, 6, 7, 8]
    assert column(tmp_path / "fork", "loss") == column(unbroken, "loss")[4:]
    assert worst(stored(tmp_path / "fork"), stored(unbroken)) == 0
    assert saved_steps(out) == [4]


def test_a_fork_takes_up_each_source_where_it_was_and_resumes_without_its_source(few, documents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = flat(by_step([samples_seen(run_settings("first", few, train__steps=2, train__global_batch=5))]))
    blend = {"data__path": {str(few): 1, str(documents): 1}, "train__global_batch": 10, "optimizer__lr": 1e-2}
    fork = run_settings("fork", None, train__fork="first", **blend)
    later = flat(by_step([samples_seen(fork | {"train.stop_at": 3})]))
    shutil.rmtree("first")
    later += flat(by_step([samples_seen(fork)]))
    numbered = [sample for sample in first + later if sample[0] == ord("0")]
    assert (len(numbered), len(set(numbered)), len(later)) == (20, 20, 20)


def test_a_forks_tokens_count_from_the_first_start_under_another_sequence_length(out, documents, tmp_path):
    tokens = 4 * 7 * 40 + 2 * 7 * 160
    end = train(tmp_path / "fork", documents, train__fork=out, data__seq_len=160, train__tokens=tokens)
    assert (end["step"], end["tokens"]) == (6, tokens)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"train__steps": 4}, "Make the run longer"),
        ({"optimizer__name": "muon"}, "optimizer.name is 'muon'"),
        ({"config": QWEN3 | {"hidden_size": 32}}, "model.config makes it"),
        ({"train__fork": "nowhere"}, "neither a run folder nor a checkpoint"),
    ],
)
def test_a_fork_that_cannot_work_is_refused(change, words, out, documents, tmp_path):
    assert words in refusal(train, tmp_path / "fork", documents, **{"train__fork": out, "train__steps": 8} | change)
    assert not (tmp_path / "fork").exists()


def test_a_run_as_model_path_gives_its_weights_only(out, documents, tmp_path):
    end = train(tmp_path / "new", documents, config={}, model__path=out, train__steps=0)
    assert end["step"] == 0
    assert worst(stored(tmp_path / "new"), stored(out)) == 0
    assert not any(tensor.any() for tensor in stored(tmp_path / "new", "mean").values())
