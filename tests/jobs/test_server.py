import json
import os
import shlex
import sys

import pytest

import archspan
from tests.jobs.running import ROOT, refusal
from tests.pool import free_port


@pytest.fixture
def ask(tmp_path):
    port, log = free_port(), tmp_path / "requests.log"
    log.touch()

    def ask(prompts, starting=0, **options):
        (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": own}) + "\n" for own in prompts))
        command = shlex.join(map(str, [sys.executable, ROOT / "tests/mock_server.py", port, log, starting]))
        server = {"server": f"http://127.0.0.1:{port}/v1", "server_command": command, "batch": 1} | options
        try:
            return archspan.generate(
                None, {"data.path": tmp_path / "prompts.jsonl", "out": tmp_path / "out", "generate": server}
            )
        finally:
            for path in tmp_path.glob("*.pid"):
                with pytest.raises(ProcessLookupError):
                    os.kill(int(path.read_text()), 0)

    return ask


def requests(folder):
    return [json.loads(line) for line in (folder / "requests.log").read_text().splitlines()]


def test_a_server_is_started_asked_again_when_busy_and_ended(ask, tmp_path):
    assert ask(["one", "busy", "two"], starting=0.5, max_tokens=7) == ["ONE", "BUSY", "TWO"]
    assert {(own["model"], own["max_tokens"], own["messages"][0]["role"]) for own in requests(tmp_path)} == {
        ("served", 7, "user")
    }
    last = json.loads((tmp_path / "out/generations.jsonl").read_text().splitlines()[-1])
    assert last["messages"][1] == {"role": "assistant", "content": "TWO"}
    assert json.loads((tmp_path / "out/generate.json").read_text())["tokens"] == 10


def test_after_a_refusal_only_what_is_missing_is_asked(ask, tmp_path):
    assert "400" in refusal(ask, ["one", "refused"], chat=False)
    assert ask(["one", "refused"], chat=False) == ["ONE", "REFUSED"]
    assert [own["prompt"] for own in requests(tmp_path)] == ["one", "refused", "refused"]


def test_a_server_that_never_gets_healthy_or_exits_fails_the_job(ask):
    with pytest.raises(archspan.RunError, match=r"server_minutes = 0\.02"):
        ask(["one"], starting=60, server_minutes=0.02)
    with pytest.raises(archspan.RunError, match="exited with status 1"):
        ask(["one"], starting="never")
    assert "cannot be started" in refusal(ask, ["one"], server_command="no-such-program")
