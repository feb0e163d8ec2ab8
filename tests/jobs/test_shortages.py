"""A disk that is full or protected, and too little GPU memory: one message, and nothing is lost."""

import ctypes
import json
import os
import resource
import shlex
import shutil
import sys
from functools import partial

import pytest
import torch

import archspan
from archspan.config.load import parse_overrides
from archspan.nn.linear import Linear
from tests.jobs.running import ROOT, assert_identical, assert_same_losses, record
from tests.pool import free_port
from tests.small import QWEN3, run_settings, saved_steps

VERBS = {
    "export": {},
    "quantize": {"quantize.samples": 2},
    "eval": {"eval.task": "perplexity", "eval.limit": 2},
    "generate": {"generate.max_tokens": 2, "data.limit": 2},
}


def limit_files_to(size):
    """The kernel then refuses a write just as on a full disk. The job's terminal is a file, and needs 1 kB."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def obey_permissions():
    """Root would not. This gives up the process's capabilities."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0


def exhausted(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. And so on.")


def message(job, status):
    assert job.status() == status, job.stderr
    (line,) = job.stderr.splitlines()
    return line


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def stopped(documents, tmp_path_factory):
    settings = run_settings(tmp_path_factory.mktemp("stopped"), documents, train__steps=8, checkpoint__every=3)
    archspan.train(None, settings | {"train.stop_at": 4})
    return settings


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(stopped, out):
    """The settings of a run in `out` that has checkpoints 3 and 4, and eight steps to take."""
    return stopped | {"out": str(shutil.copytree(stopped["out"], out))}


@pytest.fixture
def using(models, documents, out):
    shared = {"model.path": str(models / "dense"), "data.path": str(documents), "data.seq_len": 40, "out": str(out)}
    return lambda verb: shared | {"ranks": 1} | VERBS[verb]


@pytest.mark.parametrize(
    ("size", "words"), [(1000, "Make room"), (4000, "Make room"), (100_000, "Saving step 6")],
    ids=["config", "metrics", "checkpoint"],
)  # fmt: skip
def test_a_disk_that_fills_up_costs_a_run_nothing(size, words, start, run, out, unbroken):
    for path in (out / "logs/rank-0.log", out / "metrics.jsonl"):  # so that these two are the longest small files
        path.write_text(" " * 4000 + path.read_text())
    line = message(start(run | {"checkpoint.keep": 1}, before=partial(limit_files_to, size)), 1)
    assert all(own in line for own in (words, str(out), "File too large"))
    assert saved_steps(out) == [3, 4]
    assert not list(out.glob(".partial/*"))
    archspan.train(None, run)
    assert_identical(out, unbroken)


@pytest.mark.parametrize("verb", ["export", "quantize"])
def test_a_disk_that_fills_up_leaves_the_earlier_model_folder(verb, start, using, out):
    getattr(archspan, verb)(None, using(verb))
    before = contents(out)
    line = message(start(using(verb), verb, before=partial(limit_files_to, 10_000)), 1)
    assert ".safetensors (File too large). Make room" in line
    assert contents(out) == before


def test_a_disk_that_fills_up_under_a_servers_answers_keeps_them(start, out, tmp_path):
    prompts, port, log = [letter * 1000 for letter in "abcde"], free_port(), tmp_path / "requests.log"
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": own}) + "\n" for own in prompts))
    log.touch()
    command = shlex.join(map(str, [sys.executable, ROOT / "tests/mock_server.py", port, log]))
    server = {"server": f"http://127.0.0.1:{port}", "server_command": command, "batch": 1}
    settings = {"data.path": str(tmp_path / "prompts.jsonl"), "out": str(out), "generate": server}
    job = start(settings, "generate", before=partial(limit_files_to, 10_000))  # generations.jsonl has each text twice
    assert job.status() == 1
    assert "Traceback" not in job.stderr
    assert f"{out} (File too large). Make room" in job.stderr.splitlines()[-1]
    assert archspan.generate(None, settings) == [own.upper() for own in prompts]
    assert len(log.read_text().splitlines()) == len(prompts)


def test_a_disk_that_fills_up_under_submit_is_named(start, out):
    job = start(run_settings(out, "mock"), "submit", before=partial(limit_files_to, 5000))  # as the code is copied
    assert f"{out} (File too large). Make room" in message(job, 1)
    assert archspan.status(out)["jobs"] == []


def refusal_without_room(verb, settings):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        getattr(archspan, verb)(None, settings)
    except archspan.InputError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("verb", ["train", *VERBS])
def test_a_disk_that_is_full_already_is_refused_before_the_work(verb, pool, using, out):
    settings = run_settings(out, "mock") if verb == "train" else using(verb)
    if verb != "train":
        getattr(archspan, verb)(None, settings | {"out": out.with_name("to-fill-the-cache")})
    assert pool.run(1, refusal_without_room, verb, settings)[0].startswith(f"out: cannot write to {out} (File too")


@pytest.mark.parametrize(("name", "status"), [("", 2), ("checkpoints", 2), ("metrics.jsonl", 1)])
def test_a_read_only_run_is_named_before_the_first_step(name, status, start, run, out):
    before = contents(out / "checkpoints"), (out / "metrics.jsonl").read_bytes()
    (out / name).chmod(0o555)
    job = start(run, before=obey_permissions)
    assert f"{out / name} (Permission denied)" in message(job, status)
    assert "step 5" not in job.stdout
    assert (contents(out / "checkpoints"), (out / "metrics.jsonl").read_bytes()) == before


@pytest.mark.parametrize("verb", VERBS)
def test_a_read_only_out_is_refused_by_every_verb(verb, start, using, out):
    out.mkdir(0o555)
    assert f"out: cannot write to {out} (Permission" in message(start(using(verb), verb, before=obey_permissions), 2)


def test_a_run_goes_on_past_a_protected_checkpoint_and_an_unreadable_one(start, run, out, unbroken):
    (out / "checkpoints/step-3").chmod(0o555)
    (out / "checkpoints/step-4/mean-00000.safetensors").chmod(0)
    job = start(run | {"checkpoint.keep": 1}, before=obey_permissions)
    assert job.status() == 0, job.stderr
    assert "mean-00000.safetensors cannot be read (Permission denied)" in job.stdout
    assert "step 3 cannot be deleted (Permission denied)" in job.stdout
    assert saved_steps(out) == [3, 8]
    assert_identical(out, unbroken)


@pytest.mark.parametrize(
    ("verb", "key"), [("eval", "layout.tp"), ("quantize", "quantize.samples"), ("generate", "generate.batch")]
)
def test_too_little_gpu_memory_names_the_verbs_own_settings(verb, key, using, monkeypatch):
    monkeypatch.setattr(Linear, "forward", exhausted)
    with pytest.raises(archspan.RunError, match=f"out of GPU memory .*allocate 2 GiB.*{key}"):
        getattr(archspan, verb)(None, using(verb))


def test_the_settings_that_are_offered_for_too_little_gpu_memory_resume_the_run(out, tmp_path, monkeypatch):
    wide = QWEN3 | {"num_hidden_layers": 4, "intermediate_size": 2048, "hidden_size": 16, "num_attention_heads": 2}
    run = run_settings(out, "mock", wide, train__steps=2, data__seq_len=64, train__micro_batch=4096)
    archspan.train(None, run | {"out": tmp_path / "unbroken"})
    archspan.train(None, run | {"train.stop_at": 1})
    with monkeypatch.context() as patch, pytest.raises(archspan.RunError, match="This would fit") as caught:
        patch.setattr(Linear, "forward", exhausted)
        archspan.train(None, run | {"train.global_batch": 4096})
    assert (record(out)["state"], saved_steps(out)) == ("failed", [1])
    offered = parse_overrides(shlex.split(str(caught.value).partition("This would fit: ")[2]))
    assert int(offered["train.micro_batch"]) < 4096
    archspan.train(None, run | offered)
    assert_same_losses(out, tmp_path / "unbroken")
