"""An optimal control problem as validated data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flexqp._jit.arrays import Array2D, Vector
from flexqp.control.schedules import Bounds

DYNAMICS = "dynamics"  # The name of the rows that link consecutive stages.


class Constraint(NamedTuple):
    """The penalties and the priority are scalars, or have one entry for each value of `function`."""

    name: str
    function: Callable[..., Any]
    bounds: Bounds
    penalty: Vector
    quadratic_penalty: Vector
    priority: Vector
    is_terminal: bool


@dataclass(frozen=True)
class OCPDefinition:
    dynamics: Callable[..., Any]
    stage_cost: Callable[..., Any] | None
    terminal_cost: Callable[..., Any] | None
    initial_cost: Callable[..., Any] | None
    state_count: int
    input_count: int
    horizon: int
    dt: float | None
    substeps: int
    integrator: str
    input_bounds: Bounds
    rate_bounds: Bounds
    state_bounds: Bounds
    final_time_bounds: tuple[float, float] | None
    is_start_free: Vector  # A mask over the state.
    parameters: dict[str, Vector]  # The defaults, in their declared shapes.
    constraints: list[Constraint] = field(default_factory=list)

    def get_parameter_schedules(self) -> dict[str, Array2D]:
        return {name: value.reshape(1, -1) for name, value in self.parameters.items()}
