import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import flexqp
from benchmarks.check import StackedQP
from benchmarks.runners import validate_result
from flexqp.batch.arguments import BatchData
from flexqp.families import double_integrator, make_infeasible, masses, random_eq_qp

ARRAYS = ("P", "q", "G", "h", "A", "b", "lb", "ub")


def stack_arguments(problems, names=ARRAYS):
    """Return the arguments in `names` with a batch axis, and the others from the first problem."""
    arguments = {name: getattr(problems[0], name) for name in ARRAYS}
    for name in names:
        values = [getattr(problem, name) for problem in problems]
        arguments[name] = values if sp.issparse(values[0]) else None if values[0] is None else np.stack(values)
    return arguments


def split_into_duplicates(M):
    """Store each entry as two duplicates of half its value."""
    M = sp.csr_array(M)
    return sp.csr_array((M.data.repeat(2) / 2, M.indices.repeat(2), 2 * M.indptr), M.shape)


def assert_all_optimal(problems, results):
    assert [validate_result(StackedQP(p), r) for p, r in zip(problems, results, strict=True)] == [""] * len(problems)


@pytest.mark.parametrize("names", [("q",), ("h", "b"), ("P",), ("G",), ("A", "q"), ARRAYS])
def test_any_argument_may_have_the_batch_axis(names):
    sources = [random_eq_qp(seed, n=12) for seed in range(6)]
    problems = [sources[0].replace(**{name: getattr(source, name) for name in names}) for source in sources]
    results = flexqp.solve_batch(**stack_arguments(problems, names))
    assert_all_optimal(problems, results)
    assert results.x.shape == (6, 12) and list(results.status) == ["optimal"] * 6
    np.testing.assert_allclose(
        results.objective, [StackedQP(p).compute_objective(x) for p, x in zip(problems, results.x, strict=True)]
    )


@pytest.mark.parametrize("absent", [("P",), ("G", "h"), ("A", "b"), ("G", "h", "A", "b")])
@pytest.mark.parametrize("names", [("q",), ("P", "G", "h"), ARRAYS])
def test_compiled_loop_handles_absent_blocks(absent, names):
    problems = [random_eq_qp(0, n=6).replace(lb=-9.0, ub=9.0)] * 2
    arguments = stack_arguments(problems, names) | dict.fromkeys(absent)
    results = flexqp.solve_batch(**arguments)
    assert_all_optimal([flexqp.Problem(**stack_arguments(problems, ()) | dict.fromkeys(absent))] * 2, results)
    assert results.stragglers.size == 0


@pytest.mark.parametrize(
    "convert_matrix", [sp.csc_matrix, sp.csr_array, sp.lil_array, split_into_duplicates, lambda M: M.toarray()]
)
def test_matrices_of_different_patterns(convert_matrix):
    first = masses(0, k=2, T=4)
    perturbations = [sp.coo_array(([0.1], ([5 + k], [0])), first.A.shape) for k in range(5)]
    problems = [first.replace(A=convert_matrix(first.A + perturbation)) for perturbation in perturbations]
    results = flexqp.solve_batch(
        **stack_arguments(problems, ())
        | {"A": [convert_matrix(first.A + perturbation) for perturbation in perturbations]}
    )
    assert_all_optimal(problems, results)
    assert results.stragglers.size == 0


@pytest.mark.parametrize("family", [lambda seed: masses(seed, k=4), lambda seed: random_eq_qp(seed, n=20)])
def test_results_are_independent_of_threads_and_order(family):
    problems = [family(seed) for seed in range(40)]
    problems[3] = problems[3].replace(q=1e7 * np.arange(problems[3].n))
    names = ARRAYS if problems[0].G is not None else ("q", "b")
    order = np.random.default_rng(0).permutation(40)
    forward = flexqp.solve_batch(**stack_arguments(problems, names), threads=1)
    assert_all_optimal(problems, forward)
    np.testing.assert_array_equal(
        flexqp.solve_batch(**stack_arguments(problems, names), threads=3).table, forward.table
    )
    shuffled = flexqp.solve_batch(**stack_arguments([problems[k] for k in order], names))
    np.testing.assert_allclose(shuffled.x, forward.x[order], atol=1e-6)


def test_shuffled_sweep_is_warm_started():
    first, rng = double_integrator(0), np.random.default_rng(0)
    b = np.zeros((3000, first.b.size))
    b[:, :2], b[5, 0] = rng.uniform([-3, -0.3], [3, 0.3], (3000, 2)), np.nan
    b[::100, 1] = 3.0
    results = flexqp.solve_batch(**stack_arguments([first], ()) | {"b": b})
    assert list(results.errors) == [5] and list(np.flatnonzero(results.status == "infeasible")) == [
        *range(0, 3000, 100)
    ]
    assert_all_optimal([first.replace(b=row) for row in b[6:99]], [results[k] for k in range(6, 99)])
    assert np.median(results.iterations) < 0.6 * np.median(
        [flexqp.solve(first.replace(b=row)).iterations for row in b[6:99]]
    )


@pytest.mark.parametrize("policy", ["default", "fixed"])
def test_cold_starts_share_the_initial_factorization(policy):
    problems = [masses(seed, k=2, T=3) for seed in range(40)]
    results = flexqp.solve_batch(**stack_arguments(problems, ["b"]), policy=policy)
    assert_all_optimal(problems, results)
    assert results.factorizations.sum() <= sum(flexqp.solve(p, policy=policy).factorizations for p in problems) - 20


def test_row_types_may_vary_under_shared_matrices():
    first, rng = random_eq_qp(0, n=10), np.random.default_rng(0)
    lower_bounds = [
        np.choose(rng.integers(3, size=5), [first.h, first.h - 0.01, np.full(5, -np.inf)]) for _ in range(60)
    ]
    results = flexqp.solve_batch(**stack_arguments([first], ()), h_lower=lower_bounds)
    assert_all_optimal([first.replace(h_lower=lower) for lower in lower_bounds], results)


