"""Telling a queue's request to end from a fault of the trial's."""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# What batch queues and closing terminals send. By default each ends the process on the spot.
_ENDING = [
    signal.Signals[name] for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)
]


class Terminated(SystemExit):
    """Its code is the shell's status for the signal."""


@contextmanager
def signals_unwind() -> Iterator[None]:
    """Raise `Terminated` at such a signal, unless the program handles or ignores it itself."""
    process = os.getpid()

    def unwind(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)  # so that a second one ends an objective that swallows the first
        if os.getpid() == process:
            raise Terminated(128 + number)
        signal.raise_signal(number)  # a forked child must not unwind its parent's trial

    is_main = threading.current_thread() is threading.main_thread()
    ours = [number for number in _ENDING if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in ours:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in ours:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)


def is_from_a_signal(error: BaseException) -> bool:
    """Whether a handler raised it, be that ours or one of the program's that calls ``sys.exit``."""
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, *_ENDING)]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, Terminated) or any(frame.f_code in codes for frame, _ in frames)
