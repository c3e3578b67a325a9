"""Plots of a solve and of a trajectory. Each function returns a Matplotlib figure, and none opens a window."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flexqp._util.optional_imports import require_extra
from flexqp._util.text import escape_control_characters, truncate_text
from flexqp.data.conversion import convert_to_floats
from flexqp.explanation import get_constraint_name, get_significant_violations
from flexqp.problem import Problem
from flexqp.qp.history import History, solve_with_history
from flexqp.result import Result, Status

with require_extra("plot", "flexqp.plots"):
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle
    from matplotlib.ticker import MaxNLocator
    from matplotlib.transforms import ScaledTranslation

__all__ = ["convergence", "overview", "solve_with_history", "step_sizes", "trajectory", "violations"]

_MAX_BARS = 15
_MAX_LABEL_LENGTH = 40
_ROW_CATEGORY_COLORS = {"violated": "C3", "equality": "C2", "active": "C1", "slack": "C0"}
_LINE_STYLES = ("-", "--", ":", "-.")


class _Figure(Figure):
    """A figure that renders in a notebook without pyplot, which would keep a reference to it."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def _get_or_create_axes(ax: Any) -> Any:
    return _Figure((6.4, 4), layout="constrained").subplots() if ax is None else ax


def _escape_label(text: Any) -> str:
    """Escape `text` so that Matplotlib does not parse it as a formula. Line breaks are kept."""
    return "\n".join(map(escape_control_characters, str(text).split("\n"))).replace("$", r"\$")


def _get_or_compute_history(source: Problem | History, settings: dict[str, Any]) -> History:
    if not isinstance(source, History):
        return solve_with_history(source, **settings)
    if settings:
        raise TypeError(
            f"Setting {min(settings)!r} is not accepted when problem is a History. Pass it to solve_with_history()."
        )
    return source


def _add_legend_below(ax: Any) -> None:
    """Put the legend under the x label, where it cannot cover any data."""
    anchor = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)  # In inches.
    ax.legend(
        fontsize="small", ncols=3, frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=anchor
    )


def _format_round_axes(ax: Any, history: History, label: str, title: str) -> Any:
    if "interior" in history.methods:
        rounds = 1 + np.flatnonzero(np.array(history.methods) == "interior")
        ax.axvspan(rounds[0] - 0.5, rounds[-1] + 0.5, color="0.92", zorder=0, label="interior point")
    ax.set(xlabel="Round", ylabel=label, title=title, xlim=(0.5, max(len(history.methods), 1) + 0.5))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.grid(alpha=0.3)
    if ax.get_legend_handles_labels()[0]:
        _add_legend_below(ax)
    return ax.figure


def convergence(problem: Problem | History, ax: Any = None, **settings: Any) -> Figure:
    """Plot the residuals of the best point after each round, with zero drawn as 1e-16.

    A `Problem` is solved with `settings` first. `ax` selects existing axes, whose figure is then returned.
    """
    history, ax = _get_or_compute_history(problem, settings), _get_or_create_axes(ax)
    for label, values in zip(("primal residual", "dual residual", "duality gap"), history.residuals.T, strict=True):
        ax.semilogy(1 + np.arange(values.size), values.clip(1e-16), marker="o", markersize=3, label=label)
    result = history.result
    return _format_round_axes(ax, history, "Residual", f"{result.status}, after {result.factorizations} factorisations")


def step_sizes(problem: Problem | History, ax: Any = None, **settings: Any) -> Figure:
    """Plot each row's rho per round, coloured by its state in the solution. The arguments are as in `convergence`."""
    history, ax = _get_or_compute_history(problem, settings), _get_or_create_axes(ax)
    result, data, rows = history.result, history.problem.standard_form, history.rows
    multiplier_magnitudes = abs(np.r_[result.y_bound, result.y_eq, result.y_ineq])
    violated = np.r_[np.zeros(result.x.size), get_significant_violations(result)] > 0
    category_masks = violated, data.lower == data.upper, multiplier_magnitudes > 1e-7 * multiplier_magnitudes.max()
    categories = np.select([mask[rows] for mask in category_masks], range(3), 3)
    ax.set_yscale("log")
    for category, (label, color) in enumerate(_ROW_CATEGORY_COLORS.items()):
        if (rho := history.rho[:, categories == category].T).size:
            points = np.stack(np.broadcast_arrays(1.0 + np.arange(rho.shape[1]), rho), axis=-1)
            alpha = float(np.clip(4 / len(rho) ** 0.6, 0.2, 0.9))
            style: dict[str, Any] = {"color": color, "alpha": alpha, "zorder": 5 - category}
            ax.add_collection(LineCollection(list(points), linewidth=1, label=f"{label} ({len(rho)})", **style))
            ax.plot(*points[:, -1].T, ".", **style)
    return _format_round_axes(ax, history, r"$\rho$, in scaled units", "The step size of each row")


