"""Other solvers behind one interface. A constructor converts the data, so that only the solver is timed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import clarabel
import daqp
import numpy as np
import osqp
import piqp
import scipy.sparse as sp

from benchmarks.check import Solution, StackedQP
from benchmarks.options import Options


class BaselineSolver(Protocol):
    def solve(self) -> Any:
        """Set up a new solver instance and solve."""

    def get_solution(self, outcome: Any) -> Solution:
        """Convert the return value of `solve`."""


def _scatter(size: int, rows: np.ndarray, values: Any) -> np.ndarray:
    return np.bincount(rows, values, size).astype(float)


class OSQP:
    def __init__(self, qp: StackedQP, options: Options, **settings: Any) -> None:
        self.qp, self.rows = qp, np.flatnonzero(np.isfinite(qp.l) | np.isfinite(qp.u))
        self.l, self.u = qp.l[self.rows], qp.u[self.rows]
        self.data = sp.triu(qp.P, format="csc"), qp.q, qp.C[self.rows].tocsc(), self.l, self.u
        self.settings = settings | {"eps_abs": options.eps, "eps_rel": options.eps, "verbose": False}
        self.settings |= {"max_iter": 10**6, "time_limit": min(options.time_limit, 3.0)}

    def solve(self) -> Any:
        self.solver = osqp.OSQP(algebra="builtin")
        self.solver.setup(*self.data, **self.settings)
        return self.solver.solve(raise_error=False)

    def update_and_solve(self, b: np.ndarray) -> Any:
        l, u = self.l.copy(), self.u.copy()
        l[: b.size] = u[: b.size] = b
        self.solver.update(l=l, u=u)
        return self.solver.solve(raise_error=False)

    def get_solution(self, outcome: Any) -> Solution:
        return Solution(outcome.x.copy(), _scatter(self.qp.l.size, self.rows, outcome.y))


class PIQP:
    def __init__(self, qp: StackedQP, options: Options, kkt_solver: Any) -> None:
        self.qp, self.eps, self.kkt_solver = qp, options.eps, kkt_solver
        self.dense = kkt_solver == piqp.KKTSolver.dense_cholesky
        self.rows = np.flatnonzero(np.isfinite(qp.h_lower) | np.isfinite(qp.h))
        P, A, G = sp.triu(qp.P, format="csc"), qp.A, qp.G[self.rows].sorted_indices()
        if self.dense:
            P, A, G = (M.toarray(order="F") for M in (qp.P, A, G))
        self.data = P, qp.q, A, qp.b, G, qp.h_lower[self.rows], qp.h[self.rows], qp.lb, qp.ub

    def solve(self) -> Any:
        self.solver = piqp.DenseSolver() if self.dense else piqp.SparseSolver()
        settings = self.solver.settings
        settings.eps_abs = settings.eps_rel = settings.eps_duality_gap_abs = settings.eps_duality_gap_rel = self.eps
        settings.kkt_solver = self.kkt_solver
        self.solver.setup(*self.data)
        self.solver.solve()
        return self.solver.result

    def update_and_solve(self, b: np.ndarray) -> Any:
        self.solver.update(b=b)
        self.solver.solve()
        return self.solver.result

    def update_cost_and_solve(self, q: np.ndarray, h: np.ndarray) -> Any:
        self.solver.update(c=q, h_u=h[self.rows])
        self.solver.solve()
        return self.solver.result

    def get_solution(self, outcome: Any) -> Solution:
        y_ineq = _scatter(self.qp.m, self.rows, outcome.z_u - outcome.z_l)
        return Solution(outcome.x.copy(), np.r_[outcome.y, y_ineq, outcome.z_bu - outcome.z_bl])


class Clarabel:
    def __init__(self, qp: StackedQP, options: Options, refine: bool) -> None:
        equal = qp.l == qp.u
        blocks = [np.flatnonzero(rows) for rows in (equal, ~equal & np.isfinite(qp.u), ~equal & np.isfinite(qp.l))]
        self.qp, self.rows = qp, np.concatenate(blocks)
        self.signs = np.repeat([1.0, 1.0, -1.0], [block.size for block in blocks])
        A = (sp.diags(self.signs) @ qp.C[self.rows]).tocsc()
        b = np.where(self.signs > 0, qp.u[self.rows], -qp.l[self.rows])
        cones = [clarabel.ZeroConeT(blocks[0].size), clarabel.NonnegativeConeT(b.size - blocks[0].size)]
        settings = clarabel.DefaultSettings()
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = options.eps
        settings.verbose, settings.max_threads, settings.time_limit = False, 1, options.time_limit
        settings.iterative_refinement_enable = refine
        self.data = sp.triu(qp.P, format="csc"), qp.q, A, b, cones, settings

    def solve(self) -> Any:
        return clarabel.DefaultSolver(*self.data).solve()

    def get_solution(self, outcome: Any) -> Solution:
        return Solution(np.array(outcome.x), _scatter(self.qp.l.size, self.rows, self.signs * np.array(outcome.z)))


class DAQP:
    SOFT, EQUALITY = 8, 5  # Values of `sense`.
    INFEASIBLE = -1  # An exit flag.

    def __init__(self, qp: StackedQP, options: Options, **settings: Any) -> None:
        row_count = qp.p + qp.m
        # DAQP's first rows are the bounds of the variables up to the last bounded one.
        self.bound_count = np.flatnonzero(np.isfinite(qp.lb) | np.isfinite(qp.ub)).max(initial=-1) + 1
        self.rows = np.r_[row_count + np.arange(self.bound_count), np.arange(row_count)]
        self.l, self.u = np.maximum(qp.l[self.rows], -1e30), np.minimum(qp.u[self.rows], 1e30)
        self.sense = np.where(self.l == self.u, self.EQUALITY, 0).astype(np.intc)
        A = qp.C[:row_count].toarray(order="C")
        self.data = qp.P.toarray(order="C"), np.array(qp.q), A, self.u, self.l, self.sense
        self.qp, self.settings = qp, {"primal_tol": options.eps} | settings
        self.solve: Callable[[], Any] = partial(daqp.solve, *self.data, **self.settings)

    def create_model(self) -> Any:
        model = daqp.Model()
        model.settings = self.settings
        model.setup(*self.data)
        return model

    def get_solution(self, outcome: Any) -> Solution:
        x, _, _, info = outcome
        return Solution(np.array(x), _scatter(self.qp.l.size, self.rows, info["lam"]))


class WarmDAQP(DAQP):
    """DAQP's workspace interface, which keeps the factor of P and the active set. `solve` sets it up only once."""

    def __init__(self, qp: StackedQP, options: Options, **settings: Any) -> None:
        super().__init__(qp, options, **settings)
        self.model: Any = None
        self.equalities = slice(self.bound_count, self.bound_count + qp.p)
        self.solve = self._solve_initial_problem

    def _solve_initial_problem(self) -> Any:
        self.model = self.model or self.create_model()
        return self.update_and_solve(self.qp.b)

    def update_and_solve(self, b: np.ndarray) -> Any:
        self.u[self.equalities] = self.l[self.equalities] = b
        self.model.update(None, None, None, self.u, self.l)
        return self.model.solve()


