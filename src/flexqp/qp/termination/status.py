"""The status codes that claim nothing about the problem, and the evidence for those that do.

A non-negative code is an index into `Status`.
"""

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import builder
from flexqp._jit.record import Record
from flexqp.data.solution_layout import STATUS_NAMES

RUNNING = -1
NOT_CONVEX = -2  # Negative curvature changes the solution, so Python raises an error.
INACCURATE = STATUS_NAMES.index("inaccurate")
STOPPED_AT_ITERATION_LIMIT = STATUS_NAMES.index("iteration_limit")
STOPPED_AT_TIME_LIMIT = STATUS_NAMES.index("time_limit")
STOPPED_BY_NUMERICAL_ERROR = STATUS_NAMES.index("numerical_error")


class Evidence(Record):
    kind: int
    vector: Vector  # A certificate has an entry for each row, and a ray one for each variable.
    scratch: Vector


@builder
def create_evidence(n: int, row_count: int) -> Evidence:
    evidence = Evidence()
    evidence.vector, evidence.scratch = np.empty(row_count), np.empty(2 * n)
    return evidence