def violations(result: Result, ax: Any = None) -> Figure:
    """Plot the 15 largest violations of `result` by name. Rows in the certificate of infeasibility are red."""
    if not isinstance(result, Result):
        raise TypeError(f"violations takes a flexqp.Result, not {type(result).__name__}.")
    ax, amounts, certificate = _get_or_create_axes(ax), get_significant_violations(result), result.certificate
    is_in_certificate = np.zeros(amounts.size, bool)
    if certificate is not None:
        is_in_certificate = np.r_[certificate.y_eq, certificate.y_ineq] != 0
    rows = np.flatnonzero((amounts > 0) | is_in_certificate)
    plotted_rows = rows[np.argsort(-amounts[rows], kind="stable")[:_MAX_BARS]]
    colors = ["C3" if is_in_certificate[i] else "C0" for i in plotted_rows]
    bar_labels = [f"{amounts[i]:.3g}" if amounts[i] else "holds, but in the conflict" for i in plotted_rows]
    names = [truncate_text(get_constraint_name(result, int(i)), _MAX_LABEL_LENGTH) for i in plotted_rows]
    bars = ax.barh(range(plotted_rows.size), amounts[plotted_rows], color=colors or "C0")
    ax.bar_label(bars, bar_labels, padding=3)
    ax.set_yticks(range(plotted_rows.size), list(map(_escape_label, names)))
    title = f"{np.count_nonzero(amounts):,} of {amounts.size:,} rows violated"
    ax.set(xlabel="Violation", title=title + (", in conflict" if result.status == Status.infeasible else ""))
    ax.set(xlim=(0, 1.2 * amounts.max(initial=0.0) or 1.0), ylim=(max(plotted_rows.size, 3) - 0.4, -0.6))
    return ax.figure


def overview(problem: Problem | History, **settings: Any) -> Figure:
    """Plot `convergence`, `step_sizes` and `violations` of one solve, side by side."""
    history, figure = _get_or_compute_history(problem, settings), _Figure((14, 4.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    convergence(history, left)
    step_sizes(history, middle)
    violations(history.result, right)
    return figure


def _convert_runs(name: str, value: Any) -> dict[str, Any]:
    """Return a two-dimensional array for each label. A single array has the label ""."""
    runs = {_escape_label(label): run for label, run in value.items()} if isinstance(value, Mapping) else {"": value}
    runs = {label: convert_to_floats(name, run) for label, run in runs.items()}
    if not runs or any(run.ndim not in (1, 2) or not run.size for run in runs.values()):
        raise ValueError(f"{name} must be an array with a row for each step, or a dict of such arrays.")
    return {label: run.reshape(len(run), -1) for label, run in runs.items()}


def _plot_time_series(ax: Any, runs: dict[str, Any], dt: float, names: Sequence[str] | None, symbol: str) -> None:
    column_count = max(run.shape[1] for run in runs.values())
    if names is not None and len(names) != column_count:
        raise ValueError(f"There are {len(names)} names for {column_count} columns of {symbol}.")
    for run_index, (label, run) in enumerate(runs.items()):
        is_piecewise_constant = symbol == "u"  # A control is constant until the next step.
        values, style = (
            np.r_[run, run[-1:]] if is_piecewise_constant else run,
            _LINE_STYLES[run_index % len(_LINE_STYLES)],
        )
        for j, column in enumerate(values.T):
            name = None if run_index else f"{symbol}[{j}]" if names is None else _escape_label(names[j])
            drawstyle = "steps-post" if is_piecewise_constant else "default"
            ax.plot(dt * np.arange(len(column)), column, f"C{j % 10}{style}", drawstyle=drawstyle, label=name)
        if label:
            ax.plot([], [], f"k{style}", label=label)
    ax.grid(alpha=0.3)
    ax.legend(fontsize="small", ncols=1 + column_count // 8, loc="upper left", bbox_to_anchor=(1, 1))


def _plot_paths(ax: Any, runs: dict[str, Any], plane: tuple[int, int], obstacles: Any, goal: Any) -> None:
    for x, y, radius in np.reshape(obstacles, (-1, 3)):
        ax.add_patch(Circle((x, y), radius, color="0.75"))
    for run_index, (label, run) in enumerate(runs.items()):
        if len(plane) != 2 or not all(0 <= j < run.shape[1] for j in plane):
            raise ValueError(f"plane is {plane}, but must be two of the {run.shape[1]} columns of the states.")
        ax.plot(
            *run[:, plane].T,
            _LINE_STYLES[run_index % len(_LINE_STYLES)],
            marker="o",
            markevery=[0],
            label=label or "path",
        )
    if goal is not None:
        ax.plot(*goal, "k*", markersize=12, label="goal")
    ax.set_aspect("equal", "datalim")
    _add_legend_below(ax)


def trajectory(
    states: Any,
    controls: Any = None,
    *,
    dt: float = 1.0,
    state_names: Sequence[str] | None = None,
    control_names: Sequence[str] | None = None,
    plane: tuple[int, int] | None = None,
    obstacles: Any = (),
    goal: Any = None,
    title: str = "",
) -> Figure:
    """Plot `states` and `controls` over time. Each has one row per step, or is a dict of such arrays, one per run.

    `plane` names two columns of the states, and adds their path among `obstacles`, which are circles (x, y, radius),
    towards the point `goal`. The figure's axes are the states, then the controls, then the plane.
    """
    if plane is None and (np.size(obstacles) or goal is not None):
        raise ValueError("obstacles and goal need plane, the two columns of the states that they lie in.")
    runs, panel_count = _convert_runs("states", states), 1 if controls is None else 2
    figure = _Figure((7.5 if plane is None else 12, 2.2 + 1.4 * panel_count), layout="constrained")
    grid = figure.add_gridspec(panel_count, 1 if plane is None else 2)
    ax = figure.add_subplot(grid[0, -1], ylabel="States")
    _plot_time_series(ax, runs, dt, state_names, "x")
    if controls is not None:
        ax = figure.add_subplot(grid[1, -1], sharex=ax, ylabel="Controls")
        _plot_time_series(ax, _convert_runs("controls", controls), dt, control_names, "u")
    ax.set_xlabel("Step" if dt == 1.0 else "Time")
    if plane is not None:
        _plot_paths(ax := figure.add_subplot(grid[:, 0]), runs, plane, obstacles, goal)
        x_label, y_label = (f"x[{j}]" if state_names is None else _escape_label(state_names[j]) for j in plane)
        ax.set(xlabel=x_label, ylabel=y_label)
    if title:
        figure.suptitle(_escape_label(title))
    return figure
