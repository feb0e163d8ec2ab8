"""A program can run one job after another: each gives back its memory and its connections."""

import gc
from pathlib import Path

import archspan
from archspan.parallel.weight import Weight
from tests.collector import real_collector
from tests.small import run_settings


@real_collector()
def train_and_count(settings):
    archspan.train(None, settings)
    threads = len(list(Path("/proc/self/task").iterdir()))
    return sum(type(thing) is Weight for thing in gc.get_objects()), threads


def test_jobs_leave_no_weights_and_no_threads_behind(pool, documents, tmp_path):
    runs = [run_settings(tmp_path / name, documents, train__steps=1, layout__pp=2, layout__tp=2) for name in "abc"]
    first, _, last = (pool.run(4, train_and_count, run) for run in runs)
    assert [weights for weights, _ in last] == [0] * 4
    assert all(after <= before for (_, before), (_, after) in zip(first, last, strict=True))
