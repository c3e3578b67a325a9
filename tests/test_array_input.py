"""`solve_qp` and `Solver.update` pass float64 arrays directly to compiled code, which must agree with `Problem`."""

import dataclasses
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from known_solutions import assert_optimal, generate_cases
from numpy.testing import assert_array_equal, assert_equal

from flexqp import Problem, Solver, solve, solve_qp
from flexqp.families import make_infeasible, masses, random_eq_qp

ARRAY_FIELDS = ("P", "q", "G", "h", "A", "b", "lb", "ub", "h_lower")
VECTOR_FIELDS = ("x", "y_eq", "y_ineq", "y_bound", "violation_eq", "violation_ineq")


def get_arrays(problem):
    return {name: getattr(problem, name) for name in ARRAY_FIELDS}


def generate_arrays(seed=0):
    """Return a feasible problem with 6 variables, 2 equalities and 4 inequalities."""
    rng = np.random.default_rng(seed)
    root, G, A = (rng.standard_normal((row_count, 6)) for row_count in (8, 4, 2))
    x, slack = rng.uniform(-1, 1, 6), rng.random(4)
    objective = {"P": root.T @ root, "q": 10 * rng.standard_normal(6)}
    rows = {"G": G, "h": G @ x + slack, "h_lower": G @ x - slack, "A": A, "b": A @ x}
    return objective | rows | {"lb": -np.ones(6), "ub": np.ones(6)}


def assert_same_result(actual, expected):
    names = [field.name for field in dataclasses.fields(expected) if not field.name.endswith("_time")]
    assert_equal(*({name: getattr(result, name) for name in names} for result in (actual, expected)))


def replace_entry(array, value):
    array = array.copy()
    array.flat[1] = value
    return array


def create_unaligned_copy(array):
    return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)


def convert_matrices(convert):
    return lambda array: convert(array) if array.ndim == 2 else array


LAYOUTS = {
    "contiguous": np.copy,
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 3, axis=-1)[..., ::3],
    "strided rows": lambda array: np.repeat(array, 2, axis=0)[::2],
    "negative strides": lambda array: np.flip(np.flip(array).copy()),
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned and read-only": create_unaligned_copy,
    "unpickled": lambda array: pickle.loads(pickle.dumps(array)),
    "column vectors": lambda array: array.reshape(len(array), -1),
    "csr_array": convert_matrices(sp.csr_array),
    "csc_matrix": convert_matrices(sp.csc_matrix),
    "coo_array": convert_matrices(sp.coo_array),
}


@pytest.mark.parametrize("settings", [{}, {"policy": "default"}, {"method": "interior", "eps_abs": 1e-9}], ids=str)
def test_a_reused_solver_gives_the_same_bits_as_a_new_one(settings):
    for case in generate_cases(range(220_000, 220_200)).values():
        arrays = get_arrays(case.build_problem())
        assert_same_result(solve_qp(**arrays, **settings), solve(Problem(**arrays), **settings))


@pytest.mark.parametrize("settings", [{}, {"policy": "default"}], ids=str)
def test_a_result_does_not_depend_on_an_earlier_problem_of_the_same_size(settings):
    rng = np.random.default_rng(0)
    for seed in range(100):
        arrays = generate_arrays(seed)
        arrays["b"] += rng.choice([0, 10])
        for name in ("P", "lb", "ub", "h_lower"):
            arrays[name] = arrays[name] if rng.random() < 0.6 else None
        arrays["G"] *= rng.random((4, 6)) < rng.choice([0.5, 1])
        assert_same_result(solve_qp(**arrays, **settings), solve(Problem(**arrays), **settings))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_memory_layout_gives_the_same_result(layout):
    arrays = generate_arrays()
    problem = Problem(**arrays)
    for names in (*([name] for name in ARRAY_FIELDS), ARRAY_FIELDS):
        converted = {name: LAYOUTS[layout](arrays[name]) for name in names}
        assert_optimal(problem, result := solve_qp(**arrays | converted))
        assert_same_result(result, solve(Problem(**arrays | converted)))
        solver = Solver(Problem(**generate_arrays(1)))
        solver.update(**arrays | converted)
        assert_optimal(problem, solver.solve())


