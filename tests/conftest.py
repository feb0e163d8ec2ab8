import gc
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.collector import set_aside
from tests.jobs.running import train
from tests.pool import Pool, free_port
from tests.quantized import save_models, write_mmlu
from tests.small import write_documents

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Which tests share a worker: those on Slurm, since two clusters' jobs would meet at one port, and a file's.

    The others come last, and fill the time of the workers that finish first.
    """
    items.sort(key=lambda item: bool(item.get_closest_marker("any_worker")))
    for item in items:
        if not item.get_closest_marker("xdist_group") and not item.get_closest_marker("any_worker"):
            item.add_marker(pytest.mark.xdist_group("slurm" if "slurm" in item.fixturenames else item.module.__name__))


@pytest.fixture(autouse=True)
def short_collections():
    gc.collect()
    set_aside()


@pytest.fixture(scope="session")
def assets():
    """The folder of real files that the project doesn't ship."""
    folder = Path(os.environ.get("ARCHSPAN_TEST_ASSETS", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        reason = f"{folder} has no test data; set ARCHSPAN_TEST_ASSETS"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tokenized text out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARCHSPAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_temporary_folder():
    """Ranks that are killed leave their temporary files behind, and so does torchrun."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents") / "documents.jsonl")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with a small model of each kind, in bf16."""
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def mmlu(tmp_path_factory):
    return write_mmlu(tmp_path_factory.mktemp("mmlu"))


@pytest.fixture(scope="session")
def unbroken(documents, tmp_path_factory):
    """Eight steps in one process. Tests only read it."""
    out = tmp_path_factory.mktemp("unbroken")
    train(out, documents, train__steps=8)
    return out


@pytest.fixture(scope="session")
def slurm(assets):
    """The environment of a real cluster of two nodes, on this host's loopback interface."""
    if os.geteuid():
        pytest.skip("only root can start Slurm")
    with tempfile.TemporaryDirectory() as folder:
        script, env = assets / "local-slurm", os.environ | {"LOCAL_SLURM_PORT": str(free_port())}
        started = subprocess.run([script, "start", folder], env=env, capture_output=True, text=True)
        if "not installed" in started.stderr and os.environ.get("CI") != "true":
            pytest.skip(started.stderr)
        assert started.returncode == 0, started.stderr
        yield {"SLURM_CONF": str(Path(folder).resolve() / "slurm.conf")}
        subprocess.run([script, "stop", folder], check=True)
