"""MATLAB files in OSQP's form: minimise ½x'Px + q'x + r subject to l <= Ax <= u."""

import io
import math
from typing import Any, BinaryIO

import numpy as np
import scipy.sparse as sp

from flexqp.data.conversion import MAX_SIZE
from flexqp.formats.fields import WEIGHT_FIELDS, check_key, reject_fields
from flexqp.formats.file_io import check_content_size, make_seekable
from flexqp.formats.mat_arrays import MATReader, VariableHeader
from flexqp.formats.rows import convert_infinities, join_rows, mirror_triangle, split_rows
from flexqp.problem import Problem

_REQUIRED_KEYS = ("P", "q", "A", "l", "u")
_DATA_KEYS = (*_REQUIRED_KEYS, "r")
_IGNORED_KEYS = ("n", "m")


def _read_headers(reader: MATReader) -> dict[str, VariableHeader]:
    headers: dict[str, VariableHeader] = {}
    for header in reader.iterate_headers():
        check_key(header.name, _DATA_KEYS + _IGNORED_KEYS)
        if header.name in _DATA_KEYS:
            if not header.is_real_matrix:
                raise ValueError(f"{header.name} must be real numbers, in a vector or a matrix.")
            headers[header.name] = header
    if missing := [key for key in _REQUIRED_KEYS if key not in headers]:
        raise ValueError(f"there is no {missing[0]}. The file needs P, q, A, l and u, and may have r.")
    return headers


def _check_shapes(headers: dict[str, VariableHeader]) -> None:
    """Validate the declared shapes against each other, before any data is decompressed."""
    sizes = {key: math.prod(header.shape) for key, header in headers.items()}
    for key in sorted(headers.keys() - {"P", "A"}):
        if min(headers[key].shape) > 1 or max(headers[key].shape) > MAX_SIZE:
            raise ValueError(
                f"{key} has shape {headers[key].shape}, but must be a vector of up to {MAX_SIZE:,} entries."
            )
    n, m = sizes["q"], sizes["u"]
    if sizes["l"] != m:
        raise ValueError(f"l has shape {headers['l'].shape}, but needs one entry for each of the {m} entries of u.")
    if sizes.get("r", 1) != 1:
        raise ValueError(f"r has shape {headers['r'].shape}, but must be one number.")
    for key, shape, sources in (("P", (n, n), "q"), ("A", (m, n), "u and of q")):
        is_absent = not sizes[key] and (key == "P" or not m)
        if headers[key].shape != shape and not is_absent:
            raise ValueError(f"{key} has shape {headers[key].shape}, but the length of {sources} makes it {shape}.")
    stored_sizes = (2 * header.max_nonzeros if header.is_sparse else sizes[key] for key, header in headers.items())
    check_content_size(8 * sum(stored_sizes))


def _flatten_vector(value: Any) -> np.ndarray:
    return (value.toarray() if sp.issparse(value) else value).ravel()


def _complete_hessian(P: Any) -> Any:
    """Return the full symmetric matrix if `P` is upper triangular, which is how OSQP stores it, and otherwise `P`."""
    is_upper_triangular = not sp.tril(P, -1).count_nonzero() if sp.issparse(P) else not np.tril(P, -1).any()
    has_off_diagonal = sp.triu(P, 1).count_nonzero() if sp.issparse(P) else np.triu(P, 1).any()
    return mirror_triangle(P) if is_upper_triangular and has_off_diagonal else P


def read_problem(stream: BinaryIO) -> Problem:
    reader = MATReader(make_seekable(stream))
    headers = _read_headers(reader)
    _check_shapes(headers)
    stored = {key: reader.read_matrix(header) for key, header in headers.items() if math.prod(header.shape)}
    q, lower, upper = (_flatten_vector(stored.get(key, np.empty(0))) for key in "qlu")
    n, m = q.size, upper.size
    lower, upper = convert_infinities(lower), convert_infinities(upper)
    is_valid = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
    if not is_valid.all():
        i = is_valid.argmin()
        raise ValueError(f"no value lies between l[{i}] = {lower[i]:g} and u[{i}] = {upper[i]:g}.")
    C = sp.csr_matrix(stored.get("A", (m, n)))
    has_bounds = m >= n and (C[m - n :] != sp.eye(n)).nnz == 0
    is_row = np.arange(m) < (m - n if has_bounds else m)
    return Problem(
        _complete_hessian(stored["P"]) if "P" in stored else None,
        q,
        **split_rows(C, lower, upper, is_row & (lower == upper), is_row & (lower != upper)),
        lb=lower[~is_row] if has_bounds else None,
        ub=upper[~is_row] if has_bounds else None,
        offset=_flatten_vector(stored["r"])[0] if "r" in stored else 0.0,
    )


def encode_problem(problem: Problem) -> bytes:
    from scipy.io import savemat  # The import is slow, and most processes do not need it.

    reject_fields(problem, (*WEIGHT_FIELDS, "names", "maximize"), "a .mat file")
    C, lower, upper = join_rows(problem)
    n, P = problem.n, problem.P
    stored = {
        "P": sp.csc_matrix((n, n) if P is None else P),
        "q": problem.q,
        "r": problem.offset,
        "A": sp.vstack([C, sp.eye(n)], format="csc"),
        "l": np.r_[lower, problem.lb],
        "u": np.r_[upper, problem.ub],
    }
    file = io.BytesIO()
    savemat(file, stored, do_compression=True, oned_as="column")
    return file.getvalue()
