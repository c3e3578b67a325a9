"""The settings of a solver, in compiled form."""

from flexqp._jit.decorators import entry
from flexqp._jit.record import Record
from flexqp.policy.lstm import Weights

AUTOMATIC_METHOD = -1  # In place of an index into `method.METHODS`.

# How long a method continues without progress.
STALL_LIMIT_SHORT, STALL_LIMIT_LONG, STALL_LIMIT_NONE = range(3)


class SolverOptions(Record):
    """Immutable, so that workspaces and threads can share it."""

    eps_abs: float
    eps_rel: float
    max_iterations: int
    method: int  # An index into `method.METHODS`, or `AUTOMATIC_METHOD`.
    allows_active_set: bool  # False if the user chose a policy or a back end, which only the other methods use.
    kkt_kind: int  # An index into `settings.KKT_KINDS`.
    max_factor_entries: int
    weights: Weights


@entry
def create_options(
    eps_abs: float,
    eps_rel: float,
    max_iterations: int,
    method: int,
    allows_active_set: bool,
    kkt_kind: int,
    max_factor_entries: int,
    weights: Weights,
) -> SolverOptions:
    options = SolverOptions()
    options.eps_abs = eps_abs
    options.eps_rel = eps_rel
    options.max_iterations = max_iterations
    options.method = method
    options.allows_active_set = allows_active_set
    options.kkt_kind = kkt_kind
    options.max_factor_entries = max_factor_entries
    options.weights = weights
    return options
