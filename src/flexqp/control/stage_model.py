"""An optimal control problem as a model for SQP, by multiple shooting.

x holds the variables of each stage in turn, and g the rows, so every array is a table with one row for each stage,
followed by the part of the terminal stage. The first rows of a stage are the next state minus step(variables).
"""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Array2D, Vector
from flexqp.nlp.models.base import EvaluatorModel, Pattern
from flexqp.nlp.models.evaluation import create_evaluator
from flexqp.nlp.models.lookup_tables import create_derivative_evaluators, expand_lookup_tables
from flexqp.nlp.models.symbolic import ca, differentiate_model, get_expressions, get_transposed_pattern


class _StageFunctions(NamedTuple):
    values: ca.Function  # (variables, parameters, next state) -> (cost, rows).
    derivatives: ca.Function  # (variables, parameters, objective weight, multipliers) -> as `differentiate_model`.
    compute_constants: ca.Function | None  # As in `ExpandedModel`. Its result replaces the parameters of `derivatives`.
    jacobian_pattern: Pattern
    hessian_pattern: Pattern


def _differentiate_stage(function: ca.Function, link_count: int, hessian: str) -> _StageFunctions:
    """`function` maps (variables, parameters) to (cost, rows). The first `link_count` rows add the next state."""
    (z, p), (f, g) = get_expressions(function)
    symbol_type = type(z)
    weight, multipliers = symbol_type.sym("weight"), symbol_type.sym("multipliers", g.numel())
    next_state = symbol_type.sym("next_state", link_count)
    expanded = expand_lookup_tables(z, p, f, g)
    derivatives, hessian_pattern = differentiate_model(z, expanded.f, expanded.g, weight, multipliers, hessian)
    link = ca.horzcat(ca.DM.eye(link_count), ca.DM(link_count, g.numel() - link_count))
    derivatives[1], options = ca.vertcat(derivatives[1], link), {"cse": symbol_type is ca.SX}
    return _StageFunctions(
        ca.Function("values", [z, p, next_state], [ca.densify(f), ca.densify(g + link.T @ next_state)], options),
        ca.Function("derivatives", [z, expanded.constants, weight, multipliers], derivatives, options),
        expanded.compute_constants,
        get_transposed_pattern(derivatives[1]),
        hessian_pattern,
    )


def _tile_pattern(path: Pattern, terminal: Pattern, horizon: int, width: int) -> Pattern:
    row_lengths = np.r_[0, np.tile(np.diff(path[0]), horizon), np.diff(terminal[0])]
    columns = np.r_[(path[1] + width * np.arange(horizon)[:, None]).ravel(), terminal[1] + width * horizon]
    return np.cumsum(row_lengths).astype(np.uint32), columns.astype(np.uint32)


def split_stages(vector: Vector, horizon: int, width: int) -> tuple[Array2D, Vector]:
    """Return views of `vector`: a table with `width` entries for each stage, and the terminal stage's part."""
    return vector[: horizon * width].reshape(horizon, width), vector[horizon * width :]


def get_stage_columns(x: Vector, horizon: int, width: int, columns: slice) -> Array2D:
    """Return a view of the `columns` of the augmented state at each of the `horizon` + 1 times."""
    shape = horizon + 1, columns.stop - columns.start
    return np.ndarray(shape, float, x, x.itemsize * columns.start, (x.itemsize * width, x.itemsize))


class StageModel(EvaluatorModel):
    """`parameters` has one row for each of the `horizon` + 1 stages."""

    def __init__(self, functions: tuple[ca.Function, ca.Function], link_count: int, horizon: int, hessian: str) -> None:
        path, terminal = (
            _differentiate_stage(functions[0], link_count, hessian),
            _differentiate_stage(functions[1], 0, hessian),
        )
        width, row_count = functions[0].numel_in(0), functions[0].numel_out(1)
        jacobian_pattern = _tile_pattern(path.jacobian_pattern, terminal.jacobian_pattern, horizon, width)
        hessian_pattern = _tile_pattern(path.hessian_pattern, terminal.hessian_pattern, horizon, width)
        super().__init__(jacobian_pattern, hessian_pattern, term_count=horizon + 1)
        self.parameters = np.zeros((horizon + 1, functions[0].numel_in(1)))

        x, g = self.point[: self.n], self.point[self.n :]
        z, p = split_stages(x, horizon, width), (self.parameters[:-1], self.parameters[-1])
        next_state = get_stage_columns(x, horizon, width, slice(0, link_count))[1:], np.empty(0)
        weight = np.ndarray((horizon, 1), float, self.objective_weight, strides=(0, x.itemsize)), self.objective_weight
        multipliers = split_stages(self.multipliers, horizon, row_count)
        values = split_stages(self.objective, horizon, 1), split_stages(g, horizon, row_count)
        derivatives = [
            split_stages(self.gradient, horizon, width),
            split_stages(self.jacobian, horizon, path.jacobian_pattern[1].size),
            split_stages(self.hessian, horizon, path.hessian_pattern[1].size),
        ][: path.derivatives.n_out()]
        self.value_evaluators = [
            create_evaluator(stage.values, [z[k], p[k], next_state[k]], [output[k] for output in values])
            for k, stage in enumerate((path, terminal))
        ]
        self.derivative_evaluators = [
            evaluator
            for k, stage in enumerate((path, terminal))
            for evaluator in create_derivative_evaluators(
                stage.derivatives,
                stage.compute_constants,
                [z[k], p[k], weight[k], multipliers[k]],
                [output[k] for output in derivatives],
            )
        ]
