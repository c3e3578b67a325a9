"""The clock of time limits. It stops while the calling thread loads or compiles an entry."""

import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter


class _ThreadState(threading.local):
    excluded_seconds = 0.0


_STATE = _ThreadState()


def get_excluded_seconds() -> float:
    """Return the time that this thread has spent in `exclude_from_time_limits`."""
    return _STATE.excluded_seconds


def read_solve_clock() -> float:
    """Return `perf_counter()` minus `get_excluded_seconds()`."""
    return perf_counter() - _STATE.excluded_seconds


@contextlib.contextmanager
def exclude_from_time_limits() -> Iterator[None]:
    start_time = read_solve_clock()
    try:
        yield
    finally:
        _STATE.excluded_seconds += read_solve_clock() - start_time
