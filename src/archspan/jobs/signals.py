"""The signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def on_stop_signals(action: Callable[[int], None], past_errors: bool = False) -> Iterator[None]:
    """A second Ctrl-C interrupts as usual.

    `past_errors` is for a rank that ends once it has reported one. Its launcher's SIGTERM must not cut that short.
    """
    interrupted = False

    def handle(number: int, _: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        action(number)

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    except BaseException:
        earlier = {} if past_errors else earlier
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
