"""Random problems with known solutions, and checks that recompute optimality from the input."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

from flexqp import Problem, solve

# The solver is asked for 1e-8 in the rescaled units of `Case.build_problem`, and is checked in the original units.
RESIDUAL_TOLERANCE = 1e-7
TOLERANCES = {
    "feasibility": RESIDUAL_TOLERANCE,
    "stationarity": RESIDUAL_TOLERANCE,
    "complementarity": RESIDUAL_TOLERANCE,
    "certificate": 1e-12,
    "ray": 1e-11,
    "objective": RESIDUAL_TOLERANCE,
    "least violation": RESIDUAL_TOLERANCE,
    "x": 1e-5,  # A residual times a condition number.
    "interior x": 1e-4,  # Without strict complementarity, the error on the central path is the square root of the gap.
}


@dataclass
class Case:
    """A QP with lower <= [I; C] x <= upper and its solution, and the scale factors that `build_problem` applies."""

    status: str
    P: np.ndarray
    q: np.ndarray
    C: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    priority: np.ndarray
    x: np.ndarray
    is_unique: bool
    row_scale: np.ndarray
    column_scale: np.ndarray
    cost_scale: float
    is_sparse: bool

    def build_problem(self):
        n, d, e = self.q.size, self.column_scale, self.row_scale
        convert = sp.csc_array if self.is_sparse else np.asarray
        C, lower, upper = e[:, None] * self.C * d, e * self.lower[n:], e * self.upper[n:]
        P, q = self.cost_scale * d[:, None] * self.P * d, self.cost_scale * d * self.q
        bounds = {"lb": self.lower[:n] / d, "ub": self.upper[:n] / d}
        return Problem(convert(P), q, convert(C), upper, h_lower=lower, priority_ineq=self.priority / e, **bounds)

    def select_rows(self, indices):
        stacked_indices = np.r_[np.arange(self.q.size), self.q.size + indices]
        bounds = {"lower": self.lower[stacked_indices], "upper": self.upper[stacked_indices]}
        rows = {"C": self.C[indices], "priority": self.priority[indices], "row_scale": self.row_scale[indices]}
        return dataclasses.replace(self, **bounds, **rows)

    def translate_origin(self, origin):
        w = np.r_[origin, self.C @ origin]
        bounds = {"lower": self.lower - w, "upper": self.upper - w}
        return dataclasses.replace(self, q=self.q + self.P @ origin, x=self.x - origin, **bounds)

    def compute_objective(self, x):
        return 0.5 * x @ self.P @ x + self.q @ x

    def compute_violations(self, x):
        w = np.r_[x, self.C @ x]
        return abs(w - np.clip(w, self.lower, self.upper))


def orthogonalize_rows(matrix, ray):
    """Project the rows onto the orthogonal complement of `ray`, whose first entry must be 1."""
    matrix = matrix - np.outer(matrix @ ray, ray) / (ray @ ray)
    matrix[abs(matrix) < 1e-12] = 0.0
    matrix[:, 0] = -matrix[:, 1:] @ ray[1:]  # Cancellation in the projection leaves errors far above rounding.
    return matrix


def generate_case(seed, status=None):
    """Return a case with degenerate, dependent and zero rows, fixed variables, large multipliers and wide scales."""
    rng = np.random.default_rng(seed)
    status = status or rng.choice(["optimal", "infeasible", "unbounded"], p=[0.55, 0.3, 0.15])
    n, m = rng.integers(2, 25), rng.integers(3, 35)
    C = rng.standard_normal((m, n)) * (rng.random((m, n)) < rng.choice([0.2, 0.5, 1.0]))
    if rng.random() < 0.3:
        C[0] = rng.choice([0.0, 1.0, -2.0]) * C[1]
    root = rng.standard_normal((rng.choice([0, n // 2, n + 3, n + 3]), n))
    x = rng.standard_normal(n) * rng.choice([1.0, 1.0, 1.0, 1e3])

    # A row with a side of +1 or -1 is active at its upper or lower bound. A row with zero is inactive.
    side = rng.choice([-1.0, 0.0, 0.0, 1.0], n + m) * (rng.random(n + m) < rng.uniform(0.2, 1.0))
    is_equality = (rng.random(n + m) < 0.15) & (side != 0)
    y = side * rng.uniform(0.1, 1.0, n + m) * (rng.random(n + m) > rng.choice([0.0, 0.3]))
    y *= rng.choice([1.0, 1.0, 1.0, 1e4])
    priority, violation, is_in_conflict = rng.uniform(0.5, 2.0, m), np.zeros(n + m), np.zeros(m, bool)
    if status == "infeasible":
        # Only the last row is violated, so only its entry of the certificate reaches its priority.
        certificate = side * rng.uniform(0.05, 0.45, n + m) * (rng.random(n + m) < 0.4)
        side[-1], is_equality[-1], certificate[-1] = 1.0, False, priority[-1]
        C[-1] = -(certificate[:n] + certificate[n:-1] @ C[:-1]) / certificate[-1]
        violation[-1], y[-1] = rng.choice([1.0, 1.0, 1e-2, 1e-4]) * abs(x).max(), 0.0
        y -= certificate * rng.choice([0.0, 1.0, 1e3])
        priority[:-1][rng.random(m - 1) < rng.choice([0.0, 0.1])] = np.inf
        is_in_conflict = certificate[n:] != 0
    elif status == "unbounded":
        ray = rng.standard_normal(n) * (rng.random(n) < 0.7)
        ray[0] = 1.0
        C[side[n:] != 0], root = orthogonalize_rows(C[side[n:] != 0], ray), orthogonalize_rows(root, ray)
        side[:n][ray != 0], y[:n][ray != 0], is_equality[:n][ray != 0] = 0.0, 0.0, False
    w, P = np.r_[x, C @ x] - violation, root.T @ root
    slacks = rng.uniform(0.1, 2.0, (2, n + m)) * rng.choice([1.0, 1.0, np.inf, 1e6], (2, n + m))
    lower = w - np.where((side < 0) | is_equality, 0.0, slacks[0])
    upper = w + np.where((side > 0) | is_equality, 0.0, slacks[1])
    q = -(P @ x + y[:n] + C.T @ y[n:])
    if status == "unbounded":
        row_change = np.r_[ray, C @ ray] * (side == 0)
        lower[row_change < 0], upper[row_change > 0] = -np.inf, np.inf
        q -= ray / (ray @ ray) * rng.choice([1.0, 1e-2, 1e-4]) * max(1.0, abs(q).max())

    max_exponent = rng.choice([0.0, 0.0, 2.0, 7.0])
    priority[:-1] *= 10 ** rng.uniform(np.where(is_in_conflict, 0.0, -max_exponent), max_exponent)[:-1]
    exponents = rng.choice([0.0, 0.0, 3.0, 8.0], 3)
    scales = [10 ** rng.uniform(-bound, bound, size) for bound, size in zip(exponents, (m, n, None), strict=True)]
    scales[0][~C.any(axis=1)] = 1.0  # The solver cannot recover the scale of a zero row.
    for bound in (lower, upper):  # After scaling, a finite bound must stay below 1e20, which means infinity.
        bound[np.isfinite(bound) & (abs(bound) > 1e11)] *= np.inf
    return Case(str(status), P, q, C, lower, upper, priority, x, len(root) > n, *scales, rng.random() < 0.5)


def generate_cases(seeds, status=None):
    return {seed: generate_case(seed, status) for seed in seeds}


def compute_support(y, lower, upper):
    """Return the maximum of y'w over lower <= w <= upper. It is infinite if a multiplier has the wrong sign."""
    return y[y > 0] @ upper[y > 0] + y[y < 0] @ lower[y < 0]


