"""Ends every rank when one fails, dies or hangs, and sees to it that the cause is what the user reads first.

The first rank to claim the failure in the job's store reports it, and the others leave without a word. A death shows as
a closed connection, since each rank listens to the one before it.
"""

import logging
import os
import re
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch
import torch.distributed as dist

from archspan.errors import ArchspanError, RunError
from archspan.parallel.world import World

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
GRACE_SECONDS = 4.0  # for the rank that knows more to speak first
BYSTANDER = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)


class Watch:
    def __init__(
        self, world: World, store: dist.Store, timeout: float, report: Callable[[ArchspanError], None]
    ) -> None:
        self._world, self._store, self._timeout, self._report = world, store, timeout, report
        self._ring = world.everyone("lifeline", host=True)
        self._done, self._ending = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._poll, self._listen)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Returns once every rank has finished."""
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
        except RuntimeError:  # the store went with rank 0
            first = self._world.rank == 1
        if first:
            self._report(error)
            with suppress(RuntimeError):
                self._store.set("reported", str(error.status))
        time.sleep(2 * POLL_SECONDS if first else GRACE_SECONDS / 2)
        os._exit(error.status)

    def _listen(self) -> None:
        before = (self._world.rank - 1) % self._world.size
        try:
            dist.recv(torch.zeros(1), before, self._ring.handle)
        except RuntimeError:
            self._end(RunError(f"rank {before} died without an error: it was killed, or its node was lost."))

    def _poll(self) -> None:
        seen, since = None, time.monotonic()
        with suppress(RuntimeError):
            while not self._done.wait(POLL_SECONDS):
                if self._store.check(["reported"]):
                    self._leave(int(self._store.get("reported")))
                if self._world.doing is not seen or self._world.patient:
                    seen, since = self._world.doing, time.monotonic()
                if time.monotonic() - since > self._timeout or self._store.check(["hang"]):
                    self._end(self._describe_hang())
            return
        time.sleep(GRACE_SECONDS)
        self._end(RunError("rank 0, or the launcher that the ranks meet through, is gone."))

    def _leave(self, status: int) -> NoReturn:
        self._ending.acquire()
        time.sleep(2 * POLL_SECONDS)  # the store must outlast everyone's next look at it
        os._exit(status)

    def _describe_hang(self) -> RunError:
        doing = self._world.doing
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        frame = next((frame for frame in reversed(stack) if f"{os.sep}torch{os.sep}" not in frame.filename), stack[-1])
        place = ", ".join(map(str, doing)) if isinstance(doing, tuple) else str(doing)
        log.debug("Hung in %s:\n%s", place, "".join(stack.format()))
        self._store.set(f"place/{self._world.rank}", f"{place} (in {frame.name}, {frame.filename}:{frame.lineno})")
        self._store.set("hang", "")
        time.sleep(GRACE_SECONDS)
        places = defaultdict(list)
        for rank in range(self._world.size):
            key = f"place/{rank}"
            places[self._store.get(key).decode() if self._store.check([key]) else "does not answer"].append(rank)
        rarest_first = sorted(places.items(), key=lambda item: len(item[1]))
        lines = "".join(f"\n  rank {', '.join(map(str, ranks))}: {place}" for place, ranks in rarest_first)
        return RunError(f"The job made no progress for timeout_minutes = {self._timeout / 60:g}.{lines}")
