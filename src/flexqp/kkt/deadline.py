"""The time at which a long factorisation is abandoned."""

from flexqp._jit.decorators import formula
from flexqp._jit.native_clock import read_clock

Deadline = tuple[int, int]
"""The address of an entry that returns the time in nanoseconds, or 0 for no deadline; and the latest time."""

TIMED_OUT = -1  # The result of a back end's `factorize` that stopped at its deadline. The factor is then unusable.
MIN_TIMED_WORK = 4e7  # Estimated nanoseconds. A shorter factorisation is finished, so that the next solve can use it.
_MIN_POLLED_TILE_COUNT = 256  # The products of this many tiles take about 50 times as long as reading the clock.


@formula
def is_expired(deadline: Deadline, tile_count: int) -> bool:
    """Return True if `deadline` has passed. It is only tested before a step of enough tile products, `tile_count`."""
    return deadline[0] != 0 and tile_count >= _MIN_POLLED_TILE_COUNT and read_clock(deadline[0]) > deadline[1]
