"""pandas labels: they become names, and arguments are never matched by position against them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flexqp import Names, Problem, Solver, solve_batch

ASSETS, LIMITS, BALANCES = ["A", "B", "C"], ["risk", "sector"], ["budget", "neutral"]
DATA = {
    "P": pd.DataFrame([[4.0, 1, 0], [1, 2, 0], [0, 0, 3]], ASSETS, ASSETS),
    "q": pd.Series([-8.0, 1, -9], ASSETS),
    "lb": pd.Series([-1.0, -2, -3], ASSETS),
    "ub": pd.Series([5.0, 6, 7], ASSETS),
    "G": pd.DataFrame([[1.0, 0, 2], [0, -1, 1]], LIMITS, ASSETS),
    "h": pd.Series([3.0, 2], LIMITS),
    "h_lower": pd.Series([-3.0, -2], LIMITS),
    "penalty_ineq": pd.Series([10.0, 20], LIMITS),
    "priority_ineq": pd.Series([1.0, 2], LIMITS),
    "A": pd.DataFrame([[1.0, 1, 1], [1, -1, 0]], BALANCES, ASSETS),
    "b": pd.Series([2.0, 0], BALANCES),
    "penalty_eq": pd.Series([30.0, 40], BALANCES),
    "priority_eq": pd.Series([3.0, 4], BALANCES),
}
AXES = [(name, axis) for name, value in DATA.items() for axis in range(value.ndim)]


def reverse_axis(value, axis):
    return value.take(np.arange(value.shape[axis])[::-1], axis=axis)


def assert_has_original_data(problem):
    for name, expected in DATA.items():
        assert_array_equal(getattr(problem, name), expected, err_msg=name)


def test_labels_become_names():
    problem = Problem(**DATA)
    assert_has_original_data(problem)
    assert problem.names == Names(variables=ASSETS, ineq=LIMITS, eq=BALANCES)


def test_default_indices_are_not_labels():
    problem = Problem(DATA["P"].reset_index(drop=True), pd.Series([1.0, 2, 3]), pd.DataFrame(np.ones((1, 3))), [1])
    assert problem.names == Names(variables=ASSETS)


@pytest.mark.parametrize(("name", "axis"), AXES)
def test_constructor_rejects_another_order(name, axis):
    with pytest.raises(ValueError, match=rf"(?s)(?=.*\b{name}\.(index|columns)).*another order"):
        Problem(**DATA | {name: reverse_axis(DATA[name], axis)})


@pytest.mark.parametrize(("name", "axis"), AXES)
def test_replace_aligns_by_label(name, axis):
    problem = pickle.loads(pickle.dumps(Problem(**DATA, names=Names(variables="x y z".split()))))
    replaced = problem.replace(**{name: reverse_axis(DATA[name], axis)})
    assert_has_original_data(replaced)
    assert replaced.names == problem.names


@pytest.mark.parametrize(("name", "axis"), AXES)
def test_unknown_labels_are_rejected(name, axis):
    changes = {name: DATA[name].set_axis(["typo", *DATA[name].axes[axis][1:]], axis=axis)}
    with pytest.raises(ValueError, match="the label"):
        Problem(**DATA | changes)
    with pytest.raises(ValueError, match="the label 'typo'"):
        Problem(**DATA).replace(**changes)


def test_permuted_integer_index_is_a_label():
    q = pd.Series([3.0, 1, 2])
    with pytest.raises(ValueError, match="another order"):
        Problem(pd.DataFrame(np.eye(3)), q.sort_values())
    assert_array_equal(Problem(np.eye(3), q).replace(q=q.sort_values()).q, q)


def test_names_define_the_order():
    arrays = {name: value.to_numpy() for name, value in DATA.items()}
    names, reversed_q = Names(variables=ASSETS), reverse_axis(DATA["q"], 0)
    assert_has_original_data(Problem(**arrays, names=names).replace(q=reversed_q.to_frame().T))
    with pytest.raises(ValueError, match="another order than names.variables"):
        Problem(**arrays | {"q": reversed_q}, names=names)


def test_labels_change_when_all_their_arguments_do():
    problem = Problem(DATA["P"], DATA["q"], lb=0)
    for assets in (["D", "C", "A"], ["E", "F"]):
        replaced = problem.replace(P=pd.DataFrame(np.eye(len(assets)), assets, assets), q=pd.Series(1.0, assets), lb=0)
        assert replaced.names == Names(variables=assets)


def test_duplicate_labels_cannot_be_aligned():
    q = pd.Series([1.0, 2, 3], ["A", "A", "B"])
    with pytest.raises(ValueError, match="duplicate labels"):
        Problem(np.eye(3), q).replace(q=q[::-1])


def test_solver_aligns_updates_and_warm_starts():
    solver = Solver(Problem(pd.DataFrame(np.eye(3), ASSETS, ASSETS), np.zeros(3)))
    solver.update(q=pd.Series({"C": -3.0, "B": -2.0, "A": -1.0}))
    assert_allclose(solver.solve().x, [1, 2, 3], atol=1e-7)
    with pytest.raises(ValueError, match="x.index has the label 'D'"):
        solver.warm_start(x=pd.Series({"D": 1.0, "B": 2.0, "A": 3.0}))


def test_batch_rejects_labels_in_another_order():
    assets, days = ["a", "b", "c"], ["monday", "tuesday"]
    P = pd.DataFrame(np.diag([1.0, 2.0, 4.0]), assets, assets)
    q = pd.DataFrame([[-1.0, -1.0, -1.0], [-4.0, -4.0, -4.0]], days, assets)
    ub = pd.DataFrame([[9.0, 9.0, 9.0], [3.0, 9.0, 9.0]], days, assets)
    assert_allclose(solve_batch(P, q, ub=ub).x, [[1, 0.5, 0.25], [3, 2, 1]], atol=1e-7)
    with pytest.raises(ValueError, match=r"q\.columns has its labels in another order"):
        solve_batch(P, q[assets[::-1]])
    with pytest.raises(ValueError, match=r"ub\.index has its labels in another order"):
        solve_batch(P, q, ub=ub.iloc[::-1])
