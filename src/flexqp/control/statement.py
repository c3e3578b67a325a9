"""The migration of the classes that an `OCP` or a `Trajectory` pickled by release 0.1 refers to."""

from typing import Any

import numpy as np

from flexqp.control import definition
from flexqp.control.ocp import OCP
from flexqp.control.schedules import create_bounds
from flexqp.control.trajectory import RowLabel


class Row:
    def __new__(cls, name: str, entry: int, size: int, *_: Any) -> Any:
        return RowLabel(name, entry, size)


class Constraint:
    def __new__(cls, name: str, function: Any, lower: Any, upper: Any, *options: Any) -> Any:
        penalty, priority, is_terminal = options
        bounds = create_bounds((f"{name}: lower", f"{name}: upper"), lower, upper)
        weights = (np.array(weight, float) for weight in (penalty, 0.0, priority))
        return definition.Constraint(name, function, bounds, *weights, is_terminal)  # type: ignore[call-arg,arg-type]


class Statement:
    """Its fields were the arguments of `OCP`, without `n_inputs`, and the constraints."""

    def convert_to_definition(self) -> definition.OCPDefinition:
        arguments = dict(vars(self))
        constraints = arguments.pop("constraints")
        converted = OCP(n_inputs=arguments["u_min"].size, **arguments).definition
        converted.constraints.extend(constraints)
        return converted
