"""Keeps the garbage collector away from torch's and transformers' objects.

Every verb ends with a full collection, and walking over those objects takes longer than most tests' work.
"""

import gc
from contextlib import contextmanager

_REAL = gc.freeze, gc.unfreeze


def set_aside():
    """No later collection looks at what is alive now. The training loop is kept from undoing that."""
    _REAL[0]()
    gc.freeze = gc.unfreeze = lambda: None


@contextmanager
def real_collector():
    """For the tests of what a job freezes and frees."""
    gc.freeze, gc.unfreeze = _REAL
    gc.unfreeze()
    try:
        yield
    finally:
        set_aside()
