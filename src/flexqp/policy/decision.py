"""The inputs and outputs of the two networks that decide between rounds, and their hand-written weights.

Both read the same features. The `schedule` network chooses the kind and length of the next round, and a positive
output of the `fallback` network hands the problem to the next method.
"""

from typing import Any

import numpy as np

(
    MERIT,
    TARGET_DISTANCE,
    ROUND_REDUCTION,
    HALF_ROUND_REDUCTION,
    WINDOW_REDUCTION,
    MERIT_OVER_BEST,
    STEPS_PER_FACTORIZATION,
    INEQUALITY_RATIO,
    EQUALITY_RATIO,
    ACTIVE_ROW_RATIO,
    ROWS_NEAR_CHANGE,
    UNSETTLED_ROWS,
    ROUND_COUNT,
    FAILED_POLISHING_COUNT,
    IS_FIRST_ROUND,
    IS_WARM,
    FOLLOWS_FALLBACK,
    HAS_SATURATED_ROW,
    CAN_KEEP_FACTOR,
) = range(19)
DECISION_FEATURE_COUNT = CAN_KEEP_FACTOR + 1

# The outputs of `schedule`. The round polishes if the first is positive. The others are logarithms. The last
# scales the rho of the inequalities in the first round of a cold start.
POLISH, MAX_POLISHING_FACTORIZATIONS, STEP_COUNT_FACTOR, INITIAL_RHO_FACTOR = range(4)
SCHEDULE_OUTPUT_COUNT = INITIAL_RHO_FACTOR + 1
DECISION_NETWORK_NAMES = ("schedule", "fallback")


def create_rule_tensors(hidden_count: int = 1) -> dict[str, Any]:
    """Return the weights of the hand-written rule, which ignore the hidden units.

    It polishes once few rows are unsettled, unless the last factor should converge, and needs fewer after each
    failure or a fallback. It falls back once the merit meets the criterion for a stall.
    """
    width = DECISION_FEATURE_COUNT + hidden_count + 1
    schedule, fallback = np.zeros((SCHEDULE_OUTPUT_COUNT, width), np.float32), np.zeros((1, width), np.float32)
    schedule[POLISH, [UNSETTLED_ROWS, FAILED_POLISHING_COUNT, IS_FIRST_ROUND, FOLLOWS_FALLBACK, CAN_KEEP_FACTOR]] = -1.0
    schedule[[POLISH, MAX_POLISHING_FACTORIZATIONS], -1] = 0.5, 2.0
    fallback[0, WINDOW_REDUCTION] = 1.0
    tensors = {f"{name}.gates": np.zeros((hidden_count, width, 4), np.float32) for name in DECISION_NETWORK_NAMES}
    return tensors | {"schedule.head": schedule, "fallback.head": fallback}


def create_plain_schedule_tensors() -> dict[str, Any]:
    """Return the weights of the rule without polishing, under which every round is one of the unrolled rounds."""
    tensors = create_rule_tensors()
    tensors["schedule.head"][:] = 0.0
    return tensors