def test_a_broadcast_vector_is_read_with_its_zero_stride():
    arrays = generate_arrays()
    broadcast = {"lb": np.broadcast_to(-1.0, 6), "ub": np.broadcast_to(1.0, 6)}
    assert_same_result(solve_qp(**arrays | broadcast), solve(Problem(**arrays)))


VALID = generate_arrays()
INVALID_CHANGES = {
    **{f"NaN in {name}": {name: replace_entry(value, np.nan)} for name, value in VALID.items()},
    **{f"inf in {name}": {name: replace_entry(VALID[name], np.inf)} for name in ("P", "q", "G", "A", "b", "lb")},
    **{f"-inf in {name}": {name: replace_entry(VALID[name], -np.inf)} for name in ("q", "b", "h", "ub")},
    **{f"{name} too long": {name: np.concatenate([value, value[:1]])} for name, value in VALID.items()},
    **{f"{name} with 3 dimensions": {name: np.stack([VALID[name]] * 2)} for name in "PGA"},
    **{f"{name} with 2 columns": {name: np.c_[VALID[name], VALID[name]]} for name in ("q", "h", "b", "lb")},
    **{f"{name} transposed": {name: VALID[name].T.copy()} for name in "GA"},
    **{f"complex {name}": {name: VALID[name] + 1j} for name in "Pq"},
    "ub too short": {"ub": np.ones(1)},
    "empty q": {"q": np.empty(0)},
    "masked ub": {"ub": np.ma.masked_array(VALID["ub"], np.arange(6) == 1)},
    "asymmetric P": {"P": replace_entry(VALID["P"], 1 + VALID["P"][0, 1])},
    "triangular P": {"P": np.triu(VALID["P"])},
    "indefinite P": {"P": VALID["P"] - 10 * np.eye(6)},
    "lb above ub": {"lb": replace_entry(VALID["lb"], 2)},
    "h_lower above h": {"h_lower": VALID["h"] + 1},
}


@pytest.mark.parametrize("layout", ["contiguous", "csr_array", "csc_matrix"])
@pytest.mark.parametrize("description", INVALID_CHANGES)
def test_invalid_data_raises_the_same_error_and_changes_nothing(description, layout):
    def convert(arrays):
        return {name: LAYOUTS[layout](value) if name in "PGA" else value for name, value in arrays.items()}

    valid, changes = convert(VALID), convert(INVALID_CHANGES[description])
    with pytest.raises(ValueError) as expected:
        solve(Problem(**valid | changes))
    with pytest.raises(ValueError) as actual:
        solve_qp(**valid | changes)
    assert str(actual.value) == str(expected.value)
    assert_same_result(solve_qp(**valid), solve(problem := Problem(**valid)))

    solver = Solver(problem)
    with pytest.raises(ValueError) as expected:
        Solver(problem.replace(**changes))
    with pytest.raises(ValueError) as actual:
        solver.update(**changes)
    assert str(actual.value) == str(expected.value)
    assert_same_result(solver.solve(), solve(problem))


@pytest.mark.parametrize("absent", [["G"], ["A"], ["b"], ["h", "h_lower"]], ids=str)
def test_an_incomplete_block_raises_the_same_error(absent):
    arrays = VALID | dict.fromkeys(absent)
    with pytest.raises(ValueError) as expected:
        Problem(**arrays)
    with pytest.raises(ValueError) as actual:
        solve_qp(**arrays)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"time_limit": 0}, "time_limit"),
        ({"time_limit": 1e6}, "optimal"),
        ({"time_limit": np.inf}, "optimal"),
        ({"max_iterations": 1}, "iteration_limit"),
    ],
    ids=str,
)
@pytest.mark.parametrize("problem", [Problem(**VALID), masses(0)], ids=["dense", "sparse"])
def test_limits_apply(problem, settings, status):
    for _ in range(2):  # The second call reuses the solver of the first.
        result = solve_qp(**get_arrays(problem), **settings)
        assert result.status == status
        assert_same_result(result, solve(problem, **settings))


