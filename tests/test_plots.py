import io

import numpy as np
import pytest

import flexqp
from flexqp import Names, Problem, plots
from flexqp.demos import scenes
from flexqp.families import make_infeasible, masses, random_eq_qp, svm

MARKUP_NAME = r"$\nonsense$ <b>"
INFEASIBLE = Problem(
    [[1]],
    [0],
    [[1], [-1], [1]],
    [0, -2, 9],
    priority_ineq=[2, 1, 1],
    names=Names([MARKUP_NAME], ["a", MARKUP_NAME, "c"]),
)


@pytest.mark.parametrize("method", ["auto", "interior"])
@pytest.mark.parametrize("problem", [masses(0), make_infeasible(random_eq_qp(0), 0)])
def test_recording_the_history_does_not_change_the_result(problem, method):
    history = plots.solve_with_history(problem, method=method)
    expected = flexqp.solve(problem, method=method, policy="default")
    np.testing.assert_array_equal(history.result.x, expected.x)
    assert (history.result.factorizations, history.methods[-1]) == (expected.factorizations, expected.method)
    assert history.rho.shape == (len(history.methods), history.rows.size) and (history.rho > 0).all()


def test_convergence_ends_at_the_tolerance():
    for line in plots.convergence(svm(0), eps_abs=1e-9, eps_rel=1e-9).axes[0].lines:
        assert line.get_ydata()[-1] < 1e-6 < line.get_ydata()[0]


def test_the_policy_raises_rho_on_active_rows():
    collections = plots.step_sizes(random_eq_qp(0)).axes[0].collections
    final_rho = {lines.get_label().split()[0]: [path[-1, 1] for path in lines.get_segments()] for lines in collections}
    assert (len(final_rho["equality"]), len(final_rho["active"]) + len(final_rho["slack"])) == (20, 25)
    assert np.median(final_rho["active"]) > 10 * np.median(final_rho["slack"])


def test_violations_are_labelled_by_name():
    figure = plots.violations(flexqp.solve(INFEASIBLE))
    assert [bar.get_width() for bar in figure.axes[0].patches] == pytest.approx([2, 0])
    assert [label.get_text().replace(r"\$", "$") for label in figure.axes[0].get_yticklabels()] == [MARKUP_NAME, "a"]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("plot", [plots.convergence, plots.step_sizes])
def test_the_legend_is_outside_the_axes(plot):
    figure = plot(masses(0))
    figure.draw_without_rendering()
    legend_box = figure.axes[0].get_legend().get_window_extent()
    assert 0 <= legend_box.y0 and legend_box.y1 <= figure.axes[0].xaxis.label.get_window_extent().y0


def test_the_safety_filter_demo_ends_at_its_goal():
    summary, figure = scenes.run_safety_filter()
    paths = {line.get_label(): line.get_xydata() for line in figure.axes[-1].lines}
    assert summary.startswith("filtered: reached the goal")
    assert np.linalg.norm(paths["filtered"][-1] - paths["goal"][0]) < 0.15


def test_a_solve_without_rounds_or_rows():
    plots.overview(Problem([[1]], [1]), time_limit=0).savefig(image := io.BytesIO(), format="svg")
    assert b"0 of 0 rows" in image.getvalue()


def test_trajectory():
    states, controls = np.arange(12.0).reshape(4, 3), [1, 2, 3]
    figure = plots.trajectory(
        {"one": states, MARKUP_NAME: -states}, controls, dt=0.5, plane=(0, 2), obstacles=[(1, 1, 2)]
    )
    state_axes, inputs, plane = figure.axes
    np.testing.assert_array_equal(state_axes.lines[1].get_xydata(), [[0, 1], [0.5, 4], [1, 7], [1.5, 10]])
    np.testing.assert_array_equal(inputs.lines[0].get_ydata(), [1, 2, 3, 3])
    np.testing.assert_array_equal(plane.lines[1].get_xydata(), -states[:, [0, 2]])
    assert plane.patches[0].radius == 2 and figure._repr_png_()
    for invalid_arguments in ({"plane": (0, 3)}, {"state_names": ["a"]}, {"goal": (0, 0)}, {"controls": {}}):
        with pytest.raises(ValueError, match="plane|names|controls"):
            plots.trajectory(states, **invalid_arguments)


def test_results_print_in_a_terminal_and_a_notebook():
    result = flexqp.solve(INFEASIBLE)
    assert str(result).startswith("status     infeasible") and f"{MARKUP_NAME} by 2" in str(result)
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert "and 40 more" in str(flexqp.solve(random_eq_qp(0)))
