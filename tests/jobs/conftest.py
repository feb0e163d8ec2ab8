import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from tests.jobs.running import Job, train
from tests.pool import free_port


@pytest.fixture
def start(pool, tmp_path_factory):
    jobs, folder = [], tmp_path_factory.mktemp("jobs")

    def start(*arguments, **options):
        jobs.append(Job(pool.context, folder, *arguments, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()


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
        script, env = assets / "local-slurm", os.environ | {"LOCAL_SLURM_PORT": str(10000 + free_port() % 9000)}
        started = subprocess.run([script, "start", folder], env=env, capture_output=True, text=True)
        if "not installed" in started.stderr and os.environ.get("CI") != "true":
            pytest.skip(started.stderr)
        assert started.returncode == 0, started.stderr
        yield {"SLURM_CONF": str(Path(folder).resolve() / "slurm.conf")}
        subprocess.run([script, "stop", folder], check=True)


@pytest.fixture
def every_core():
    before = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count())
    yield
    torch.set_num_threads(before)
