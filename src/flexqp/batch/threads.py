"""Distributes index ranges of a batch over threads."""

import numbers
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_MAX_RANGE_NANOSECONDS = 2e7  # A thread returns to Python, where Ctrl-C is handled, after each range.
_MIN_THREAD_NANOSECONDS = 3e5  # Less work than this does not amortise the start of a thread.
_TARGET_RANGE_COUNT = 64  # Enough for load balancing on many cores.


def count_usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    return os.process_cpu_count() or 1


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or the number of usable cores for None. Raise `ValueError` unless it is a positive integer."""
    if threads is None:
        return count_usable_cores()
    if not (isinstance(threads, numbers.Integral) and threads >= 1):
        raise ValueError(f"threads must be a positive integer, or None for all cores, got {threads!r}.")
    return int(threads)


def run_in_ranges(
    item_count: int,
    item_nanoseconds: float,
    max_threads: int,
    run_range: Callable[[int, int, int], None],
    cancel: Callable[[], None] | None = None,
) -> None:
    """Call `run_range(thread_index, start, stop)` on disjoint ranges that cover `range(item_count)`.

    `item_nanoseconds` estimates the time for one item. The ranges do not depend on `max_threads`. After an exception
    or Ctrl-C, `cancel` is called to stop the ranges in progress on other threads.
    """
    amortized_threads = int(item_count * item_nanoseconds / _MIN_THREAD_NANOSECONDS)
    thread_count = max(1, min(max_threads, item_count, amortized_threads))
    balanced_size = max(item_count // _TARGET_RANGE_COUNT, int(_MIN_THREAD_NANOSECONDS / item_nanoseconds))
    range_size = max(1, min(int(_MAX_RANGE_NANOSECONDS / item_nanoseconds), balanced_size))
    starts = iter(range(0, item_count, range_size))

    def run_worker(thread_index: int) -> None:
        try:
            for start in starts:
                run_range(thread_index, start, min(start + range_size, item_count))
        finally:  # After an exception, exhaust `starts` so that no other thread begins a range.
            for _ in starts:
                pass

    if thread_count == 1:
        return run_worker(0)
    with ThreadPoolExecutor(thread_count - 1) as pool:
        futures = [pool.submit(run_worker, thread_index) for thread_index in range(1, thread_count)]
        try:
            run_worker(0)
            for future in futures:
                future.result()
        except BaseException:
            if cancel is not None:
                cancel()
            raise