def test_invalid_problems_do_not_affect_the_others():
    problems = [make_infeasible(random_eq_qp(seed, n=8), seed) for seed in range(9)]
    problems = [
        p if k == 1 else p.replace(h=p.h + np.r_[np.zeros(4), np.full(3, 100.0)]) for k, p in enumerate(problems)
    ]
    arguments = stack_arguments(problems) | {"offset": np.zeros(9)}
    arguments["q"][2, 3] = arguments["offset"][7] = np.nan
    arguments["P"][3] *= -1
    arguments["lb"][4, 0], arguments["ub"][4, 0] = 2.0, 1.0
    arguments["P"][5, 0, 1] += 1.0
    arguments["P"][6] = arguments["G"][6] = 0.0
    arguments["h"][6] = 1.0
    results = flexqp.solve_batch(**arguments)
    invalid = "numerical_error"
    assert list(results.status) == ["optimal", "infeasible", *[invalid] * 4, "unbounded", invalid, "optimal"]
    for k, word in {2: "q[3] is NaN", 3: "not convex", 4: "above ub[0]", 5: "not symmetric", 7: "offset"}.items():
        assert word in results.errors[k] and word in results[k].explain()
    assert_all_optimal([problems[0], problems[8]], [results[0], results[-1]])
    assert np.isfinite(results.x).all()
    assert results.violation[1] == pytest.approx(flexqp.solve(problems[1]).violation)
    assert list(np.flatnonzero(results.certificate.y_ineq.any(axis=1))) == [1]
    assert list(np.flatnonzero(results.ray.any(axis=1))) == [6]
    assert "5 numerical_error" in repr(results)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(results)).x, results.x)


def test_penalties_offsets_and_maximising():
    penalties = np.array([[0.5], [1.0], [3.0]])
    results = flexqp.solve_batch(
        [[-1.0]], [2.0], [[1.0]], [0.0], penalty_ineq=penalties, offset=[1, 2, 3], maximize=True
    )
    np.testing.assert_allclose(results.x[:, 0], [1.5, 1.0, 0.0], atol=1e-6)
    np.testing.assert_allclose(results.objective, [2.875, 3.5, 3.0], atol=1e-6)


@pytest.mark.parametrize(
    "settings, status",
    [
        ({"method": "interior"}, "optimal"),
        ({"max_iterations": 1, "method": "flexqp"}, "iteration_limit"),
        ({"time_limit": 0}, "time_limit"),
    ],
)
def test_settings_apply_to_each_problem(settings, status):
    results = flexqp.solve_batch(**stack_arguments([random_eq_qp(seed, n=8) for seed in range(3)]), **settings)
    assert list(results.status) == [status] * 3
    assert "method" not in settings or set(results.method) == {settings["method"]}


def test_batch_sizes_zero_and_one():
    assert flexqp.solve_batch(np.eye(2), np.empty((0, 2))).x.shape == (0, 2)
    assert flexqp.solve_batch(np.empty((0, 2, 2)), np.ones(2)).x.shape == (0, 2)
    np.testing.assert_allclose(flexqp.solve_batch(np.eye(2), [1, 2]).x, [[-1, -2]], atol=1e-6)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"lb": np.zeros((4, 2))}, "batch axes differ"),
        ({"lb": np.zeros((3, 5))}, r"lb has shape \(3, 5\)"),
        ({"q": np.ones((3, 1, 2))}, "one leading axis"),
        ({"P": -np.eye(2)}, "not convex"),
        ({"P": np.ones((3, 4, 4))}, "P has shape"),
        ({"h": np.ones((3, 1))}, "G is missing"),
        ({"G": [sp.eye(2), sp.eye(3), sp.eye(2)], "h": 1}, r"G\[1\] has shape"),
        ({"threads": 0}, "threads"),
        ({"device": "cuda"}, "device"),
    ],
)
def test_invalid_shared_arguments_raise(changes, message):
    with pytest.raises(ValueError, match=message):
        flexqp.solve_batch(**{"P": np.eye(2), "q": np.ones((3, 2))} | changes)


@pytest.mark.parametrize("name", ["q", "h", "lb", "penalty_ineq"])
def test_column_vector_is_not_read_as_a_batch_of_scalars(name):
    arguments = {"P": np.eye(2), "q": [-5, -5], "G": np.eye(2), "h": [1, 2]}
    with pytest.raises(ValueError, match=rf"{name} has the ambiguous shape \(2, 1\)"):
        flexqp.solve_batch(**arguments | {name: [[1], [2]]})


def test_another_batch_axis_disambiguates_a_batch_of_scalars():
    results = flexqp.solve_batch(np.eye(2), np.full((2, 2), -5), np.eye(2), [[1], [2]])
    np.testing.assert_allclose(results.x, [[1, 1], [2, 2]], atol=1e-6)


@pytest.mark.parametrize(
    "changes, dtype",
    [
        ({"q": np.ones(2, np.float32), "lb": 0, "ub": 1.0}, np.float64),
        ({"lb": np.zeros((3, 2), np.float32), "ub": np.ones(2, np.float16)}, np.float16),
        ({"A": [sp.eye(2), sp.eye(2, dtype=np.float32)], "b": [1, 2]}, np.float32),
        ({"G": np.eye(2, dtype=int), "h": [np.ones(2, np.float32)] * 3}, np.float32),
    ],
)
def test_data_epsilon_is_that_of_the_least_precise_constraint_array(changes, dtype):
    assert BatchData({"P": np.eye(2)} | changes).data_epsilon == np.finfo(dtype).eps
