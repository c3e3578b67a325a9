"""flexqp as a solver for CVXPY. Importing this module also registers "FLEXQP" for `problem.solve(nlp=True)`."""

from flexqp._util.optional_imports import require_extra

with require_extra("cvxpy", "flexqp.interop.cvxpy"):
    import cvxpy.reductions.solvers.defines as solver_registry

from flexqp.interop.cvxpy_diagnosis import Diagnosis, least_violation
from flexqp.interop.cvxpy_nlp import NonlinearFLEXQP
from flexqp.interop.cvxpy_qp import FLEXQP, SOLVER_NAME

__all__ = ["FLEXQP", "Diagnosis", "least_violation"]

solver_registry.SOLVER_MAP_NLP[SOLVER_NAME] = NonlinearFLEXQP()  # CVXPY selects a nonlinear solver by name only.
