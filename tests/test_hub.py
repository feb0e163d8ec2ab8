"""The real huggingface_hub against a hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants, hf_hub_download

from archspan import InputError, RunError, hub
from archspan.hub import model_folder
from tests.data.reading import all_ids, as_bytes, opened

SMALL = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
SHARDS = {"model-1.safetensors", "model-2.safetensors"}
OTHERS = {"pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "original/model.safetensors"}
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlparse(self.path).path)
        commit = hashlib.sha1(repr(server.files).encode()).hexdigest()
        if "/resolve/" in path:
            name = path.split("/resolve/")[1].partition("/")[2]
            body = server.files[name].encode()
        elif "/tree/" in path:
            name = "tree"
            entries = [{"type": "file", "path": n, "size": len(t), "oid": blob(t)} for n, t in server.files.items()]
            body = json.dumps(entries).encode()
        else:
            info = {"id": "org/name", "sha": commit, "siblings": [{"rfilename": name} for name in server.files]}
            name, body = "info", json.dumps(info | {"cardData": server.card}).encode()
        request = f"{self.command} {name}"
        server.requests[request] += 1
        failure = server.failures[request].pop(0) if server.failures.get(request) else 200
        if failure == "hang up":
            return
        status, code = failure if isinstance(failure, tuple) else (failure, "")
        body = body if status == 200 else b'{"error": "as planned"}'
        time.sleep(server.delay)
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": blob(body.decode()), "X-Repo-Commit": commit}
        for header, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def blob(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {name: name for name in SMALL | SHARDS | OTHERS}
    server.files[INDEX] = json.dumps({"weight_map": dict(enumerate(SHARDS))})
    server.card, server.requests, server.failures, server.delay = {}, Counter(), {}, 0
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hub, "PAUSES", (0.01,) * 3)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fetched(**options):
    folder = model_folder("org/name", key="model.path", **options)
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def test_only_what_the_model_needs_is_downloaded(server):
    assert fetched(weights=False) == SMALL
    assert fetched() == SMALL | SHARDS | {INDEX}
    assert not server.requests["GET tree"]  # which a mirror may have for a branch only


def test_a_cache_that_cannot_be_written_is_named(server, tmp_path):
    (tmp_path / "hub").touch()
    with pytest.raises(InputError, match=r"model\.path: cannot write .* HF_HOME"):
        fetched()


def test_pickled_weights_are_refused(server):
    del server.files[INDEX]
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        fetched()


@pytest.mark.parametrize("index", ["{", "[]", '{"weight_map": []}'])
def test_a_damaged_index_of_shards_is_named(server, index):
    server.files[INDEX] = index
    with pytest.raises(InputError, match=r"model\.path: the index of shards in .* is damaged"):
        fetched()


@pytest.mark.parametrize("request_name", ["GET info", "GET config.json"])
def test_passing_failures_are_retried(server, request_name):
    server.failures[request_name] = [503, "hang up", 429]
    assert fetched(weights=False) == SMALL
    assert server.requests[request_name] == 4


def test_a_hub_that_stays_down_fails_the_job_unless_the_model_is_here(server):
    server.failures["GET info"] = [500] * 4
    with pytest.raises(RunError, match=r"model\.path: the hub keeps failing .*HTTP 500"):
        fetched()
    assert fetched(weights=False) == SMALL
    server.failures["GET info"] = [500] * 4
    assert fetched(weights=False) == SMALL


@pytest.mark.parametrize(
    ("request_name", "failure", "message"),
    [
        ("GET info", (404, "RepoNotFound"), "neither a folder here nor a model.*HF_TOKEN"),
        ("GET info", (401, ""), "if it is private"),
        ("GET info", (404, "RevisionNotFound"), "no revision 'main'"),
        ("HEAD config.json", (403, "GatedRepo"), "is gated. Accept its terms at http.*/org/name"),
    ],
)
def test_a_refusal_fails_at_once_and_says_what_to_do(server, request_name, failure, message):
    server.failures[request_name] = [failure] * 9
    with pytest.raises(InputError, match=rf"model\.path: .*{message}"):
        fetched()
    assert server.requests[request_name] == 1


@pytest.mark.parametrize("name", ["./runs/typo", "/no/such/folder", "runs/a/b", "~/no such model"])
def test_a_mistyped_path_never_reaches_the_hub(server, name):
    with pytest.raises(InputError, match="neither a folder nor a hub id"):
        model_folder(name, key="model.path")
    assert not server.requests


def test_offline_uses_what_is_here_and_names_what_is_not(server, monkeypatch):
    fetched(weights=False)
    server.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched(weights=False) == SMALL
    for name in ("org/name", "org/other"):
        with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
            model_folder(name, key="model.path")
    assert not server.requests


def test_offline_finds_a_model_that_another_library_downloaded(server, monkeypatch):
    for name in SMALL:
        hf_hub_download("org/name", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched(weights=False) == SMALL


def test_of_the_processes_on_a_node_one_downloads_each_file(server):
    server.delay = 0.1
    names = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    env = os.environ | names | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    command = [sys.executable, "-c", "from archspan.hub import model_folder; model_folder('org/name', key='')"]
    processes = [subprocess.Popen(command, env=env) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    assert {server.requests[f"GET {name}"] for name in SMALL | SHARDS} == {1}


def data_set(server, *names):
    """Each file has one row, which is its name."""
    server.files = {name: json.dumps({"text": name}) for name in names} | {"README.md": "a card"}


def test_a_data_sets_card_gives_its_subsets_and_splits(server):
    data_set(server, "en/a-0.jsonl", "en/a-1.jsonl", "en/b-0.jsonl", "de/a-0.jsonl")
    splits = [{"split": "train", "path": "en/a-*"}, {"split": "validation", "path": ["en/b-*"]}]
    server.card = {"configs": [{"config_name": "en", "data_files": splits}, {"config_name": "de", "data_dir": "de"}]}
    path = "hf://datasets/org/name"
    assert all_ids(path, subset="en") == as_bytes("en/b-0.jsonl")
    assert all_ids(path, subset="en", validation_split="train") == as_bytes("en/a-0.jsonl", "en/a-1.jsonl")
    assert bytes(opened(path, subset="de", seq_len=12).stream()[0].tokens.tolist()) == b"de/a-0.jsonl"
    with pytest.raises(InputError, match=r"data\.subset: .* one of: en, de"):
        opened(path)
    with pytest.raises(InputError, match=r"data\.split: .* no 'test'.* one of: train, validation"):
        opened(path, subset="en", split="test")


def test_without_a_card_the_names_of_files_give_the_splits(server, monkeypatch):
    data_set(server, "data/train-0.jsonl", "data/test-0.jsonl", "data/dev.jsonl")
    server.failures["GET tree"] = [503, "hang up", 429]
    assert all_ids("hf://datasets/org/name") == as_bytes("data/dev.jsonl")
    assert server.requests["GET tree"] == 4
    assert all_ids("hf://datasets/org/name@main/**/t*.jsonl") == as_bytes("data/test-0.jsonl", "data/train-0.jsonl")
    online = opened("hf://datasets/org/name", seq_len=18)
    assert [bytes(sample.tokens.tolist()) for sample in online.sources[0]] == [b"data/train-0.jsonl"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("hf://datasets/org/name", seq_len=18).fingerprint == online.fingerprint


def test_a_cap_in_tokens_stops_the_downloads(server, monkeypatch):
    monkeypatch.setattr("archspan.data.convert.BATCH", 1)
    data_set(server, *(f"{n:02}.jsonl" for n in range(20)))
    assert all_ids("hf://datasets/org/name/*.jsonl", max_tokens=12) == as_bytes("00.jsonl", "01")
    assert not any(server.requests[f"GET {n:02}.jsonl"] for n in range(4, 20))


def test_a_timeout_of_years_means_no_limit(server, tmp_path):
    env = os.environ | {
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HOME": str(tmp_path),
        "HF_HUB_ETAG_TIMEOUT": "2000000000",
    }
    code = "from archspan.hub import model_folder; model_folder('org/name', key='model.path')"
    subprocess.run([sys.executable, "-c", code], env=env | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}, check=True)
    assert server.requests["GET config.json"] == 1
