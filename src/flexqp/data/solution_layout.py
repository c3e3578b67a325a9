"""The array in which compiled code returns a solution.

It holds x, y (bounds first), the violations of the rows of C, `METRIC_NAMES`, and any certificate or ray. A `Result`
also needs the sizes (n, equality count, row count), which are the last three entries.
"""

STATUS_NAMES = ("optimal", "infeasible", "unbounded", "inaccurate", "iteration_limit", "time_limit", "numerical_error")
METHOD_NAMES = ("flexqp", "interior", "active_set")
NO_EVIDENCE, CERTIFICATE, RAY = range(3)

METRIC_NAMES = (
    "objective",
    "violation",
    "primal_residual",
    "dual_residual",
    "duality_gap",
    "status",
    "method",
    "iterations",
    "factorizations",
    "cg_iterations",
    "evidence_kind",
)
METRIC_COUNT = len(METRIC_NAMES)
SIZE_COUNT = 3
