"""The accepted input types, and the errors for invalid data."""

import copy
import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from known_solutions import assert_optimal
from numpy.testing import assert_allclose

from flexqp import Names, Problem, Solver, solve, solve_qp

DATA = {
    "P": np.array([[4.0, 1, 0], [1, 2, 0], [0, 0, 3]]),
    "q": np.array([-8.0, 1, -9]),
    "G": np.array([[1.0, 0, 2], [0, -1, 1]]),
    "h": np.array([3.0, 2]),
    "A": np.array([[1.0, 1, 1]]),
    "b": np.array([2.0]),
    "lb": np.array([-1.0, -1, -1]),
    "ub": np.array([5.0, 5, 5]),
}


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def create_duplicating_converter(matrix_type):
    """Return a converter that stores each entry as two halves, in reverse order."""

    def convert(matrix):
        canonical = matrix_type(matrix)
        order = np.concatenate([np.tile(np.arange(a, b)[::-1], 2) for a, b in itertools.pairwise(canonical.indptr)])
        return matrix_type((canonical.data[order] / 2, canonical.indices[order], 2 * canonical.indptr), canonical.shape)

    return convert


def use_int64_indices(matrix):
    matrix = sp.csr_array(matrix)
    matrix.indptr, matrix.indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
    return matrix


def apply_to_matrices(convert):
    return lambda array: convert(array) if array.ndim == 2 else array


SPARSE = [
    f"{name}_{matrix_type}" for name in "csr csc coo lil dok dia bsr".split() for matrix_type in ("array", "matrix")
]
INPUT_TYPES = {
    "list": np.ndarray.tolist,
    "int": lambda array: array.astype(int),
    "int8": lambda array: array.astype(np.int8),
    "float32": lambda array: array.astype(np.float32),
    "big-endian": lambda array: array.astype(">f8"),
    "object": lambda array: array.astype(object),
    "read-only": make_read_only,
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "columns": lambda array: array.reshape(len(array), -1),
    "np.matrix": lambda array: np.atleast_2d(array).view(np.matrix),
    "pandas": lambda array: pd.DataFrame(array) if array.ndim == 2 else pd.Series(array),
    "sparse int": apply_to_matrices(lambda matrix: sp.csc_array(matrix.astype(int))),
    "sparse vectors": lambda array: sp.csr_array(np.atleast_2d(array)),
    "64-bit indices": apply_to_matrices(use_int64_indices),
    "non-canonical csr": apply_to_matrices(create_duplicating_converter(sp.csr_array)),
    "non-canonical csc": apply_to_matrices(create_duplicating_converter(sp.csc_array)),
} | {name: apply_to_matrices(getattr(sp, name)) for name in SPARSE}


def take_snapshot(value):
    """Return a string that changes if `value` is modified."""
    compressed = sp.issparse(value) and value.format in ("csr", "csc")
    return repr(
        (value.data, value.indices, value.indptr) if compressed else value.toarray() if sp.issparse(value) else value
    )


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_every_input_type_gives_the_optimum_and_is_not_modified(input_type):
    arguments = {name: INPUT_TYPES[input_type](value.copy()) for name, value in DATA.items()}
    before = [take_snapshot(value) for value in arguments.values()]
    assert_optimal(Problem(**DATA), solve_qp(**arguments))
    solver = Solver(Problem(**{name: 2 * value for name, value in DATA.items()}))
    solver.solve()
    solver.update(**arguments)
    assert_optimal(Problem(**DATA), solver.solve())
    assert [take_snapshot(value) for value in arguments.values()] == before


def test_a_problem_keeps_its_own_copy():
    arguments = copy.deepcopy(DATA)
    problem = Problem(**arguments)
    for value in (*arguments.values(), problem.q, problem.P, problem.h):
        value[:] = np.nan
    assert_optimal(Problem(**DATA), solve(problem))


def test_a_single_row_and_scalars():
    result = solve_qp(np.eye(2), [-3, -3], G=[1, 0], h=1, A=[1, 1], b=3, lb=0, ub=10)
    assert_allclose(result.x, [1, 2], atol=1e-7)


def test_absent_parts():
    assert_allclose(solve_qp(np.eye(2), [1, 2]).x, [-1, -2], atol=1e-7)
    assert_allclose(solve_qp(None, [1, -2], lb=0, ub=1).x, [0, 1], atol=1e-7)
    assert_allclose(solve_qp(np.eye(2), None, lb=1).x, [1, 1], atol=1e-7)
    assert_allclose(solve_qp(np.eye(2), [1, 2], np.empty((0, 2)), [], [], []).x, [-1, -2], atol=1e-7)