def compute_relative_errors(case, result):
    """Return the errors of `result`, which has the status of `case`, under the keys of `TOLERANCES`."""
    x, rows = result.x * case.column_scale, np.vstack([np.eye(case.q.size), case.C])
    multiplier_scale = np.r_[1 / case.column_scale, case.row_scale]
    w, violations = rows @ x, case.compute_violations(x)
    primal_scale = max(1.0, (abs(rows) @ abs(case.x)).max())
    if case.status == "unbounded":
        ray = result.ray * case.column_scale
        row_change = rows @ ray
        ray_violations = np.r_[row_change[np.isfinite(case.upper)], -row_change[np.isfinite(case.lower)]]
        ray_error = np.r_[ray_violations, abs(case.P @ ray)].max() / abs(ray).max()
        return {"feasibility": violations.max() / primal_scale, "ray": ray_error if case.q @ ray < 0 else np.inf}

    objective_scale = max(1.0, abs(case.q).max(), abs(case.q) @ abs(case.x), case.x @ case.P @ case.x)
    errors = {"objective": abs(case.compute_objective(x) - case.compute_objective(case.x)) / objective_scale}
    if case.is_unique:
        name = "interior x" if result.method == "interior" else "x"
        errors[name] = abs(x - case.x).max() / max(1.0, abs(case.x).max())
    if case.status == "infeasible":
        y = np.r_[result.certificate.y_bound, result.certificate.y_ineq] * multiplier_scale
        is_separating = compute_support(y, case.lower, case.upper) < 0
        errors["certificate"] = abs(rows.T @ y).max() / abs(y).max() if is_separating else np.inf
        errors["least violation"] = abs(violations - case.compute_violations(case.x)).max() / primal_scale
        return errors

    y = np.r_[result.y_bound, result.y_ineq] * multiplier_scale / case.cost_scale
    gradient_scale = max(1.0, (abs(case.P) @ abs(case.x) + abs(case.q)).max())
    slacks = np.where(y > 0, case.upper - w, np.where(y < 0, w - case.lower, 0.0))  # Infinite for a wrong sign.
    errors["feasibility"] = violations.max() / primal_scale
    # Dependent rows admit huge multipliers. As documented, their rounding error is tolerated up to a relative 1e-6.
    residual_rounding = min(1e-14 * (abs(rows.T) @ abs(y)).max() / gradient_scale, 1e-6)
    gap_rounding = min(1e-14 * abs(y) @ abs(rows) @ abs(x) / objective_scale, 1e-6)
    errors["stationarity"] = abs(case.P @ x + case.q + rows.T @ y).max() / gradient_scale - residual_rounding
    errors["complementarity"] = abs(y) @ np.maximum(slacks, 0.0) / objective_scale - gap_rounding
    return errors


