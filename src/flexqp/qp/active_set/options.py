"""The tuning constants of the active-set method."""

from typing import NamedTuple


class ActiveSetOptions(NamedTuple):
    # Each is a multiple of the magnitudes from which a quantity is computed. Anything smaller is rounding error.
    dependence_tolerance: float = 3e-14  # For the part of a row that is orthogonal to the working set.
    pivot_tolerance: float = 1e-13  # For the change of a multiplier in the ratio test.
    violation_tolerance: float = 3e-15
    zero_tolerance: float = 1e-14  # For an entry of x.
    invariance_tolerance: float = 1e-12  # For the change of the solution with the penalty parameter.

    reorthogonalization_ratio: float = 0.05  # Gram-Schmidt is repeated if less of a row's squared norm remains.
    warm_start_dependence_tolerance: float = 1e-7  # A row of the previous working set is optional, so be selective.

    # A singular P gets proximal iterations. A small weight takes long steps, and each pass corrects their rounding.
    initial_regularization: float = 1e-6
    regularization_reduction: float = 1e-2
    min_regularization: float = 1e-13
    passes_per_regularization: int = 3

    max_passes: int = 5  # Of iterative refinement, if P is positive definite.
    max_proximal_passes: int = 15
    max_refinement_passes: int = 2  # Passes spent on the accuracy of a solution that already passes.
    overrun_factor: float = 2.0  # The work after which FlexQP takes over, in multiples of its predicted work.
    max_iterations_per_row: int = 30  # Only rounding errors could make the method cycle.

    penalty_growth_factor: float = 1e2  # For t in mu = t priority, until the solution no longer depends on it.
    max_penalty_increases: int = 10
    penalty_margin: float = 2.0  # The final t, in multiples of the smallest one that is exact.
    max_penalty_reduction: float = 1e4  # A pass with a t that much too large had too few digits for the objective.

    min_row_norm: float = 1e-150  # A violated row of zeros still counts as violated.

    unfinished_merit: float = 1e12  # Divided by the work so far, it ranks intermediate iterates by their order.


OPTIONS = ActiveSetOptions()
