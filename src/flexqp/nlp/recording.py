"""The subproblems as convex `Problem`s, for training a policy on them."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import entry
from flexqp.data.standard_form import StandardForm, get_csr_arrays
from flexqp.nlp.context import SQPContext
from flexqp.nlp.hessian.regularization import is_convex
from flexqp.problem import Problem


@entry
def _get_subproblem(context: SQPContext) -> tuple[StandardForm, Vector, float]:
    """Return the last subproblem, the regularisation diagonal, and the further shift that makes it convex."""
    regularization = context.subproblem.regularization
    return (
        context.subproblem.problem,
        regularization.diagonal,
        0.0 if is_convex(regularization) else 1.0 - regularization.shift,
    )


def record_subproblem(recorder: Any, context: SQPContext, is_warm: bool) -> None:
    data, diagonal, shift = _get_subproblem(context)
    n = diagonal.size
    P, C = (
        sp.csr_array((value, column.view(np.int32), start.view(np.int32)), (start.size - 1, n), copy=True)
        for start, column, value in (get_csr_arrays(data, True), get_csr_arrays(data, False))
    )
    P.setdiag(P.diagonal() + shift * diagonal)
    lower, upper, penalty = data.lower[n:], data.upper[n:], data.penalty[n:]
    is_equality = lower == upper
    problem = Problem(
        P,
        data.q,
        C[~is_equality],
        upper[~is_equality],
        C[is_equality],
        upper[is_equality],
        data.lower[:n],
        data.upper[:n],
        h_lower=lower[~is_equality],
        penalty_ineq=penalty[~is_equality],
        penalty_eq=penalty[is_equality],
    )
    recorder.add(problem, is_warm)
