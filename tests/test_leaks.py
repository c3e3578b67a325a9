"""Compiled code frees all that it allocates, on every path."""

import contextlib
import gc

import numpy as np
import pytest
import scipy.sparse as sp
from known_solutions import generate_case
from numba.core.runtime import _nrt_python, rtsys

import flexqp
from flexqp.families import masses

POLICY = flexqp.Policy.default()
SETTINGS = [
    {},
    {"kkt": "sparse"},
    {"method": "interior"},
    {"method": "active_set"},
    {"max_iterations": 30, "kkt": "cg"},
]


def solve_cases():
    for seed in range(40):
        for settings in SETTINGS:
            flexqp.solve(generate_case(seed).build_problem(), **settings).explain()


def solve_arrays():
    """The pooled solver of `solve_qp` retains only its last problem, which is the same in each run."""
    for seed in range(40):
        fields = generate_case(seed).build_problem().fields()
        flexqp.solve_qp(**{name: fields[name] for name in ("P", "q", "G", "h", "h_lower", "lb", "ub")})


def update_solver():
    solver = flexqp.Solver(problem := masses(0), policy=POLICY)
    for name, value in problem.fields().items():
        solver.update(**{name: value})
        solver.warm_start(solver.solve())


def submit_invalid_input():
    corrupt_matrix = sp.csr_array(np.eye(2))
    corrupt_matrix.indices[0] = 5
    matrices = [-np.eye(2), [[1, 2], [0, 1]], sp.csr_array([[1, 2], [0, 1]]), np.diag([1, np.nan]), corrupt_matrix]
    others = [{"q": [1, np.nan]}, {"lb": 1, "ub": 0}, {"penalty_ineq": 0}, {"G": np.diag([1, np.nan])}]
    for changes in [{"P": P} for P in matrices] + others:
        with contextlib.suppress(ValueError):
            flexqp.solve_qp(**{"P": np.eye(2), "q": [1, 1], "G": np.eye(2), "h": 1} | changes)


def solve_batch():
    flexqp.solve_batch(np.eye(2), [[1, 1], [0, np.nan], [2, 3]], [[1, 0], [-1, 0]], [[1, 1], [1, 1], [1, -3]])


def count_live_allocations():
    gc.collect()
    counts = rtsys.get_allocation_stats()
    return counts.alloc - counts.free


@pytest.mark.parametrize("run_workload", [solve_cases, solve_arrays, update_solver, submit_invalid_input, solve_batch])
def test_no_allocation_leaks(run_workload):
    run_workload()  # Fills the caches.
    _nrt_python.memsys_enable_stats()
    before = count_live_allocations()
    run_workload()
    assert count_live_allocations() == before
