"""The loading of SQP's compiled code ahead of its use, for callers that cannot wait in the middle of a solve."""

import functools
from time import perf_counter

import numpy as np
import scipy.sparse as sp

from flexqp.nlp.models.callable_model import CallableModel, Function
from flexqp.nlp.settings import SQPSettings
from flexqp.nlp.solver import SQPSolver


@functools.cache
def load_kernels(hessian: str) -> None:
    """Minimise a convex quadratic on a circle, from a saddle point of the violation, with each QP method."""
    objective = Function("f", 1, lambda x: x @ (x * [1, 2]), lambda x: x * [2, 4], lambda x, w: w * np.diag([2, 4]))
    circle = Function("g", 1, lambda x: x @ x, lambda x: 2 * x, lambda x, w: 2 * w * np.eye(2))
    bounds, has_hessian = (np.full(2, -np.inf), np.full(2, np.inf)), hessian != "quasi-newton"
    for method in ("auto", "interior"):
        model = CallableModel(objective, [circle], sp.csr_array((0, 2)), bounds, has_hessian)
        solver = SQPSolver(model, SQPSettings(method=method, hessian="exact" if has_hessian else hessian))
        solver.lower[:], solver.upper[:] = np.r_[bounds[0], 1.0], np.r_[bounds[1], 1.0]
        solver.solve(perf_counter())
