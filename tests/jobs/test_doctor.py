import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from unittest.mock import patch

import pytest
import torch

from archspan.config.load import load_settings
from archspan.errors import RunError
from archspan.jobs import doctor as module
from archspan.jobs.doctor import doctor, outliers
from archspan.parallel.group import Group
from archspan.parallel.world import World


def with_version(name, version):
    real = metadata.version
    return patch.object(metadata, "version", lambda asked: version if asked == name else real(asked))


def examine(name=None, version=None):
    """Rank 1 has that version of that package."""
    with with_version(name if os.environ["RANK"] == "1" else None, version):
        return doctor(load_settings())


def examine_into(output, *package):
    sys.stdout = sys.stderr = output.open("a", buffering=1)
    examine(*package)


def examine_at_one_millisecond():
    with patch.object(module, "_seconds", return_value=1e-3):
        return examine()


def test_one_process_shows_its_versions_and_writes_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctor(load_settings(None, {"ranks": 1}))
    table = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (table["python"], table["transformers"]) == (platform.python_version(), metadata.version("transformers"))
    assert (len(result["ranks"]), result["bus_gb_s"], list(tmp_path.iterdir())) == (1, None, [])
    assert json.loads(json.dumps(result)) == result


def test_ranks_started_here_measure_an_all_reduce(capfd):
    result = doctor(load_settings(None, {"ranks": 2}))
    assert result["bus_gb_s"] > 0
    assert capfd.readouterr().out.count("GB/s of bus bandwidth") == 1
    if sys.platform == "linux":
        assert [rank["facts"]["cores per rank"] for rank in result["ranks"]] == [len(os.sched_getaffinity(0)) / 2] * 2


def test_bus_bandwidth_is_that_of_nccl_tests(pool):
    for result in pool.run(3, examine_at_one_millisecond):
        floats = module.SIZES["cuda" if torch.cuda.is_available() else "cpu"][1]
        assert result["bus_gb_s"] == pytest.approx(4 * floats / 1e-3 / 1e9 * 2 * (3 - 1) / 3)


def test_a_rank_with_another_version_is_named(pool):
    warning = f"rank 1 on {platform.node()}: transformers is 5.17.9, and elsewhere {metadata.version('transformers')}."
    assert warning in pool.run(3, examine, "transformers", "5.17.9")[0]["warnings"]


def test_an_unsupported_version_on_one_rank_ends_all_after_the_table_with_one_message(pool, tmp_path):
    with pytest.raises(RuntimeError, match="The ranks ended"):
        pool.run(2, examine_into, tmp_path / "output", "transformers", "4.57.0")
    table, message = (tmp_path / "output").read_text().split("archspan: ")
    assert "matmul" in table
    assert message.startswith(f"rank 1 on {platform.node()}: the version of transformers is 4.57.0. Install")
    assert ">=5." in message


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_it_is_hidden(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.104.05\necho 535.104.05\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(RunError, match=r"sees no GPU of driver 535\.104\.05\. Install a CUDA build"):
        doctor(load_settings())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert doctor(load_settings())["ranks"][0]["facts"]["driver"] == "535.104.05"


def test_a_slow_gpu_and_a_starved_one_are_named():
    figures = [(700, 12), (420, 12), (690, 1), (660, 12)]
    gpus = [{"host": "n1", "tflops": rate, "facts": {"GPU": "H100", "cores per rank": n}} for rate, n in figures]
    _, slow, starved = outliers(gpus)
    assert slow.startswith("rank 1 on n1: under 80% of the median")
    assert starved.startswith("rank 2 on n1: too few cores")


def test_an_all_reduce_that_adds_nothing_is_an_error():
    with patch.object(World, "devices", Group()), pytest.raises(RunError, match="wrong sums"):
        module._bus_bandwidth(World(torch.device("cpu"), 0, 2))


@pytest.mark.parametrize(
    ("twin", "fault"),
    [
        ({"side_effect": RuntimeError("no C compiler")}, "needs gcc"),
        ({"return_value": [torch.ones(1)]}, "wrong values"),
    ],
)
def test_a_kernel_that_fails_or_errs_is_found(twin, fault):
    assert module._kernel_fault(torch.device("cpu")) is None
    with patch.object(module, "rms_norm", **twin):
        assert fault in module._kernel_fault(torch.device("cpu"))


def test_it_does_not_wait_for_transformers_to_be_imported():
    code = "import sys, archspan.jobs.doctor; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
