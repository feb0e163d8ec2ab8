import os

import pytest

from archspan.config.schema import Settings
from archspan.jobs.spawn import spawn
from tests.small import GPU

# In a module of its own, since importing `tests` sets the policy.
WORK = """
import os

def policies(settings, world, console, prepared):
    gloo = [own for own in os.listdir("/proc/self/task") if "gloo" in open(f"/proc/self/task/{own}/comm").read()]
    return world.hosts.share(sorted({os.sched_getscheduler(int(thread)) for thread in [0, *gloo]}))
"""


@pytest.mark.skipif(GPU, reason="ranks on GPUs keep the usual policy")
def test_ranks_that_outnumber_the_cores_take_turns(tmp_path, monkeypatch):
    (tmp_path / "scheduled.py").write_text(WORK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    before = os.sched_getscheduler(0)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    try:
        assert spawn("scheduled:policies", Settings(), 2) == [[os.SCHED_BATCH]] * 2
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
    finally:
        os.sched_setscheduler(0, before, os.sched_param(0))