def describe_error(case, result):
    """Return what is wrong with a result for `case.build_problem()`, or an empty string."""
    if result.status != case.status:
        return f"status {result.status}, expected {case.status}"
    errors = compute_relative_errors(case, result)
    return ", ".join(f"{name} {error:.1e}" for name, error in errors.items() if not error <= TOLERANCES[name])


def find_errors(cases, **settings):
    """Solve each value of the dict `cases`, and return the descriptions of the wrong results under their keys."""
    errors = {key: describe_error(case, solve(case.build_problem(), **settings)) for key, case in cases.items()}
    return {key: description for key, description in errors.items() if description}


def stack_problem(problem):
    """Return (P, [I; A; G], lower, upper) as sparse matrices and vectors."""
    n, drop_absent = problem.n, lambda *parts: [part for part in parts if part is not None]
    C = sp.vstack([sp.eye_array(n), *map(sp.csr_array, drop_absent(problem.A, problem.G))], format="csr")
    lower = np.concatenate(drop_absent(problem.lb, problem.b, problem.h_lower))
    upper = np.concatenate(drop_absent(problem.ub, problem.b, problem.h))
    return sp.csr_array((n, n) if problem.P is None else problem.P), C, lower, upper


def assert_optimal(problem, result, tolerance=RESIDUAL_TOLERANCE):
    """Assert the optimality conditions of a problem without soft rows."""
    assert result.status == "optimal"
    (P, C, lower, upper), x, q = stack_problem(problem), result.x, problem.q
    y, w = np.r_[result.y_bound, result.y_eq, result.y_ineq], C @ x
    assert np.all(problem.lb <= x) and np.all(x <= problem.ub)
    assert abs(w - np.clip(w, lower, upper)).max() <= tolerance * max(1, abs(w).max())
    assert abs(P @ x + q + C.T @ y).max() <= tolerance * max(1, abs(P @ x).max(), abs(q).max())
    terms = np.array([x @ P @ x, q @ x, compute_support(y, lower, upper)])
    assert np.isfinite(terms).all() and abs(terms.sum()) <= tolerance * max(1, abs(terms).max())
    assert abs(result.objective - (0.5 * terms[0] + terms[1] + problem.offset)) <= 1e-9 * max(1, abs(terms).max())


