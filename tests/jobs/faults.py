"""A plugin whose objective is next-token loss, but which does something to some ranks in one of their calls.

`FAULT` is "what ranks call", such as "kill 0,1 3". Each process leaves its id in the folder `FAULT_FOLDER`.
"""

import os
import signal
import time
from pathlib import Path

from archspan.config.launcher import launched_rank
from archspan.engine.objectives import OBJECTIVES, next_token

calls = 0


def note(name):
    (Path(os.environ["FAULT_FOLDER"]) / name).touch()


def wait_for_a_signal():
    heard = []

    def hear(number, frame):
        heard.append(number)
        handlers[number](number, frame)

    handlers = {number: signal.signal(number, hear) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)}
    note("waiting")
    while not heard:
        time.sleep(0.02)


def spin():
    while True:
        time.sleep(0.02)


def raise_an_error():
    raise ZeroDivisionError("the objective broke")


class Late(Exception):
    def __str__(self):
        os.kill(os.getpid(), signal.SIGTERM)  # as torchrun does, once another rank has died
        return "the signal came"


def raise_before_a_signal():
    raise Late


ACTIONS = {
    "wait": wait_for_a_signal,
    "hang": spin,
    "raise": raise_an_error,
    "late": raise_before_a_signal,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


@OBJECTIVES.register("faulty")
def faulty(scores):
    global calls
    calls += 1
    if fault := os.environ.get("FAULT"):
        what, ranks, call = fault.split()
        note(f"pid-{os.getpid()}")
        if what == "kill":
            os.write(2, b"a native library's noise\n")
        if calls == int(call) and str(rank.number if (rank := launched_rank()) else 0) in ranks.split(","):
            note("struck")
            ACTIONS[what]()
    return next_token(scores)
