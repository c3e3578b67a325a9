"""Approximate minimum degree ordering, after Amestoy, Davis and Duff (1996).

In the quotient graph, an eliminated node becomes an element: the list of the variables in its clique. A variable lists
its elements first, then its remaining neighbours. Variables with equal lists merge into a supervariable.
"""

from flexqp._jit.arrays import Int32Vector
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.simd import disable_loop_unrolling, get_pointer

NONE = ABORTED = -1
WORK_ARRAY_COUNT = 11


@entry
def order_by_minimum_degree(
    size: int,
    starts: Int32Vector,
    adjacency: Int32Vector,
    degree_offsets: Int32Vector,
    scratch: Int32Vector,
    order: Int32Vector,
    max_clique_size: int,
) -> int:
    """Write the elimination `order` of a graph, which is overwritten. Return the approximate entry count of the factor.

    Node i has the neighbours `adjacency[starts[i]:starts[i + 1]]`, and `degree_offsets[i]` more outside the graph.
    `adjacency` has at least `size` spare entries. `scratch` holds WORK_ARRAY_COUNT arrays, each longer than `size` plus
    the largest degree offset. If a clique exceeds `max_clique_size`, the ordering stops and the result is `ABORTED`.
    """
    first = get_pointer(starts, 0)
    lists = get_pointer(adjacency, 0)
    degree_offset = get_pointer(degree_offsets, 0)
    stride = scratch.size // WORK_ARRAY_COUNT
    length = get_pointer(scratch, 0)
    element_count = get_pointer(scratch, stride)
    weight = get_pointer(scratch, 2 * stride)
    degree = get_pointer(scratch, 3 * stride)
    head = get_pointer(scratch, 4 * stride)
    successor = get_pointer(scratch, 5 * stride)
    predecessor = get_pointer(scratch, 6 * stride)
    bucket = get_pointer(scratch, 7 * stride)
    external_weight = get_pointer(scratch, 8 * stride)
    next_member = get_pointer(scratch, 9 * stride)
    last_member = get_pointer(scratch, 10 * stride)
    for i in range(stride):
        head[i] = bucket[i] = NONE
    for i in range(size):
        length[i] = degree[i] = first[i + 1] - first[i]
        d = degree[i] + degree_offset[i]
        element_count[i], weight[i], external_weight[i], next_member[i], last_member[i] = 0, 1, 1, NONE, i
        successor[i], predecessor[i] = head[d], NONE
        if head[d] != NONE:
            predecessor[head[d]] = i
        head[d] = i
    free_index = first[size] + 0
    ordered_count = 0
    min_degree = 0
    stamp = 2
    max_clique_weight = 0
    mask = 1
    while 2 * mask <= size:
        mask *= 2
    mask, entry_count = mask - 1, 0

    while ordered_count < size:
        while head[min_degree] == NONE:
            min_degree += 1
        pivot = head[min_degree]
        head[min_degree] = successor[pivot]
        if successor[pivot] != NONE:
            predecessor[successor[pivot]] = NONE
        if free_index + degree[pivot] >= adjacency.size:
            free_index = _compact_lists(size, first, length, lists, free_index)
        if stamp > 2**31 - 4 * stride:
            for i in range(size):
                external_weight[i] = min(external_weight[i], 1)
            stamp = 2

        # The new element is the union of the pivot's elements and variables. A negative weight marks its members.
        pivot_weight, clique_weight, begin = weight[pivot] + 0, 0, free_index
        weight[pivot] = 0
        for k in range(element_count[pivot] + 1):
            if k < element_count[pivot]:
                e = lists[first[pivot] + k]
                low, high = first[e] + 0, first[e] + length[e]
                length[e] = external_weight[e] = 0
            else:
                low, high = first[pivot] + k, first[pivot] + length[pivot]
            for p in range(low, high):
                disable_loop_unrolling()
                i = lists[p]
                if weight[i] > 0:
                    clique_weight += weight[i]
                    weight[i] = -weight[i]
                    lists[free_index] = i
                    free_index += 1
                    if successor[i] != NONE:
                        predecessor[successor[i]] = predecessor[i]
                    if predecessor[i] != NONE:
                        successor[predecessor[i]] = successor[i]
                    else:
                        head[degree[i] + degree_offset[i]] = successor[i]

        # external_weight[e] - stamp becomes the weight of element e outside the new element; 0 marks it as absorbed.
        for p in range(begin, free_index):
            i = lists[p]
            for q in range(first[i], first[i] + element_count[i]):
                disable_loop_unrolling()
                e = lists[q]
                if external_weight[e] >= stamp:
                    external_weight[e] += weight[i]
                elif external_weight[e] != 0:
                    external_weight[e] = degree[e] + stamp + weight[i]

        # Prune each member's list, bound its external degree, and hash the remaining entries.
        for p in range(begin, free_index):
            i = lists[p]
            low = write_index = first[i] + 0
            bound, key = 0, 0
            for q in range(low, low + element_count[i]):
                disable_loop_unrolling()
                e = lists[q]
                if external_weight[e] > stamp:
                    bound += external_weight[e] - stamp
                    key += e
                    lists[write_index] = e
                    write_index += 1
                else:
                    length[e] = external_weight[e] = 0
            middle = write_index
            for q in range(low + element_count[i], low + length[i]):
                disable_loop_unrolling()
                j = lists[q]
                if weight[j] > 0:
                    bound += weight[j]
                    key += j
                    lists[write_index] = j
                    write_index += 1
            # Mass elimination: the variable has no neighbour outside the new element, and no more outside the graph.
            if write_index == low and degree_offset[i] <= degree_offset[pivot]:
                clique_weight += weight[i]
                pivot_weight -= weight[i]
                next_member[last_member[pivot]], last_member[pivot] = i, last_member[i]
                weight[i] = length[i] = 0
            else:
                degree[i] = min(degree[i], bound)
                lists[write_index] = lists[middle]
                lists[middle] = lists[low]
                lists[low] = pivot
                element_count[i], length[i] = middle - low + 1, write_index - low + 1
                key &= mask
                successor[i], predecessor[i] = bucket[key], key
                bucket[key] = i
        if clique_weight > max_clique_size:
            return ABORTED
        max_clique_weight = max(max_clique_weight, clique_weight)
        stamp += max_clique_weight + 1

        # Merge indistinguishable variables into supervariables.
        for p in range(begin, free_index):
            if weight[lists[p]] == 0:
                continue
            key = predecessor[lists[p]] + 0
            i, bucket[key] = bucket[key], NONE
            while i != NONE and successor[i] != NONE:
                for q in range(first[i] + 1, first[i] + length[i]):
                    disable_loop_unrolling()
                    external_weight[lists[q]] = stamp
                previous, j = i, successor[i]
                while j != NONE:
                    q, high = first[j] + 1, first[j] + length[j]
                    has_same_counts = element_count[j] == element_count[i] and degree_offset[j] == degree_offset[i]
                    if length[j] == length[i] and has_same_counts:
                        while q < high and external_weight[lists[q]] == stamp:
                            q += 1
                        if q == high:
                            weight[i] += weight[j]
                            weight[j] = length[j] = 0
                            next_member[last_member[i]], last_member[i] = j, last_member[j]
                            successor[previous] = successor[j]
                    if weight[j] != 0:
                        previous = j
                    j = successor[j]
                i = successor[i]
                stamp += 1

        i = pivot
        while i != NONE:
            get_pointer(order, 0)[ordered_count] = i
            ordered_count += 1
            i = next_member[i]
        write_index = begin
        for p in range(begin, free_index):
            i = lists[p]
            if weight[i] < 0:
                weight[i] = -weight[i]
                degree[i], degree_offset[i] = (
                    min(degree[i] + clique_weight, size - ordered_count) - weight[i],
                    max(degree_offset[i], degree_offset[pivot]),
                )
                d = degree[i] + degree_offset[i]
                successor[i], predecessor[i] = head[d], NONE
                if head[d] != NONE:
                    predecessor[head[d]] = i
                head[d] = i
                min_degree = min(min_degree, d)
                lists[write_index] = i
                write_index += 1
        first[pivot], length[pivot], degree[pivot], external_weight[pivot], free_index = (
            begin,
            write_index - begin,
            clique_weight,
            1,
            write_index,
        )
        entry_count += pivot_weight * clique_weight + pivot_weight * (pivot_weight - 1) // 2
    return entry_count


@kernel
def _compact_lists(size: int, first: Int32Vector, length: Int32Vector, lists: Int32Vector, used: int) -> int:
    """Move the live lists to the front, and return their end index. A negative entry marks the start of a list."""
    for i in range(size):
        if length[i] > 0:
            p = first[i]
            first[i], lists[p] = lists[p], -1 - i
    free_index = p = 0
    while p < used:
        if lists[p] < 0:
            i = -1 - lists[p]
            lists[p], first[i] = first[i], free_index
            for _ in range(length[i]):
                lists[free_index] = lists[p]
                free_index += 1
                p += 1
        else:
            p += 1
    return free_index
