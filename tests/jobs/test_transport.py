"""The transport check, against a stand-in for NCCL that writes its log, and a folder like /sys/class/infiniband."""

import logging
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from archspan.jobs import transport
from tests.jobs.running import refusal

NCCL_LOG = """
node1:71:71 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so.
node1:71:90 [0] NCCL INFO Using network {}
node1:71:90 [0] NCCL INFO ncclCommInitRankConfig comm 0x5 rank 0 nranks 2 - Init COMPLETE
"""


@pytest.fixture
def check(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(transport, "ADAPTERS", tmp_path / "infiniband")
    caplog.set_level(logging.INFO)

    def check(network, port=None, other=("IB", []), allow_tcp=False, per_node=1):
        def connect(_):
            if os.environ["NCCL_DEBUG"] == "INFO" and network:
                Path(os.environ["NCCL_DEBUG_FILE"]).write_text(NCCL_LOG.format(network))

        if port:
            (tmp_path / "infiniband/mlx5_0/ports/1").mkdir(parents=True)
            (tmp_path / "infiniband/mlx5_0/ports/1/state").write_text(f"{port}\n")
        hosts = SimpleNamespace(share=lambda own: [own, other])
        world = SimpleNamespace(device=torch.device("cuda"), rank=0, size=2, per_node=per_node, hosts=hosts)
        world.everyone = connect
        transport.check_transport(world, tmp_path, allow_tcp)
        return caplog.text

    return check


def test_tcp_beside_an_active_adapter_is_refused(check):
    message = refusal(check, "Socket", "4: ACTIVE")
    assert all(words in message for words in ("rank 0", "mlx5_0", "nccl-0.log", "allow_tcp=true"))


def test_another_ranks_fall_back_to_tcp_is_refused_too(check):
    assert "rank 1, although its node has rdmap16s27" in refusal(check, "IB", other=("Socket", ["rdmap16s27"]))


@pytest.mark.parametrize(
    ("arguments", "logged"),
    [
        ({"network": "IB", "port": "4: ACTIVE"}, "IB"),
        ({"network": "AWS Libfabric", "port": "4: ACTIVE"}, "AWS Libfabric, IB"),
        ({"network": "Socket"}, "IB, TCP"),
        ({"network": "Socket", "port": "1: DOWN"}, "IB, TCP"),
        ({"network": "Socket", "port": "4: ACTIVE", "allow_tcp": True}, "IB, TCP"),
        ({"network": None, "port": "4: ACTIVE"}, "IB, unknown"),
    ],
)
def test_any_other_transport_is_logged(arguments, logged, check):
    assert f"between nodes: {logged}." in check(**arguments)


def test_one_node_is_left_alone(check):
    assert check("Socket", "4: ACTIVE", per_node=2) == ""
    assert "NCCL_DEBUG" not in os.environ