class SoftDAQP(DAQP):
    """DAQP with hard bounds, and the cost penalty * v + v² / (2 inverse_weight) on the violation v of each row."""

    def __init__(self, qp: StackedQP, options: Options, penalty: float, inverse_weight: float) -> None:
        super().__init__(qp, options)
        self.sense[self.bound_count :] = self.SOFT
        rho, weights = np.full(self.rows.size, inverse_weight), np.full(self.rows.size, penalty)
        self.soft_weights = {"rho_l": rho, "rho_u": rho, "w_l": weights, "w_u": weights}
        self.solve = self._solve_with_weights

    def _solve_with_weights(self) -> Any:
        # The weights of `daqp.solve` apply to normalised rows, so they would minimise another violation.
        model = self.create_model()
        model.soft_weights(**self.soft_weights)
        return model.solve()


def _is_cheap_to_condense(M: sp.csc_matrix) -> bool:
    """Return True if M has rows, and M'M has at most 50 times the entries of M."""
    lengths = M.getnnz(axis=1)
    return lengths.size > 0 and (lengths.astype(float) ** 2).sum() <= 50 * M.nnz


def _has_stages(qp: StackedQP) -> bool:
    """Return True if every row spans few consecutive variables, as PIQP's multistage solver requires."""
    rows = sp.vstack([qp.C, qp.P + sp.eye(qp.n)], format="csr").sorted_indices()
    is_nonempty = np.diff(rows.indptr) > 0
    spans = rows.indices[rows.indptr[1:][is_nonempty] - 1] - rows.indices[rows.indptr[:-1][is_nonempty]]
    return spans.max() <= min(qp.n / 2, 300)


def generate_configurations(name: str, qp: StackedQP, options: Options) -> Iterator[tuple[str, BaselineSolver]]:
    """Yield the configurations of the solver `name` that can be its fastest on `qp`."""
    entries = qp.P.nnz + qp.C.nnz
    dense_entries = qp.n * (qp.n + qp.p + qp.m)
    dense_is_viable = dense_entries <= max(300_000, 20 * entries)
    if name == "osqp":
        yield "", OSQP(qp, options)
        if entries < 20_000:
            yield "check 5", OSQP(qp, options, check_termination=5, adaptive_rho_interval=25)
    elif name == "piqp":
        kkt = piqp.KKTSolver
        if dense_is_viable:
            yield "dense", PIQP(qp, options, kkt.dense_cholesky)
        if _has_stages(qp):
            yield "multistage", PIQP(qp, options, kkt.sparse_multistage)
        if entries < 100_000 or 2 * entries < dense_entries:
            yield "sparse", PIQP(qp, options, kkt.sparse_ldlt)
        if entries < 100_000 and _is_cheap_to_condense(qp.G):
            yield "condensed G", PIQP(qp, options, kkt.sparse_ldlt_ineq_cond)
        if entries < 100_000 and _is_cheap_to_condense(qp.A) and (not qp.m or _is_cheap_to_condense(qp.G)):
            yield "condensed", PIQP(qp, options, kkt.sparse_ldlt_cond)
    elif name == "clarabel":
        yield "", Clarabel(qp, options, refine=True)
        if entries < 20_000:
            yield "unrefined", Clarabel(qp, options, refine=False)
    elif name == "daqp" and dense_is_viable and qp.n <= 1000:
        yield "", DAQP(qp, options)
        if qp.p:
            yield "reduced", DAQP(qp, options, eq_reduction=1)
            yield "unreduced", DAQP(qp, options, eq_reduction=-1)
