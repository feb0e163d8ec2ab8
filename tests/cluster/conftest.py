import os

import pytest
import tomli_w

import archspan
from archspan.config.load import overridden
from tests.jobs.running import ROOT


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
