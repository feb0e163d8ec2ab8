import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tomli_w

import archspan
from archspan.config.load import overridden
from tests.jobs.running import ROOT, wait_until


@pytest.fixture(scope="module")
def warm_python():
    """A value for `cluster.python` that starts in a fraction of the time."""
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket
        program, address = Path(folder, "python"), Path(folder, "socket")
        command = [sys.executable, "-uP", str(Path(__file__).with_name("warm_python.py")), str(address)]
        program.write_text(f'#!/bin/sh\nWARM_PYTHON="$0" exec {shlex.join(command)} "$@"\n')
        program.chmod(0o755)
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}):
            wait_until(address.exists)
            yield str(program)


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Submits settings by dotted key, and `steps`, to a folder whose name would break a careless script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    folders = set()

    def submit(settings, steps=None, overrides=None, name="a b%j $(touch x)'\"#", **options):
        table = overridden({}, settings | {"out": str(tmp_path / name)}) | ({"steps": steps} if steps else {})
        (tmp_path / "job.toml").write_text(tomli_w.dumps(table))
        submit.out = tmp_path / name
        folders.add(submit.out)
        return states(archspan.submit("job.toml", overrides, **options))

    yield submit
    for folder in folders:
        if (folder / "submission.json").exists():
            archspan.cancel(folder)
    assert not os.path.exists("x")  # noqa: PTH110


def states(result):
    return {job["name"]: job.get("state") for job in result["jobs"]}
