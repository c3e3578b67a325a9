"""Conversion between a `Problem` and the form l <= Cx <= u of MAT and MPS files."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp.data.standard_form import INFINITE
from flexqp.problem import Problem


def convert_infinities(bounds: np.ndarray) -> np.ndarray:
    """Return `bounds` with each magnitude of at least `INFINITE` replaced by infinity."""
    return np.where(abs(bounds) >= INFINITE, np.copysign(np.inf, bounds), bounds)


def split_rows(
    C: sp.csr_matrix, lower: np.ndarray, upper: np.ndarray, is_equality: np.ndarray, is_inequality: np.ndarray
) -> dict[str, Any]:
    """Return the keyword arguments of `Problem` for the rows that the two masks select."""
    return {
        "A": C[is_equality],
        "b": upper[is_equality],
        "G": C[is_inequality],
        "h_lower": lower[is_inequality],
        "h": upper[is_inequality],
    }


def join_rows(problem: Problem) -> tuple[sp.csc_matrix, np.ndarray, np.ndarray]:
    """Return (C, l, u), with the equalities first."""
    blocks = [(problem.A, problem.b, problem.b), (problem.G, problem.h_lower, problem.h)]
    empty = (sp.csr_matrix((0, problem.n)), np.empty(0), np.empty(0))
    matrices, lowers, uppers = zip(empty, *(block for block in blocks if block[0] is not None), strict=True)
    C = sp.vstack([sp.csr_matrix(matrix) for matrix in matrices]).tocsc()
    return C, np.concatenate(lowers), np.concatenate(uppers)


def mirror_triangle(triangle: Any) -> Any:
    """Return the symmetric matrix that has each off-diagonal entry of `triangle` in both of its positions."""
    if sp.issparse(triangle):
        return (triangle + (triangle - sp.diags(triangle.diagonal())).T).tocsc()
    return triangle + (triangle - np.diag(triangle.diagonal())).T
