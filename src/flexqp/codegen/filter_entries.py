"""The compiled functions behind the C interface of a `SafetyFilter`. They serve the requests of `filter_policy`."""

import numpy as np

from flexqp._jit.arrays import Int32Vector, Int64Vector, Vector, to_signed
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record
from flexqp.codegen import error_codes, sqp_solver
from flexqp.codegen.error_codes import OK
from flexqp.codegen.sqp_solver import CompiledSQP
from flexqp.control import filter_policy
from flexqp.control.filter_policy import Filter
from flexqp.control.rollout_metrics import FIRST_BARRIER, IS_SAFE
from flexqp.data.vectors import copy_vector, create_filled, fill_vector
from flexqp.nlp import context as codes
from flexqp.nlp.models.sx_interpreter import Program, run_program

RESULT_FIELD_COUNTS = 4, 0, 2  # Pointers, doubles and ints.


class ExportedFilter(Record):
    sqp: CompiledSQP
    policy: Filter
    simulation: Program
    sensitivity: Program
    dynamics_penalty_factor: float

    # The arrays of the C result. They are copies, so the caller can pass them back.
    states: Vector
    inputs: Vector
    violated_barriers: Int32Vector


@entry
def create_exported_filter(
    sqp: CompiledSQP, policy: Filter, programs: tuple[Program, Program], dynamics_penalty_factor: float
) -> ExportedFilter:
    exported, zero = ExportedFilter(), np.float64(0.0)
    exported.sqp, exported.policy, exported.dynamics_penalty_factor = sqp, policy, dynamics_penalty_factor
    exported.simulation, exported.sensitivity = programs
    exported.states, exported.inputs = create_filled(policy.states.size, zero), create_filled(policy.inputs.size, zero)
    exported.violated_barriers = np.zeros(policy.metrics.size - FIRST_BARRIER, np.int32)
    fill_vector(policy.clipped_input, zero)  # Uninitialised memory must not reach the object file.
    for row in policy.saved_inputs:
        fill_vector(row, zero)
    return exported


@entry
def reset_filter(exported: ExportedFilter) -> int:
    policy = exported.policy
    for row in policy.inputs:
        copy_vector(policy.neutral_input, row)
    policy.memory[filter_policy.HAS_MULTIPLIERS], policy.memory[filter_policy.PENALTY_FACTOR] = 0.0, 1.0
    return OK


@entry
def initialize_filter(exported: ExportedFilter) -> int:
    sqp_solver.create_qp_driver(exported.sqp)
    return reset_filter(exported)


@entry
def set_filter_iteration_limit(exported: ExportedFilter, max_iterations: int) -> int:
    return sqp_solver.set_iteration_limit(exported.sqp, max_iterations)


@kernel
def _write_result(exported: ExportedFilter, pointers: Int64Vector, integers: Int32Vector) -> None:
    policy, violated_count = exported.policy, 0
    for table, copy in ((policy.states, exported.states), (policy.inputs, exported.inputs)):
        for k in range(len(table)):
            copy_vector(table[k], copy[k * table.shape[1] :])
    for index in range(0 if policy.metrics[IS_SAFE] == 1.0 else exported.violated_barriers.size):
        if policy.metrics[FIRST_BARRIER + index] != 1.0:
            exported.violated_barriers[violated_count] = index
            violated_count += 1
    for k, array in enumerate((exported.inputs, exported.states, exported.inputs)):
        pointers[k] = to_signed(array.ctypes.data)
    pointers[3] = to_signed(exported.violated_barriers.ctypes.data)
    integers[0], integers[1] = violated_count, violated_count == 0


@entry
def filter_input(
    exported: ExportedFilter,
    state: Vector,
    nominal: Vector,
    pointers: Int64Vector,
    reals: Vector,
    integers: Int32Vector,
) -> int:
    """The last three arrays are the groups of fields of the header's result struct."""
    policy, is_solved = exported.policy, True
    request = filter_policy.start_filter(policy, state, nominal)
    if request == filter_policy.INVALID_INPUT:
        return error_codes.NOT_FINITE
    while request != filter_policy.DONE:
        if request == filter_policy.OPTIMIZE:
            factor = exported.dynamics_penalty_factor * policy.memory[filter_policy.PENALTY_FACTOR]
            is_solved = sqp_solver.run_first_attempt(exported.sqp, codes.RESUMED, factor) != codes.UNDEFINED_START
        else:
            run_program(exported.simulation if request == filter_policy.SIMULATE else exported.sensitivity)
        request = filter_policy.run_filter(policy, is_solved)
    _write_result(exported, pointers, integers)
    return OK
