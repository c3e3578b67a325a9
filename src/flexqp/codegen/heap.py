"""The allocator inside an exported workspace: first fit on a free list that is ordered by address and coalesced.

The heap is an array of 64-bit words, and a block is the index of its first word. Block 0 is the empty head of the list.
"""

from flexqp._jit.arrays import Int64Vector
from flexqp._jit.decorators import entry

# The words of a block's header. An allocated block is also Numba's `MemInfo`, which fixes the first and the last.
REFERENCE_COUNT, DESTRUCTOR, WORD_COUNT, DATA = range(4)
NEXT_FREE = 0  # In a free block. It is zero in the last one.
HEADER_WORD_COUNT = 4  # Every size is a multiple of it, which keeps arrays aligned to 32 bytes.


@entry
def initialize_heap(heap: Int64Vector) -> int:
    first = HEADER_WORD_COUNT
    heap[NEXT_FREE], heap[WORD_COUNT] = first, 0
    heap[first + NEXT_FREE], heap[first + WORD_COUNT] = 0, (heap.size // HEADER_WORD_COUNT - 1) * HEADER_WORD_COUNT
    return 0


@entry
def allocate_block(heap: Int64Vector, byte_count: int) -> int:
    """Return a block with `byte_count` bytes after its header, or 0 if no free block is large enough."""
    word_count = (1 + (byte_count + 8 * HEADER_WORD_COUNT - 1) // (8 * HEADER_WORD_COUNT)) * HEADER_WORD_COUNT
    previous, block = 0, heap[NEXT_FREE]
    while block and heap[block + WORD_COUNT] < word_count:
        previous, block = block, heap[block + NEXT_FREE]
    if block:
        following, remainder = heap[block + NEXT_FREE], heap[block + WORD_COUNT] - word_count
        if remainder:
            heap[block + word_count + NEXT_FREE], heap[block + word_count + WORD_COUNT] = following, remainder
            following = block + word_count
        heap[previous + NEXT_FREE], heap[block + WORD_COUNT] = following, word_count
    return block


@entry
def free_block(heap: Int64Vector, block: int) -> int:
    previous, following = 0, heap[NEXT_FREE]
    while 0 < following < block:
        previous, following = following, heap[following + NEXT_FREE]
    if block + heap[block + WORD_COUNT] == following:
        heap[block + WORD_COUNT] += heap[following + WORD_COUNT]
        following = heap[following + NEXT_FREE]
    if previous + heap[previous + WORD_COUNT] == block:
        heap[previous + WORD_COUNT] += heap[block + WORD_COUNT]
        heap[previous + NEXT_FREE] = following
    else:
        heap[previous + NEXT_FREE], heap[block + NEXT_FREE] = block, following
    return 0
