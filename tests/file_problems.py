"""Problems for the tests of files, and a comparison of two problems."""

import numpy as np
import scipy.sparse as sp

from flexqp import Names, Problem

INF = np.inf


def create_portable_fields(matrix_type=sp.csc_matrix):
    """Return fields that every format can store: each kind of row and of bound, and a variable in no row."""
    P = np.diag([2.0, 1 / 3, 0, 0, 0, 0])
    P[0, 1] = P[1, 0] = 0.1
    G = np.array([[1, 2, 0, 0, 0, 0], [0, -1e-7, 3, 0, 0, 0], [1, 0, 0, np.pi, 0, 0], [0, 0, 0, 0, 1, 0.0]])
    return {
        "P": matrix_type(P),
        "q": [1, -2, 0, 1e-300, 5, 0],
        "G": matrix_type(G),
        "h_lower": [-INF, -1, 0.5, -INF],
        "h": [4, INF, 2.5, INF],
        "A": matrix_type(np.array([[1.0, 1, 1, 0, 0, 0]])),
        "b": [0.1],
        "lb": [0, -INF, -INF, -3, 2, 0],
        "ub": [INF, -1, INF, 7, 2, 9],
        "offset": -1.5,
    }


NAMES = Names(["a", "RHS", "größe", "NAME", "1", "a_rather_long_name"], ["obj", "1", "MARKER", "free"], ["sum"])


def create_full_problem(matrix_type=sp.csc_matrix):
    """Return a problem in which every field differs from its default."""
    fields = create_portable_fields(matrix_type)
    weights = {"penalty_ineq": [1, INF, 2, 3], "penalty_eq": 7, "priority_ineq": [INF, 1, 2, 3], "priority_eq": 0.5}
    return Problem(**fields | {"P": -fields["P"]}, **weights, names=NAMES, maximize=True)


def assert_same_problem(actual, expected, ignore=(), rtol=0):
    for key, expected_value in expected.fields().items():
        actual_value = getattr(actual, key)
        if key in ignore:
            continue
        if isinstance(expected_value, np.ndarray) or sp.issparse(expected_value):
            assert sp.issparse(actual_value) == sp.issparse(expected_value), key
            actual_value, expected_value = (
                M.toarray() if sp.issparse(M) else M for M in (actual_value, expected_value)
            )
            np.testing.assert_allclose(actual_value, expected_value, rtol=rtol, err_msg=key, strict=True)
        else:
            assert actual_value == expected_value, key