def assert_certificate(problem, result):
    (_, C, lower, upper), certificate = stack_problem(problem), result.certificate
    y = np.r_[certificate.y_bound, certificate.y_eq, certificate.y_ineq]
    assert abs(y).max() == 1
    assert abs(C.T @ y).max() <= TOLERANCES["certificate"] * max(1, abs(C).max())
    assert compute_support(y, lower, upper) < 0


def assert_ray(problem, result):
    (P, C, lower, upper), ray = stack_problem(problem), result.ray
    row_change, w, tolerance = C @ ray, C @ result.x, TOLERANCES["ray"] * max(1, abs(C).max(), abs(P).max())
    assert abs(w - np.clip(w, lower, upper)).max() <= RESIDUAL_TOLERANCE * max(1, abs(w).max())
    assert np.all(row_change[np.isfinite(upper)] <= tolerance) and np.all(row_change[np.isfinite(lower)] >= -tolerance)
    assert abs(ray).max() == 1 and abs(P @ ray).max() <= tolerance and problem.q @ ray < 0


def compute_row_violations(problem, x):
    """Return the violations of the rows of A and then G."""
    _, C, lower, upper = stack_problem(problem)
    return abs(C @ x - np.clip(C @ x, lower, upper))[problem.n :]


def minimize_lexicographically(problem, costs):
    """Return the minimum of each cost vector on the minimisers of those before it, by HiGHS.

    A cost vector has an entry for each variable, and then one for the violation of each row of A and G.
    """
    (_, C, lower, upper), n = stack_problem(problem), problem.n
    C, lower, upper = C[n:], lower[n:], upper[n:]
    slack, has_upper, has_lower = sp.eye_array(C.shape[0], format="csr"), np.isfinite(upper), np.isfinite(lower)
    rows = sp.block_array([[C[has_upper], -slack[has_upper]], [-C[has_lower], -slack[has_lower]]])
    rhs, minima = np.r_[upper[has_upper], -lower[has_lower]], []
    bounds = [*zip(problem.lb, problem.ub, strict=True), *[(0, np.inf)] * C.shape[0]]
    for cost in costs:
        solution = linprog(cost, rows, rhs, bounds=bounds)
        assert solution.success, solution.message
        minima.append(solution.fun)
        rows, rhs = sp.vstack([rows, sp.csr_array(cost[None])]), np.r_[rhs, solution.fun + 1e-12 * abs(solution.fun)]
    return minima


def compute_least_violation(problem, weights=1.0):
    """Return the least weighted sum of the row violations within the variable bounds, by HiGHS."""
    cost = np.r_[np.zeros(problem.n), np.broadcast_to(weights, sum(problem.sizes[1:]))]
    return minimize_lexicographically(problem, [cost])[0]
