"""Lets the workers of a run take turns on the card."""

import contextlib
import os
import signal
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A tiny kernel's round trip takes about 0.1 ms on an idle card. On a busy one it also waits for
# another process's time slice to end.
_IDLE_SECONDS = 1e-3
_LONGEST_WAIT_SECONDS = 1.0


class _Shared:
    lock: Any = contextlib.nullcontext()
    workers: Any = ()  # process ids, and zeros for those that have not started
    is_held = False


def join(lock: Any, workers: Any) -> None:
    _Shared.lock, _Shared.workers = lock, workers
    with lock:
        workers[list(workers).index(0)] = os.getpid()


def send(number: signal.Signals, workers: Iterable[int]) -> None:
    for worker in set(workers) - {0, os.getpid()}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, number)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Pauses the other workers. A lock would not do, since XLA runs kernels while it compiles."""
    if _Shared.is_held:
        yield
        return
    with _Shared.lock:
        _Shared.is_held = True
        send(signal.SIGSTOP, _Shared.workers)
        try:
            yield
        finally:
            send(signal.SIGCONT, _Shared.workers)
            _Shared.is_held = False


def drain(round_trip: Callable[[], Any]) -> None:
    """Waits for the kernels that paused workers have queued, which would slow a timed call."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        if max(timeit.repeat(round_trip, number=1, repeat=3)) < _IDLE_SECONDS:
            return
