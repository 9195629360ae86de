"""Ctrl-C and SIGTERM are noted, and raise only during a call of the potential, where the run's state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    """Signals wait until the next `allowed` block. A second one gets through wherever it arrives."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._allowed = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # A program that has its own handler, or ignores the signal, keeps it that way.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        insistent = self.received == number == signal.SIGINT
        self.received = number
        if self._allowed or insistent:
            self._allowed = False
            raise KeyboardInterrupt

    def note(self) -> None:
        """A `KeyboardInterrupt` was caught, which need not have come from a signal."""
        self.received = self.received or signal.SIGINT

    @contextmanager
    def allowed(self) -> Iterator[None]:
        if self.received is not None:
            raise KeyboardInterrupt
        self._allowed = True
        try:
            yield
        except Exception:
            # Compiled code reports an exception raised during its call as a SystemError.
            if self.received is None:
                raise
            raise KeyboardInterrupt from None
        finally:
            self._allowed = False
