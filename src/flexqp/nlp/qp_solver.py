"""The QP driver, as the subproblems use it: one round at a time, with counters that cover a whole SQP solve."""

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import get_entry_point
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record
from flexqp.data.standard_form import StandardForm
from flexqp.kkt import memory_limit
from flexqp.nlp.options import SUBPROBLEM
from flexqp.nlp.settings import SQPSettings
from flexqp.nlp.state import create_zeros
from flexqp.policy.weights import load_version_1_policy
from flexqp.qp import stepping
from flexqp.qp.configuration import compile_settings
from flexqp.qp.context import PAUSED, SOLVED
from flexqp.qp.driver import Driver, create_driver
from flexqp.qp.options import STALL_LIMIT_LONG, STALL_LIMIT_SHORT, SolverOptions
from flexqp.settings import Settings

_MAX_QP_ITERATIONS = 2**30  # The stall limits end a subproblem long before.


class QPSolver(Record):
    driver: Driver
    options: SolverOptions
    origin: Vector  # Every solve starts at dx = 0.
    allows_admm: bool
    allows_interior: bool
    is_interior: bool  # Whether the interior-point method has taken over the current subproblem.
    inequality_rho: float  # The least rho of an active inequality.

    # Norms of FlexQP's iterate, in the QP's scaled units.
    residual: float
    dual_residual: float
    initial_dual_residual: float
    step_norm: float

    factorizations: int
    work: float  # Estimated nanoseconds since the SQP iteration was last resumed.


@entry
def _create_record(problem: StandardForm, options: SolverOptions, methods: tuple[bool, bool]) -> tuple[QPSolver, int]:
    qp = QPSolver()
    qp.driver, qp.origin = create_driver(options), create_zeros(problem.q.size)
    qp.options, (qp.allows_admm, qp.allows_interior) = options, methods
    return qp, stepping.load_step_problem(qp.driver, problem, 1.0, False)


def create_qp_solver(problem: StandardForm, settings: SQPSettings) -> QPSolver:
    """Analyse the pattern of `problem`. Raises ValueError if its factor does not fit in memory."""
    tolerance, method = SUBPROBLEM.tolerance, settings.method
    # The bundled policy is tuned together with polishing, which these rounds do not use.
    policy = load_version_1_policy() if settings.policy in (None, "default") else settings.policy
    qp_settings = Settings(tolerance, tolerance, max_iterations=_MAX_QP_ITERATIONS, policy=policy, kkt=settings.kkt)
    qp, rejected_entry_count = get_entry_point(_create_record)(
        problem, compile_settings(qp_settings), (method != "interior", method != "flexqp")
    )
    if rejected_entry_count:
        memory_limit.check_factor_size(rejected_entry_count)
    return qp


@kernel
def start_solve(qp: QPSolver, is_warm: bool, y: Vector, is_convex: bool) -> None:
    """Start FlexQP on the loaded problem. Unless it `is_convex`, wrong inertia ends the run."""
    stepping.start_rounds(qp.driver, is_warm, qp.origin, y, is_convex)
    qp.initial_dual_residual, qp.is_interior = stepping.get_scaled_norms(qp.driver)[1], False


@kernel
def start_interior_point(qp: QPSolver) -> None:
    stepping.start_interior_point(qp.driver)
    qp.is_interior = True


@kernel
def run_round(qp: QPSolver, forcing_term: float, needs_exact_fallback: bool) -> int:
    """Take one round of FlexQP, or one iteration of the interior-point method, and return its outcome."""
    stall_limit = STALL_LIMIT_SHORT if qp.allows_interior else STALL_LIMIT_LONG
    if qp.is_interior:
        outcome, _, factorizations, work = stepping.run_current_method(qp.driver, stall_limit, 0.0)
        is_accurate = stepping.get_last_merit(qp.driver) < SUBPROBLEM.interior_point_factor * forcing_term**2
        outcome = SOLVED if outcome == PAUSED and is_accurate and not needs_exact_fallback else outcome
    else:
        outcome, factorizations, work = stepping.run_inexact_round(
            qp.driver, stall_limit, forcing_term, qp.inequality_rho
        )
        qp.residual, qp.dual_residual, qp.step_norm = stepping.get_scaled_norms(qp.driver)
    qp.factorizations += factorizations
    qp.work += work
    return outcome


@kernel
def factorize_active_set(qp: QPSolver) -> bool:
    """Return True if P is positive definite on the null space of the active rows."""
    is_positive, factorizations = stepping.factorize_active_set(qp.driver)
    qp.factorizations += factorizations
    return is_positive
