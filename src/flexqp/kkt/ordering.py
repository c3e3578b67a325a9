"""A fill-reducing ordering of the nodes of K: approximate minimum degree, with the dense rows ordered last."""

import numpy as np

from flexqp._jit.arrays import Int32Vector
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.simd import Pointer, get_pointer
from flexqp.data.csr import Matrix
from flexqp.kkt.minimum_degree import ABORTED, WORK_ARRAY_COUNT, order_by_minimum_degree


@entry
def compute_ordering(P: Matrix, C: Matrix, max_entries: int, max_clique_size: int) -> tuple[Int32Vector, int]:
    """Return the nodes in elimination order, and the approximate entry count of the factor outside its dense rows.

    If the adjacency lists alone exceed `max_entries`, return an empty order and their size. If the factor has a
    dense block of more than `max_clique_size` nodes, return an empty order and `ABORTED`.
    """
    size = P.rows + C.rows
    adjacency_size = P.column.size + 2 * C.column.size
    capacity = 5 * adjacency_size // 4 + 3 * size + 1  # Spare capacity makes compaction of the lists infrequent.
    if capacity > max_entries:
        return np.empty(0, np.int32), capacity
    starts, degree_offsets = np.zeros(size + 1, np.int32), np.zeros(size + 1, np.int32)
    nodes, order = np.empty(size, np.int32), np.empty(size, np.int32)
    adjacency = np.empty(capacity, np.int32)
    scratch = np.empty(WORK_ARRAY_COUNT * (size + 1), np.int32)
    sparse_count = _build_graph_without_dense_rows(P, C, starts, adjacency, degree_offsets, nodes, scratch)
    entry_count = order_by_minimum_degree(
        sparse_count, starts, adjacency, degree_offsets, scratch, order, max_clique_size
    )
    if entry_count == ABORTED:
        return np.empty(0, np.int32), entry_count
    for k in range(size):
        order[k] = nodes[order[k] if k < sparse_count else k]
    return order, entry_count


@kernel
def _label_dense_rows_last(P: Matrix, C: Matrix, label: Pointer, scratch: Pointer) -> int:
    """Write a `label` for each node, with the dense rows last. Returns the number of other nodes.

    Minimum degree takes time quadratic in the degree of a node. A node is dense if its degree is far above the mean
    and above the number of such nodes: it belongs to the final dense block in any ordering.
    """
    n, size = P.rows, P.rows + C.rows
    degree, histogram = scratch, get_pointer(scratch, size)
    histogram[0] = 0
    for i in range(size):
        start = get_pointer(P.start, i) if i < n else get_pointer(C.start, i - n)
        degree[i], histogram[i + 1] = start[1] - start[0], 0
    for k in range(C.column.size):
        degree[get_pointer(C.column, 0)[k]] += 1
    for i in range(size):
        histogram[degree[i]] += 1
    mean_degree = (P.column.size + 2.0 * C.column.size) / max(size, 1)
    min_dense_degree = max(32.0, 2.0 * mean_degree)
    max_degree, dense_count, sparse_count = size, 0, 0
    while max_degree > min(10.0 * np.sqrt(size), max(min_dense_degree, dense_count + histogram[max_degree])):
        dense_count += histogram[max_degree]
        max_degree -= 1
    for i in range(size):
        label[i] = sparse_count if degree[i] <= max_degree else size - dense_count + i - sparse_count
        sparse_count += degree[i] <= max_degree
    return sparse_count


@kernel
def _build_graph_without_dense_rows(
    P: Matrix,
    C: Matrix,
    starts: Int32Vector,
    adjacency: Int32Vector,
    degree_offsets: Int32Vector,
    nodes: Int32Vector,
    scratch: Int32Vector,
) -> int:
    """Write the adjacency lists of the sparse nodes, and return their number.

    `degree_offsets` receives each node's count of dense neighbours, and `nodes` the node of each label. `starts` and
    `degree_offsets` must be zero on entry.
    """
    n, size = P.rows, P.rows + C.rows
    first, lists = get_pointer(starts, 0), get_pointer(adjacency, 0)
    degree_offset, label = get_pointer(degree_offsets, 0), get_pointer(scratch, 0)
    sparse_count = _label_dense_rows_last(P, C, label, get_pointer(scratch, size))
    for is_writing in range(2):  # The first pass counts; the second fills each list from its end.
        for i in range(size):
            M, row = (P, i) if i < n else (C, i - n)
            a, column, edge_count = label[i], get_pointer(M.column, 0), 0
            get_pointer(nodes, 0)[a] = i
            for k in range(np.int64(M.start[row]), np.int64(M.start[row + 1])):
                if column[k] >= i:  # Only the lower triangle is read, so the graph is symmetric even if P is not.
                    break
                b = label[column[k]]
                if max(a, b) >= sparse_count:
                    degree_offset[min(a, b)] += is_writing
                else:
                    edge_count += 1
                    first[b] += 1 - 2 * is_writing
                    if is_writing:
                        lists[first[a] - edge_count], lists[first[b]] = b, a
            first[a] += -edge_count if is_writing else edge_count
        for i in range(0 if is_writing else sparse_count):
            first[i + 1] += first[i]
    return sparse_count
