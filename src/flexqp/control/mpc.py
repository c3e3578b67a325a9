"""`MPC`, the receding-horizon controller."""

from time import perf_counter
from typing import Any, NamedTuple

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import get_entry_point
from flexqp.control import mpc_policy
from flexqp.control.definition import OCPDefinition
from flexqp.control.ocp import OCP
from flexqp.control.trajectory import Trajectory
from flexqp.control.transcription import create_transcription
from flexqp.data.conversion import EMPTY_VECTOR
from flexqp.nlp.context import REAL_TIME, RESUMED
from flexqp.nlp.settings import create_settings
from flexqp.nlp.solver import UndefinedStartError
from flexqp.nlp.validation import convert_to_finite_vector, convert_to_sized_vector
from flexqp.result import Status


class Action(NamedTuple):
    """`u` is finite and within its bounds. If the state or the model is NaN, it is the last plan's next input."""

    u: Vector
    status: Status
    plan: Trajectory | None  # None if no plan could be computed.


class MPC:
    """Solves an `OCP` from each new state, starting from the last plan shifted by one stage.

    With `real_time`, each step after the first takes one SQP iteration, or up to four if the constraints conflict.
    `deadline` is the time limit of a step in seconds. `settings` are those of `SQP`, and override the problem's.
    """

    def __init__(self, ocp: OCP, *, real_time: bool = False, deadline: float | None = None, **settings: Any) -> None:
        if not isinstance(ocp, OCP):
            raise TypeError(f"ocp must be a flexqp.control.OCP, not {type(ocp).__name__}.")
        if deadline is not None:
            if convert_to_finite_vector("deadline", deadline, 1, "step")[0] < 0:
                raise ValueError(f"deadline is {deadline!r}, but must be None or seconds, zero or more.")
            settings["time_limit"] = float(deadline)
        self._definition: OCPDefinition | None = ocp.definition
        self._constraint_count = len(ocp.definition.constraints)
        self._transcription = create_transcription(ocp.definition, create_settings(ocp.settings | settings))
        self._warm_kind = REAL_TIME if real_time else RESUMED
        stages = self._transcription.stages
        self._memory = mpc_policy.StepMemory(stages.horizon, stages.state_count, stages.input_count)
        self._create_policy()
        self.reset()

    def _create_policy(self) -> None:
        self._policy = self._memory.create_policy(self._transcription, self._warm_kind)
        self._start, self._resume = get_entry_point(mpc_policy.start_step), get_entry_point(mpc_policy.resume_step)

    def __getstate__(self) -> dict[str, Any]:
        """The copy is detached from the `OCP`, whose Python functions may not be picklable."""
        self._update_constraints()
        return self.__dict__ | dict.fromkeys(("_definition", "_policy", "_start", "_resume"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._create_policy()

    def _update_constraints(self) -> None:
        """Transcribe again if a constraint was added. The parameters stay, and the plan becomes the guess."""
        if self._definition is None or len(self._definition.constraints) == self._constraint_count:
            return
        old = self._transcription
        self._transcription = new = create_transcription(self._definition, old.settings)
        new.set_schedules(old.schedules)
        new.set_guess(old.states[0], old.states, old.inputs)
        self._constraint_count, self._memory.flags[mpc_policy.IS_WARM] = len(self._definition.constraints), False
        self._create_policy()

    def reset(self, s_guess: Any = None, u_guess: Any = None) -> None:
        """Discard the last plan and the last input, and start the next step from this guess. The parameters stay."""
        self._memory.set_guess(*self._transcription.convert_guess(s_guess, u_guess))
        get_entry_point(mpc_policy.reset_policy)(self._policy)

    def step(self, state: Any, **parameters: Any) -> Action:
        """Return the input to apply in `state`. A parameter keeps its value until it is passed again.

        If the problem uses input rates, `u_previous` replaces the input that the last step returned.
        """
        self._update_constraints()
        start_time, transcription = perf_counter(), self._transcription
        state = convert_to_sized_vector("state", state, transcription.stages.state_count, "state")
        if parameters:
            previous_input = transcription.pop_previous_input(parameters)
            transcription.set_parameters(parameters)
            if previous_input.size:
                get_entry_point(mpc_policy.override_input)(self._policy, previous_input)
        request, plan = self._start(self._policy, state), None
        while request != mpc_policy.DONE:
            if request == mpc_policy.SHIFT:
                transcription.shift_solution()
            else:
                try:
                    plan = transcription.solve(start_time, request)
                except UndefinedStartError:
                    plan = None
            request = self._resume(self._policy, EMPTY_VECTOR if plan is None else plan.inputs[0])
        return Action(self._memory.input.copy(), Status.numerical_error if plan is None else plan.status, plan)
