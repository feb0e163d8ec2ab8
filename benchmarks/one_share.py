"""Rank 0's share of a larger job on one GPU, through PyTorch's fake process group.

    python benchmarks/one_share.py RANKS [CONFIG] [key=value ...]

Nothing is sent: a gather copies this rank's shard into every place, and a reduction does nothing. So the time is that
of the rank's own work, and the loss means nothing.
"""

import sys

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401, which registers the backend

import archspan
from archspan.config.load import parse_overrides

if __name__ == "__main__":
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=int(sys.argv[1]))
    archspan.train(sys.argv[2], parse_overrides(sys.argv[3:]))
