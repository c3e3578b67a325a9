"""The messages for the error codes of `standard_form`."""

import numpy as np

from flexqp.data import stacking
from flexqp.data.conversion import CSR, DENSE, Block
from flexqp.data.standard_form import StandardForm


def _format_value(value: float) -> str:
    return "NaN" if np.isnan(value) else f"{value:.12g}"


def create_matrix_error(name: str, block: Block, n: int, error_code: int) -> ValueError:
    """Return the error for the matrix `name`, which has `n` columns and invalid indices or a non-finite entry."""
    if error_code == stacking.INVALID_INDICES:
        return ValueError(f"{name} is a damaged sparse matrix: its indptr or indices do not fit its shape.")
    layout, _, indptr, indices, data = block
    k = int(np.argmin(np.isfinite(data)))
    if layout == DENSE:
        i, j = divmod(k, n)
    else:
        major_index = int(np.searchsorted(indptr, k, side="right")) - 1
        i, j = (major_index, indices[k]) if layout == CSR else (indices[k], major_index)
    return ValueError(f"{name}[{i}, {j}] is {_format_value(data[k])}, but every entry must be finite.")


def create_asymmetry_error(i: int, j: int) -> ValueError:
    return ValueError(
        f"P is not symmetric: P[{i}, {j}] differs from P[{j}, {i}]. Pass the whole matrix. If T is one triangle of it, "
        "pass T + T.T - diag(T); to keep the quadratic form x'Px, pass (P + P.T) / 2."
    )


def create_vector_error(data: StandardForm, sense: float, error_code: int, row: int) -> ValueError:
    """Return the error for entry `row` of q, or row `row` of the standard form, in terms of the user's arguments."""
    if error_code == stacking.NOT_FINITE:
        return ValueError(f"q[{row}] is {_format_value(sense * data.q[row])}, but every entry must be finite.")
    n = data.q.size
    is_equality = n <= row < n + data.equality_count
    block_start = 0 if row < n else n if is_equality else n + data.equality_count
    i = row - block_start
    if error_code == stacking.NOT_POSITIVE:
        kind, value = ("priority", data.priority[row]) if data.penalty[row] > 0 else ("penalty", data.penalty[row])
        return ValueError(
            f"{kind}_{'eq' if is_equality else 'ineq'}[{i}] is {_format_value(value)}, but must be positive "
            "(np.inf is allowed). To ignore a row, make its bounds infinite or remove it."
        )
    lower, upper = data.lower[row], data.upper[row]
    if is_equality:
        return ValueError(
            f"b[{i}] is {_format_value(lower)}, but every entry must be finite and below 1e20 in magnitude."
        )
    lower_name, upper_name = ("lb", "ub") if row < n else ("h_lower", "h")
    for name, value, infinity in ((lower_name, lower, -np.inf), (upper_name, upper, np.inf)):
        if np.isnan(value) or value == -infinity:
            return ValueError(f"{name}[{i}] is {_format_value(value)}, but must be finite, or {infinity} for no bound.")
    return ValueError(f"{lower_name}[{i}] = {lower!s} is above {upper_name}[{i}] = {upper!s}.")