def test_a_result_shares_no_memory_with_the_input_the_solver_or_another_result():
    arrays, expected = generate_arrays(), solve(Problem(**VALID))
    result = solve_qp(**arrays)  # Its fields are decoded only after the changes below.
    for value in arrays.values():
        value[:] = np.nan
    later_result = solve_qp(**generate_arrays(1))
    for name in VECTOR_FIELDS:
        getattr(later_result, name)[:] = np.nan
    assert_same_result(result, expected)
    for name in VECTOR_FIELDS:  # Nor do the fields of one result overlap.
        assert_array_equal(getattr(result, name), getattr(expected, name))
        getattr(result, name)[:] = np.nan
    assert_same_result(solve_qp(**VALID), expected)


def test_an_update_copies_its_arguments_and_keeps_the_earlier_problem():
    solver, arrays = Solver(first_problem := Problem(**VALID)), generate_arrays(1)
    solver.update(**arrays)
    second_problem = solver.problem
    for value in arrays.values():
        value[:] = np.nan
    assert_optimal(Problem(**generate_arrays(1)), solver.solve())
    solver.update(**generate_arrays(2))
    for seed, problem in enumerate([first_problem, second_problem, solver.problem]):
        assert_equal(get_arrays(problem), generate_arrays(seed))


def test_threads_do_not_share_a_pooled_solver():
    problems = [generate_arrays(seed) for seed in range(50)] * 8
    with ThreadPoolExecutor(4) as pool:
        for arrays, result in zip(problems, pool.map(lambda arrays: solve_qp(**arrays), problems), strict=True):
            assert_same_result(result, solve(Problem(**arrays)))


def record_compiled_calls(function):
    """Return the result of `function()`, and the names of the compiled functions that it called from Python."""
    names = []

    def record_call(frame, event, argument):
        if event == "c_call" and type(argument.__self__).__module__ == "_dynfunc":
            names.append(argument.__name__)

    function()  # Loads the kernels.
    gc.collect()
    sys.setprofile(record_call)
    try:
        return function(), names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("settings", [{}, {"policy": "default"}, {"method": "interior"}], ids=str)
@pytest.mark.parametrize("problem", [random_eq_qp(0, 10), masses(0)], ids=["dense", "sparse"])
def test_an_infeasible_solve_makes_as_many_compiled_calls_as_a_feasible_one(problem, settings):
    infeasible_problem = make_infeasible(problem, 0)
    feasible_problem = infeasible_problem.replace(h=infeasible_problem.h + 1e3)
    feasible_result, feasible_calls = record_compiled_calls(lambda: solve(feasible_problem, **settings))
    infeasible_result, infeasible_calls = record_compiled_calls(lambda: solve(infeasible_problem, **settings))
    assert (feasible_result.status, infeasible_result.status) == ("optimal", "infeasible")
    assert feasible_calls and infeasible_calls == feasible_calls


@pytest.mark.parametrize(("shift", "status"), [(0, "optimal"), (100, "infeasible")])
def test_solve_qp_update_and_solve_are_one_compiled_call_each(shift, status):
    arrays, solver = VALID | {"b": VALID["b"] + shift}, Solver(Problem(**VALID))
    assert len(record_compiled_calls(lambda: solver.update(**arrays))[1]) == 1
    for function in (solver.solve, lambda: solve_qp(**arrays)):
        result, calls = record_compiled_calls(function)
        assert (result.status, len(calls)) == (status, 1)
