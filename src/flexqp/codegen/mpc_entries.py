"""The compiled functions behind the C interface of an exported `MPC`. They serve the requests of `mpc_policy`."""

import numpy as np

from flexqp._jit.arrays import Int32Vector, Int64Vector, Vector, to_bool, to_signed
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record
from flexqp.codegen import error_codes, sqp_solver
from flexqp.codegen.error_codes import OK
from flexqp.codegen.parameter_entries import Parameters, commit_parameters, stage_parameter
from flexqp.codegen.sqp_solver import CompiledSQP
from flexqp.control import mpc_policy, warm_start
from flexqp.control.mpc_policy import StepPolicy
from flexqp.control.plan import violates_dynamics
from flexqp.data.solution_layout import STATUS_NAMES
from flexqp.data.vectors import copy_vector, create_filled, fill_vector
from flexqp.nlp import context as codes
from flexqp.nlp.models.sx_interpreter import Program, run_program
from flexqp.nlp.options import PENALTY
from flexqp.nlp.scaling import is_finite_vector
from flexqp.nlp.state import BEST_POINT, POINT

RESULT_FIELD_COUNTS = 3, 1, 2  # Pointers, doubles and ints.
_NUMERICAL_ERROR = STATUS_NAMES.index("numerical_error")


class ExportedMPC(Record):
    sqp: CompiledSQP
    policy: StepPolicy
    parameters: Parameters
    next_state: Program
    is_dynamics_row: Vector
    saved_point: Vector

    # The arrays of the C result. They are copies, so the caller can pass them back.
    input: Vector
    states: Vector
    inputs: Vector


@entry
def create_exported_mpc(
    sqp: CompiledSQP, policy: StepPolicy, parameters: Parameters, next_state: Program, is_dynamics_row: Vector
) -> ExportedMPC:
    mpc, zero = ExportedMPC(), np.float64(0.0)
    mpc.sqp, mpc.policy, mpc.parameters = sqp, policy, parameters
    mpc.next_state, mpc.is_dynamics_row = next_state, is_dynamics_row
    mpc.saved_point, mpc.input = create_filled(policy.layout.w.size, zero), create_filled(policy.input.size, zero)
    mpc.states, mpc.inputs = create_filled(policy.state_guess.size, zero), create_filled(policy.input_guess.size, zero)
    return mpc


@entry
def initialize_mpc(mpc: ExportedMPC) -> int:
    sqp_solver.create_qp_driver(mpc.sqp)
    mpc_policy.reset_policy(mpc.policy)
    return OK


@entry
def reset_mpc(mpc: ExportedMPC, states: Vector, inputs: Vector) -> int:
    policy = mpc.policy
    if not (is_finite_vector(states) and is_finite_vector(inputs)):
        return error_codes.NOT_FINITE
    policy.flags[mpc_policy.HAS_STATE_GUESS] = states.size > 0
    for source, table in ((states, policy.state_guess), (inputs, policy.input_guess)):
        for k in range(len(table)):
            fill_vector(table[k], np.float64(0.0))
            copy_vector(source[k * table.shape[1] :][: table.shape[1]], table[k])
    mpc_policy.reset_policy(policy)
    return OK


@entry
def set_parameter(mpc: ExportedMPC, index: int, value: Vector) -> int:
    return stage_parameter(mpc.parameters, mpc.policy.layout, index, value, to_bool(False))


@entry
def set_schedule(mpc: ExportedMPC, index: int, table: Vector) -> int:
    return stage_parameter(mpc.parameters, mpc.policy.layout, index, table, to_bool(True))


@entry
def set_previous_input(mpc: ExportedMPC, previous_input: Vector) -> int:
    if not is_finite_vector(previous_input):
        return error_codes.NOT_FINITE
    mpc_policy.override_input(mpc.policy, previous_input)
    return OK


