"""The text and HTML forms of a `Result`, and the report on an infeasible problem that all interfaces share."""

import html
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._util.text import escape_control_characters, truncate_text

if TYPE_CHECKING:
    from flexqp.result import Result

_SCREEN_HEIGHT, _SCREEN_WIDTH = 24, 100
_MIN_VARIABLES, _MAX_VARIABLES = 3, 10
_MAX_LISTED = 6  # Entries, or groups of entries, per list.
_MAX_NAME_LENGTH = 60
_MIN_GROUP_SIZE = 3  # Two similar names, such as "sector min" and "sector max", are more useful in full.

_SEPARATORS = r"\s_:,./()\[\]-"
_NAME_GENERALIZATIONS = (  # From specific to general: the part of a name that "*" replaces.
    re.compile(r"\d+"),
    re.compile(rf"(?<=[{_SEPARATORS}])[^{_SEPARATORS}]+(?=[)\]]*$)"),  # The last word.
    re.compile(rf"^[^{_SEPARATORS}]+(?=[{_SEPARATORS}]+\w)"),  # The first word.
)

_HEADLINES = {
    "optimal": "Optimal.",
    "infeasible": "Infeasible.",
    "unbounded": "Unbounded: x is feasible, and the objective improves without bound along `ray`.",
    "inaccurate": "Inaccurate: rounding error stopped progress before the tolerance. Loosen eps_abs and eps_rel.",
    "iteration_limit": "Stopped at max_iterations. x is the best point so far; raise the limit to continue.",
    "time_limit": "Stopped at time_limit. x is the best point so far; raise the limit to continue.",
    "numerical_error": "Numerical error: the linear system could not be solved. Check the data for extreme values.",
}


def group_names(names: Sequence[str]) -> dict[str, list[int]]:
    """Map patterns such as "buy T*" to the indices of their `names`. Names are generalised only if there are many."""
    patterns = list(names)
    for generalization in _NAME_GENERALIZATIONS:
        distinct = set(patterns)
        if len(distinct) <= _MAX_LISTED:
            break
        generalized = {pattern: generalization.sub("*", pattern) for pattern in distinct}
        counts = Counter(generalized.values())
        patterns = [generalized[old] if counts[generalized[old]] >= _MIN_GROUP_SIZE else old for old in patterns]
    groups: dict[str, list[int]] = {}
    for index, pattern in enumerate(patterns):
        groups.setdefault(pattern, []).append(index)
    return groups


def _format_name(name: str) -> str:
    return truncate_text(escape_control_characters(name), _MAX_NAME_LENGTH)


def format_violations(names: Sequence[str], amounts: Vector) -> list[str]:
    """Return indented lines "NAME by AMOUNT", largest first, with one line for each group of similar `names`."""
    groups = sorted(group_names(names).items(), key=lambda group: -amounts[group[1]].sum())
    lines = []
    for pattern, indices in groups[:_MAX_LISTED]:
        largest = indices[amounts[indices].argmax()]
        line = f"{_format_name(names[largest])} by {amounts[largest]:.6g}"
        if len(indices) > 1:
            total = amounts[indices].sum()
            line = f"{_format_name(pattern)} ({len(indices):,} rows) by {total:.6g} in total; largest: {line}"
        lines.append(f"  {line}")
    if remaining := [index for _, indices in groups[_MAX_LISTED:] for index in indices]:
        lines.append(f"  and {len(remaining):,} more, by {amounts[remaining].sum():.6g} in total")
    return lines


def format_constraint_list(names: Sequence[str]) -> list[str]:
    """Return indented lines that list `names` in order, with one entry for each group of similar names."""
    groups = list(group_names(names).items())
    entries = [
        _format_name(pattern) + (f" ({len(indices):,})" if len(indices) > 1 else "")
        for pattern, indices in groups[:_MAX_LISTED]
    ]
    if remaining_count := sum(len(indices) for _, indices in groups[_MAX_LISTED:]):
        entries.append(f"and {remaining_count:,} more")
    lines: list[str] = []
    for entry in entries:
        if lines and len(lines[-1]) + len(entry) + 2 <= _SCREEN_WIDTH:
            lines[-1] += f"; {entry}"
        else:
            lines.append(f"  {entry}")
    return lines


def format_infeasibility(violated_names: Sequence[str], amounts: Vector, conflicting_names: Sequence[str]) -> list[str]:
    """Return the lines of a report that starts with the constraints to relax. It fits on a screen at any size.

    Args:
        violated_names: The name of each row that the point of least violation violates.
        amounts: The violation of each of those rows.
        conflicting_names: The constraints in the certificate's support, most important first.
    """
    lines = ["Infeasible."]
    if violated_names:
        lines = ["Infeasible. To make it feasible, relax:", *format_violations(violated_names, amounts)]
    if conflicting_names:
        lines += ["These cannot all hold:", *format_constraint_list(conflicting_names)]
    return lines


def format_largest_entries(title: str, values: Vector, format_entry: Callable[[int], str]) -> list[str]:
    """Return `title` and a line for each of the largest nonzeros of `values`, or no lines if all are zero."""
    nonzero_count = int(np.count_nonzero(values))
    if not nonzero_count:
        return []
    largest = np.argsort(-np.abs(values), kind="stable")[: min(nonzero_count, _MAX_LISTED)]
    lines = [title, *(f"  {escape_control_characters(format_entry(int(index)))}" for index in largest)]
    if nonzero_count > _MAX_LISTED:
        lines.append(f"  and {nonzero_count - _MAX_LISTED:,} more")
    return lines


