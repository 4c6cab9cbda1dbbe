"""Stopping a sweep between two chunks, where its state can be saved."""

import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from jax.experimental import multihost_utils

from jaxoffpac.sweeps import devices
from jaxoffpac.sweeps.results.result import SweepResult

TERMINATED = 128 + signal.SIGTERM
_polls = itertools.count()


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a sweep. `result` holds the records so far, or `None` if there are none."""

    def __init__(self, result: SweepResult | None) -> None:
        super().__init__("The records so far are in this exception's `result`.")
        self.result = result


class Request:
    """Whether this host has been asked to stop."""

    interrupted = terminated = False

    def is_set(self) -> bool:
        # From `jax.distributed.initialize` until our handler is in place, JAX takes SIGTERM and
        # only makes a note of it. It raises if the user has turned that off.
        with suppress(RuntimeError):
            if multihost_utils.reached_preemption_sync_point(next(_polls)):
                self.terminate()
        return self.interrupted or self.terminated

    def interrupt(self) -> None:
        self.interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def terminate(self) -> None:
        self.terminated = True


@contextmanager
def deferred() -> Iterator[Request]:
    """Turn SIGTERM and the first Ctrl-C into a request, which the block answers when it can.

    After SIGTERM on any host, all exit when the block ends. That is not `Interrupted`, which a
    program may catch in order to carry on.
    """
    request = Request()
    with (
        _replacing(signal.SIGINT, signal.default_int_handler, request.interrupt),
        _replacing(signal.SIGTERM, signal.SIG_DFL, request.terminate),
    ):
        yield request
        (anywhere,) = devices.agree(request.terminated)
    if anywhere or request.terminated:
        print("\nStopped by SIGTERM. With a checkpoint, run again to resume.", file=sys.stderr)
        raise SystemExit(TERMINATED)


@contextmanager
def _replacing(
    number: int, default: Callable | signal.Handlers, handler: Callable[[], None]
) -> Iterator[None]:
    """Handle a signal, unless the program has a handler of its own."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(number) is not default:
        yield
        return
    signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, default)
