"""The penalties of the hard rows in the subproblem.

A row's penalty is first the penalty parameter divided by the size of its gradient, which no choice of units affects.
Once the rows appear to conflict, it is the parameter times the row's priority, in the user's units.

The inequalities may start with a small fraction of their penalty. The equalities are then satisfied first, and
the point passes through excluded regions instead of stopping behind them, which leads to better local minima.
"""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import Record
from flexqp.nlp.options import PENALTY as OPTIONS
from flexqp.nlp.state import PRIORITY, State, compute_violation


class Penalty(Record):
    parameter: float
    initial_parameter: float
    inequality_factor: float  # Below 1 while the inequalities have a reduced penalty.
    uses_priorities: bool
    priority_scale: float  # The reciprocal of the largest finite priority, or 0 if there is none.
    infinite_priority: float  # The finite weight that stands for it.
    increase_count: int  # Of the parameter, at infeasible points.


@kernel
def get_priority_weight(penalty: Penalty, state: State, i: int) -> float:
    scale = penalty.priority_scale
    return min(state.table[PRIORITY, i] * scale, penalty.infinite_priority) if scale else 1.0


@kernel
def write_row_penalties(penalty: Penalty, state: State) -> None:
    state.penalty_parameter = parameter = penalty.parameter if state.objective_weight else 1.0
    for i in unsigned_range(state.n, state.row_count):
        size, value = state.row_size[i], state.soft_penalty[i]
        if value == np.inf:
            value = parameter * (1.0 if state.lower[i] == state.upper[i] else penalty.inequality_factor)
            value *= (
                get_priority_weight(penalty, state, i)
                if penalty.uses_priorities
                else 1.0 / size
                if size > 1e-99
                else 1.0
            )
        state.row_penalty[i] = value


@kernel
def initialize_penalty(penalty: Penalty, state: State, parameter: float, reduces_inequality_penalty: bool) -> None:
    """Start at `parameter`, or above the multipliers if they are larger."""
    multiplier_norm, has_inequalities = 0.0, False
    for i in unsigned_range(state.n, state.row_count):
        if state.soft_penalty[i] == np.inf:
            multiplier_norm = max(multiplier_norm, abs(state.y[i]) * state.row_size[i])
            has_inequalities |= state.lower[i] < state.upper[i]
    penalty.parameter = clip(OPTIONS.warm_margin * multiplier_norm, parameter, OPTIONS.conflict_factor * parameter)
    penalty.uses_priorities, penalty.increase_count = False, 0
    penalty.initial_parameter, penalty.infinite_priority = parameter, OPTIONS.infinite_priority
    penalty.inequality_factor = (
        OPTIONS.initial_inequality_factor if reduces_inequality_penalty and has_inequalities else 1.0
    )


@kernel
def switch_to_priorities(penalty: Penalty, state: State) -> None:
    """Weight the rows by priority. The parameter changes so that the geometric mean of the penalties does not."""
    largest = log_sum = count = 0.0
    for i in unsigned_range(state.n, state.row_count):
        if state.soft_penalty[i] == np.inf and state.table[PRIORITY, i] < np.inf:
            largest = max(largest, state.table[PRIORITY, i])
    penalty.priority_scale = 1.0 / largest if largest else 0.0
    for i in unsigned_range(state.n, state.row_count):
        size = state.row_size[i] * min(get_priority_weight(penalty, state, i), 1.0)
        if size:
            log_sum, count = log_sum + np.log(size), count + 1.0
    if not penalty.uses_priorities:
        penalty.parameter /= np.exp(log_sum / max(count, 1.0))
    penalty.uses_priorities, penalty.inequality_factor = True, 1.0


@kernel
def can_increase_penalty(penalty: Penalty) -> bool:
    is_at_maximum = penalty.parameter >= OPTIONS.max_factor * penalty.initial_parameter
    return penalty.increase_count < OPTIONS.max_increases and not is_at_maximum


@kernel
def increase_penalty(penalty: Penalty, state: State, may_conflict: bool) -> None:
    """Raise the penalties. Unless the rows `may_conflict`, that can be repeated up to the maximum."""
    if penalty.inequality_factor < 1.0:
        penalty.inequality_factor = min(OPTIONS.inequality_growth_factor * penalty.inequality_factor, 1.0)
    else:
        penalty.parameter *= OPTIONS.growth_factor
        penalty.increase_count += may_conflict
    if penalty.increase_count == OPTIONS.max_increases:
        switch_to_priorities(penalty, state)


@kernel
def assume_conflict(penalty: Penalty, state: State) -> None:
    """Use the priorities, with a penalty at which the objective hardly adds to the violation."""
    penalty.parameter = max(penalty.parameter, OPTIONS.conflict_factor * penalty.initial_parameter)
    penalty.increase_count = OPTIONS.max_increases
    switch_to_priorities(penalty, state)


@kernel
def increase_infinite_priority(penalty: Penalty, state: State, tolerance: float) -> bool:
    """Raise the weight of the rows of infinite priority, if they are violated and that can help. Return True if so."""
    violation = 0.0
    for i in unsigned_range(state.n, state.row_count):
        if state.soft_penalty[i] == state.table[PRIORITY, i] == np.inf:
            violation += compute_violation(state.w[i], state.lower[i], state.upper[i])
    if (
        violation <= tolerance
        or not penalty.priority_scale
        or penalty.infinite_priority >= OPTIONS.infinite_priority**3
    ):
        return False
    penalty.infinite_priority *= OPTIONS.infinite_priority
    return True