@entry
def set_mpc_iteration_limit(mpc: ExportedMPC, max_iterations: int) -> int:
    return sqp_solver.set_iteration_limit(mpc.sqp, max_iterations)


@kernel
def _compute_next_state(mpc: ExportedMPC, stage: int) -> bool:
    run_program(mpc.next_state)
    return warm_start.store_next_state(mpc.policy.layout, stage)


@kernel
def _violates_dynamics(mpc: ExportedMPC) -> bool:
    state = mpc.sqp.context.state
    return violates_dynamics(mpc.policy.layout, mpc.is_dynamics_row, max(state.eps_abs, state.eps_rel))


@kernel
def _repair_dynamics(mpc: ExportedMPC) -> bool:
    """Replace states that violate the dynamics by a simulation of the inputs. Return True if that was done."""
    layout = mpc.policy.layout
    if mpc.policy.collocation_times.size or not _violates_dynamics(mpc):
        return False
    copy_vector(layout.w, mpc.saved_point)
    for stage in range(layout.horizon):
        warm_start.load_stage(layout, stage)
        if not _compute_next_state(mpc, stage):
            copy_vector(mpc.saved_point, layout.w)
            return False
    return True


@kernel
def _solve_plan(mpc: ExportedMPC, kind: int, final_time: Vector) -> int:
    """Solve, write the plan to the result's arrays unless the model is undefined, and return the status."""
    sqp, layout = mpc.sqp, mpc.policy.layout
    outcome = sqp_solver.run_first_attempt(sqp, kind, PENALTY.initial_factor)
    if sqp_solver.is_failure(outcome) and _repair_dynamics(mpc):
        outcome = sqp_solver.minimize_objective(sqp)
    if sqp_solver.is_failure(outcome) and kind == codes.COLD:
        outcome = sqp_solver.run_restarts(sqp, outcome)
    if outcome == codes.UNDEFINED_START:
        return _NUMERICAL_ERROR
    w = sqp.context.state.table[BEST_POINT if kind == codes.COLD and outcome >= codes.INACCURATE else POINT]
    state_count, input_count = layout.state_count, mpc.input.size
    for k in range(layout.horizon + 1):
        copy_vector(w[k * layout.width :][:state_count], mpc.states[k * state_count :])
        if k < layout.horizon:
            copy_vector(w[k * layout.width + layout.augmented_count :][:input_count], mpc.inputs[k * input_count :])
    final_time[0] = np.nan if np.isnan(mpc.policy.final_time) else w[layout.augmented_count - 1]
    if outcome == codes.INFEASIBLE and _violates_dynamics(mpc):
        outcome = codes.INACCURATE
    return outcome - codes.OPTIMAL  # The outcomes are in the order of `STATUS_NAMES`.


@entry
def step_mpc(mpc: ExportedMPC, state: Vector, pointers: Int64Vector, final_time: Vector, integers: Int32Vector) -> int:
    """The last three arrays are the groups of fields of the header's result struct."""
    policy, status = mpc.policy, to_signed(_NUMERICAL_ERROR)
    error_code = commit_parameters(mpc.parameters, policy.layout)
    if error_code != OK:
        return error_code
    request, final_time[0], mpc.sqp.iteration_count = mpc_policy.start_step(policy, state), np.nan, 0
    while request != mpc_policy.DONE:
        if request == mpc_policy.SHIFT:
            warm_start.shift_stages(policy.layout)
            _compute_next_state(mpc, policy.layout.horizon - 1)
        else:
            status = _solve_plan(mpc, request, final_time)
        request = mpc_policy.resume_step(policy, mpc.inputs[: mpc.input.size * (status != _NUMERICAL_ERROR)])
    copy_vector(policy.input, mpc.input)
    for k, array in enumerate((mpc.input, mpc.states, mpc.inputs)):
        pointers[k] = 0 if k and status == _NUMERICAL_ERROR else to_signed(array.ctypes.data)
    integers[0], integers[1] = status, mpc.sqp.iteration_count
    return OK
