"""The size limit of a KKT factor."""

import functools

from flexqp._jit.arrays import MAX_INDEX
from flexqp._util.system_memory import get_memory_limit

_BYTES_PER_ENTRY = 16  # A value and up to two indices.


class FactorTooLarge(MemoryError, ValueError):
    """The factor of the KKT matrix would not fit in memory or in the index type."""


@functools.cache
def get_max_entries() -> int:
    """Return the largest entry count of a factor that fits in memory and in the index type."""
    byte_count = get_memory_limit()
    return MAX_INDEX if byte_count is None else min(MAX_INDEX, byte_count // _BYTES_PER_ENTRY)


def check_factor_size(entry_count: int) -> None:
    """Raise `FactorTooLarge` if `entry_count` exceeds `get_max_entries()`."""
    if entry_count > get_max_entries():
        raise FactorTooLarge(
            f"The factor of the KKT matrix would have about {entry_count:,} entries ({8e-9 * entry_count:,.1f} GB), "
            f"but at most {get_max_entries():,} fit in the available memory and in 32-bit indices. "
            'kkt="auto" and kkt="cg" need no factor.'
        )
