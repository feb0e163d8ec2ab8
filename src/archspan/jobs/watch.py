"""Ends every rank when one fails, dies or hangs, and sees to it that the cause is what the user reads first.

The first rank to claim the failure in the job's store reports it, and the others leave without a word. A death shows as
a closed connection, since each rank listens to the one before it. If the store itself is lost, with rank 0 or its node,
the last rank reports that.
"""

import logging
import os
import re
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch
import torch.distributed as dist

from archspan.errors import ArchspanError, RunError
from archspan.parallel.world import World

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
GRACE_SECONDS = 4.0  # for the rank that knows more to speak first
BYSTANDER = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)
STORE_LOST = RunError("rank 0 died without an error, or its launcher did: it was killed, or its node was lost.")

Report = Callable[[ArchspanError], object]


@contextmanager
def watched(world: World, store: dist.Store, timeout: float, report: Report) -> Iterator[None]:
    """Is left once every rank has finished. After a failure, one rank calls `report` and all the processes exit."""
    world.hosts.share(None)
    watch = _Watch(world, store, timeout, report)
    try:
        yield
        watch.close()
    except BaseException as error:
        watch.fail(error)


@contextmanager
def patiently(world: World) -> Iterator[None]:
    """For downloading and tokenizing, which may rightly take any time."""
    world.patient = True
    yield
    world.patient = False


class _Watch:
    def __init__(self, world: World, store: dist.Store, timeout: float, report: Report) -> None:
        self._world, self._store, self._timeout, self._report = world, store, timeout, report
        self._is_last = world.rank == world.size - 1
        self._ring = world.everyone("lifeline", host=True)
        self._done, self._hung, self._ending = threading.Event(), threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._poll, self._listen, self._time)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._world.doing = "waiting for the others to finish"
        self._world.hosts.share(None)
        self._done.set()
        dist.send(torch.zeros(1), (self._world.rank + 1) % self._world.size, self._ring.handle)
        for thread in self._threads:
            thread.join()
        self._world.hosts.share(None)  # rank 0 may hold the store

    def fail(self, error: BaseException) -> NoReturn:
        """This rank's work raised `error`."""
        if isinstance(error, ArchspanError):
            self._end(error)
        text = "".join(traceback.format_exception(error)).rstrip()
        log.debug("%s", text)
        if isinstance(error, RuntimeError) and BYSTANDER.search(str(error)):
            time.sleep(GRACE_SECONDS)
        self._end(RunError(f"rank {self._world.rank} failed: {type(error).__name__}: {error}\n\n{text}"))

    def _end(self, error: ArchspanError) -> NoReturn:
        """Exits hard, because the main thread may be inside a collective that will never return."""
        self._ending.acquire()
        try:
            first = self._store.add("claims", 1) == 1
        except RuntimeError:
            self._exit(STORE_LOST, self._is_last, tell=False)
        self._exit(error, first)

    def _exit(self, error: ArchspanError, first: bool, tell: bool = True) -> NoReturn:
        try:
            if first:
                self._report(error)
            if first and tell:
                self._store.set("reported", str(error.status))
        finally:
            time.sleep(2 * POLL_SECONDS if first else GRACE_SECONDS / 2)
            os._exit(error.status)

    def _listen(self) -> None:
        before = (self._world.rank - 1) % self._world.size
        try:
            dist.recv(torch.zeros(1), before, self._ring.handle)
        except RuntimeError:
            self._end(RunError(f"rank {before} died without an error: it was killed or crashed. See its log."))

    def _poll(self) -> None:
        with suppress(RuntimeError):
            while not self._done.wait(POLL_SECONDS):
                if self._store.check(["reported"]):
                    self._leave(int(self._store.get("reported")))
                if self._hung.is_set() or self._store.check(["hang"]):
                    self._end(self._describe_hang())
            return
        self._end(STORE_LOST)

    def _time(self) -> None:
        """Keeps away from the store, which never answers if the process that serves it is the one that hangs."""
        seen, idle = None, 0.0  # counted rather than read from a clock, so that a suspended job is not a hung one
        while idle < self._timeout:
            if self._done.wait(POLL_SECONDS):
                return
            doing = self._world.doing
            seen, idle = doing, idle + POLL_SECONDS if doing is seen and not self._world.patient else 0.0
        self._hung.set()
        if not self._done.wait(3 * GRACE_SECONDS):
            places = {"does not answer, or the launcher doesn't": [0], self._place(): [self._world.rank]}
            self._exit(self._no_progress(places), self._is_last, tell=False)

    def _leave(self, status: int) -> NoReturn:
        self._ending.acquire()
        time.sleep(2 * POLL_SECONDS)  # the store must outlast everyone's next look at it
        os._exit(status)

    def _describe_hang(self) -> RunError:
        self._store.set(f"place/{self._world.rank}", self._place())
        self._store.set("hang", "")
        time.sleep(GRACE_SECONDS)
        places = defaultdict(list)
        for rank in range(self._world.size):
            key = f"place/{rank}"
            places[self._store.get(key).decode() if self._store.check([key]) else "does not answer"].append(rank)
        return self._no_progress(places)

    def _place(self) -> str:
        doing = self._world.doing
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        frame = next((frame for frame in reversed(stack) if f"{os.sep}torch{os.sep}" not in frame.filename), stack[-1])
        place = ", ".join(map(str, doing)) if isinstance(doing, tuple) else str(doing)
        log.debug("Hung in %s:\n%s", place, "".join(stack.format()))
        return f"{place} (in {frame.name}, {frame.filename}:{frame.lineno})"

    def _no_progress(self, places: dict[str, list[int]]) -> RunError:
        rarest_first = sorted(places.items(), key=lambda item: len(item[1]))
        lines = "".join(f"\n  rank {', '.join(map(str, ranks))}: {place}" for place, ranks in rarest_first)
        return RunError(f"The job made no progress for timeout_minutes = {self._timeout / 60:g}.{lines}")
