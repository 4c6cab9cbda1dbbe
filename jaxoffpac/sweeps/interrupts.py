"""Stopping a sweep between two chunks, where its state can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from jaxoffpac.sweeps.result import SweepResult


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a sweep. `result` holds the records so far, or `None` if there are none."""

    def __init__(self, result: SweepResult | None) -> None:
        super().__init__("The records so far are in this exception's `result`.")
        self.result = result


@contextmanager
def deferred() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into a flag, so that the sweep can stop between two chunks."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield requested
        return

    def request(number: int, frame: FrameType | None) -> None:
        requested.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, request)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