def get_significant_violations(result: Result) -> Vector:
    """Return the violations of the equalities, then of the inequalities, with rounding noise set to zero."""
    violations = np.concatenate([result.violation_eq, result.violation_ineq])
    residual = result.primal_residual if result.status in ("optimal", "unbounded") else 0.0
    noise = 1e-6 * min(violations.max(initial=0.0), 1.0)
    violations[violations <= max(noise, residual)] = 0.0
    return violations


def get_constraint_name(result: Result, index: int, weight: float = 0.0) -> str:
    """Name entry `index` of (equalities, inequalities, bounds). The sign of `weight` selects a bound's side."""
    equality_count, row_count = result.y_eq.size, result.y_eq.size + result.y_ineq.size
    if index < equality_count:
        return result.names.format_equality(index)
    if index < row_count:
        return result.names.format_inequality(index - equality_count)
    return result.names.format_bound(index - row_count, is_upper=weight > 0)


def _get_conflicting_names(result: Result) -> list[str]:
    """Return the names in the certificate's support: the rows and then the bounds, each by decreasing weight."""
    if result.certificate is None:
        return []
    weights = np.concatenate(result.certificate)
    support = np.flatnonzero(weights)
    is_bound = support >= weights.size - result.x.size
    support = support[np.lexsort([-abs(weights[support]), is_bound])]
    return [get_constraint_name(result, index, weights[index]) for index in support.tolist()]


def explain_result(result: Result) -> str:
    """Implement `Result.explain`."""
    if result.error is not None:
        return f"Not solved: {escape_control_characters(result.error)}"
    violations = get_significant_violations(result)
    violated_rows = np.flatnonzero(violations)
    violated_names = [get_constraint_name(result, index) for index in violated_rows.tolist()]
    totals = f"Objective {result.objective:.10g}, total violation {result.violation:.6g}."
    if result.certificate is not None:
        lines = format_infeasibility(violated_names, violations[violated_rows], _get_conflicting_names(result))
        if result.status != "infeasible":
            lines.append(_HEADLINES[result.status])
        return "\n".join([*lines, f"x keeps the bounds and violates the rows least. {totals}"])
    lines = [_HEADLINES[result.status], totals]
    if violated_names:
        lines += ["Violated at x:", *format_violations(violated_names, violations[violated_rows])]
    if (ray := result.ray) is not None:
        lines += format_largest_entries(
            "The ray moves:", ray, lambda j: f"{_format_name(result.names.format_variable(j))}: {ray[j]:+.4g}"
        )
    return "\n".join(lines)


def _explain_unless_trivial(result: Result) -> str:
    """Return the explanation, or "" if `result` is optimal with no violated soft row."""
    is_trivial = result.status == "optimal" and not get_significant_violations(result).any()
    return "" if is_trivial else explain_result(result)


def _get_summary_rows(result: Result) -> list[tuple[str, str]]:
    residuals = f"primal {result.primal_residual:.1e}, dual {result.dual_residual:.1e}, gap {result.duality_gap:.1e}"
    return [
        ("status", result.status),
        ("objective", f"{result.objective:.10g}"),
        ("violation", f"{result.violation:.3g}"),
        ("residuals", residuals),
        ("method", f"{result.method}, {result.factorizations} factorisations, {result.iterations} iterations"),
        ("time", f"{result.setup_time + result.solve_time:.3g} s"),
    ]


def _get_variable_rows(result: Result, max_count: int) -> list[tuple[str, str]]:
    values = result.x[:max_count] + 0.0  # The addition removes the sign of a negative zero.
    rows = [(_format_name(result.names.format_variable(j)), f"{value: .8g}") for j, value in enumerate(values)]
    if result.x.size > max_count:
        rows.append(("...", f" and {result.x.size - max_count:,} more"))
    return rows


def _format_table(rows: list[tuple[str, str]]) -> str:
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(f"{name:{width}}  {text}" for name, text in rows)


def format_result(result: Result, is_explanation_first: bool = False) -> str:
    """Return the summary, the first variables and any explanation of `result`, for a terminal."""
    explanation, summary_rows = _explain_unless_trivial(result), _get_summary_rows(result)
    free_lines = _SCREEN_HEIGHT - len(explanation.splitlines()) - len(summary_rows) - 3  # Two blank lines and "...".
    variable_rows = _get_variable_rows(result, min(max(free_lines, _MIN_VARIABLES), _MAX_VARIABLES))
    tables = [_format_table(summary_rows), _format_table(variable_rows)]
    return "\n\n".join(filter(None, [explanation, *tables] if is_explanation_first else [*tables, explanation]))


def format_result_html(result: Result) -> str:
    """Return the content of `format_result` for a notebook."""
    style = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {style}>{html.escape(name)}</th><td {style}>{html.escape(text)}</td></tr>"
        for name, text in _get_summary_rows(result) + _get_variable_rows(result, _MAX_VARIABLES)
    )
    explanation = _explain_unless_trivial(result)
    return f"<table>{rows}</table>" + (f"<pre>{html.escape(explanation)}</pre>" if explanation else "")