@pytest.mark.parametrize("bound", [1e20 - 1e6, 1e20, 1e30, np.inf])
def test_huge_bounds_are_infinite(bound):
    assert solve_qp(None, [-1], [[1]], [bound], lb=-bound, ub=bound).status == "unbounded"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"P": np.eye(2)}, r"P has shape \(2, 2\)"),
        ({"P": np.ones((2, 3))}, r"P has shape \(2, 3\)"),
        ({"P": np.triu(DATA["P"])}, r"not symmetric: P\[0, 1\].*T \+ T.T"),
        ({"P": sp.tril(sp.coo_array(DATA["P"]))}, "not symmetric"),
        ({"P": np.diag([1, -1e-3, 1])}, "not positive semidefinite"),
        ({"P": [[1, 2, 0], [2, 1, 0], [0, 0, 1]]}, "not positive semidefinite"),
        ({"P": [[0, 1, 0], [1, 0, 0], [0, 0, 0]]}, "not positive semidefinite"),
        ({"P": np.diag([1, np.inf, 1])}, r"P\[1, 1\] is inf"),
        ({"q": [0, 0, np.nan]}, r"q\[2\] is NaN"),
        ({"q": ["a", "b", "c"]}, "q must be real numbers"),
        ({"q": np.ones(3) * 1j}, "q must be real numbers"),
        ({"G": [[1, 2, 3], [4, 5]]}, "G must be real numbers in a regular shape"),
        ({"G": np.ones((2, 4))}, r"G has shape \(2, 4\)"),
        ({"G": sp.csc_array([[0, 0, 1], [0, np.nan, 0]])}, r"G\[1, 1\] is NaN"),
        ({"h": [1, 2, 3]}, r"h has shape \(3,\)"),
        ({"h": [1, np.nan]}, r"h\[1\] is NaN"),
        ({"h": [1, -np.inf]}, r"h\[1\] is -inf"),
        ({"h_lower": [0, 3]}, r"h_lower\[1\] = 3.0 is above h\[1\]"),
        ({"b": [np.inf]}, r"b\[0\] is inf"),
        ({"lb": [0, 6, 0]}, r"lb\[1\] = 6.0 is above ub\[1\]"),
        ({"ub": np.ma.masked_equal([1, 2, 3], 2)}, "masked"),
        ({"penalty_ineq": [1, 0]}, r"penalty_ineq\[1\] is 0"),
        ({"priority_eq": np.nan}, r"priority_eq\[0\] is NaN"),
        ({"offset": np.nan}, "offset is NaN"),
    ],
)
def test_invalid_data_is_named_and_a_rejected_update_changes_nothing(changes, message):
    with pytest.raises(ValueError, match=message):
        solve_qp(**DATA | changes)
    solver = Solver(problem := Problem(**DATA))
    solver.solve()
    with pytest.raises(ValueError):
        solver.update(**{"q": np.zeros(3)} | changes)
    assert solver.problem is problem
    assert_optimal(problem, solver.solve())


@pytest.mark.parametrize(("missing", "message"), [("b", "without b"), ("h", "without h"), ("G", "G is missing")])
def test_incomplete_constraint_block(missing, message):
    with pytest.raises(ValueError, match=message):
        solve_qp(**DATA | {missing: None})


@pytest.mark.parametrize("part", ["indices", "indptr"])
@pytest.mark.parametrize("value", [-1, 10**6])
def test_a_corrupt_sparse_matrix_is_rejected(part, value):
    G = sp.csr_array(DATA["G"])
    getattr(G, part)[1] = value
    with pytest.raises(ValueError, match="G is a damaged sparse matrix"):
        Problem(**DATA | {"G": G})


def test_rounding_noise_in_P_is_accepted():
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((40, 40)))[0]
    P = basis * np.r_[np.linspace(1, 0.1, 10), np.full(30, -1.2e-6)] @ basis.T
    problem = Problem(P.astype(np.float32) * (1 + 1e-7 * rng.random(P.shape)), rng.standard_normal(40), lb=0, ub=1)
    assert_optimal(problem, solve(problem))


def test_a_size_above_the_limit_is_rejected():
    with pytest.raises(ValueError, match="100,000,000"):
        Problem(None, [1], sp.csc_array((10**9, 1)), 0)


@pytest.mark.parametrize(
    "settings",
    [{"eps_abs": -1}, {"eps_rel": "tight"}, {"time_limit": -1}, {"max_iterations": 0}, {"method": "simplex"}]
    + [{"kkt": "lu"}, {"policy": "best"}, {"eps_abs": [1]}, {"eps_abs": 0, "eps_rel": 0}],
)
def test_invalid_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        solve_qp(**DATA, **settings)


def test_unknown_keywords():
    with pytest.raises(TypeError, match="'rho' is not a setting"):
        solve_qp(**DATA, rho=1)
    with pytest.raises(TypeError, match="'u' is not part of a problem"):
        Solver(Problem(**DATA)).update(u=1)


TWO_ROWS = {"G": np.eye(2), "h": [1, 1]}


@pytest.mark.parametrize(
    ("arguments", "changes", "expected_sizes"),
    [
        ({"q": [0, 0], "G": [[1, 1]], "h": [1]}, TWO_ROWS, (2, 0, 2)),
        ({"q": [0, 0]}, {"A": np.eye(2), "b": [1, 1]}, (2, 2, 0)),
        ({"q": [0, 0]}, {"maximize": True}, (2, 0, 0)),
        ({"q": [0, 0]}, {"G": np.eye(3), "h": 1}, (3, 0, 3)),
        ({"q": [1, 1]}, {"q": [1, 2, 3]}, (3, 0, 0)),
        ({"q": [1, 1], "G": [[1, 1]], "h": np.inf}, {"A": [[1, 1]], "b": 1}, (2, 1, 1)),
        ({"q": [1, 1], "G": [[1, 1]], "h": 1, "penalty_ineq": 3}, TWO_ROWS, (2, 0, 2)),
        ({"q": [1, 1], "G": [[1, 1]], "h": 1, "names": Names(ineq=["limit"])}, TWO_ROWS, (2, 0, 2)),
        ({"q": [1, 1], **TWO_ROWS}, {"G": np.empty((0, 2))}, (2, 0, 0)),
        ({"q": [1, 1], **TWO_ROWS}, {"G": [], "h": []}, (2, 0, 0)),
    ],
)
def test_replace_changes_the_sizes(arguments, changes, expected_sizes):
    problem = Problem(None, **arguments).replace(**changes)
    assert problem.sizes == expected_sizes
    for name, expected in changes.items():
        if np.size(expected):
            assert_allclose(getattr(problem, name), expected)
