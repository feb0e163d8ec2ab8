import os
from contextlib import suppress

if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers need the cores; torch reads these when it is imported
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# With more ranks than cores, gloo's socket thread takes the core from the thread whose lock it wants, and then spins.
# Under this policy, which children inherit, a thread that wakes waits for its turn.
with suppress(AttributeError, OSError):  # not every kernel has it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import torch

# Triton reads this when it is first imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
