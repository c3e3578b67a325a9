"""OSQP's Python interface, versions 0.6 and 1.x: `from flexqp.interop import osqp`."""

from time import perf_counter
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import scipy.sparse as sp

from flexqp.data.conversion import convert_to_floats, convert_to_vector
from flexqp.interop.osqp_constants import (
    INFINITY,
    Capability,
    OSQPException,
    SolverError,
    SolverStatus,
    algebra_available,
    algebras_available,
    constant,
    default_algebra,
)
from flexqp.interop.osqp_matrices import StoredMatrix, StoredUpperTriangle
from flexqp.interop.osqp_settings import DEFAULT_SETTINGS, merge_settings, translate_settings
from flexqp.interop.tolerances import resolve_with_tolerances
from flexqp.problem import Problem
from flexqp.qp import derivatives
from flexqp.qp.inspection import get_workspace
from flexqp.qp.solver import Solver
from flexqp.result import Result, Status

__all__ = ["OSQP", "OSQPException", "SolverError", "SolverStatus", "constant", "solve"]
__all__ += ["algebra_available", "algebras_available", "default_algebra"]
__version__ = "1.1.0"  # Of the interface: programs compare it to choose the names of settings.

_STATUSES = {
    Status.optimal: (SolverStatus.OSQP_SOLVED.value, "solved"),
    Status.infeasible: (SolverStatus.OSQP_PRIMAL_INFEASIBLE.value, "primal infeasible"),
    Status.unbounded: (SolverStatus.OSQP_DUAL_INFEASIBLE.value, "dual infeasible"),
    Status.inaccurate: (SolverStatus.OSQP_UNSOLVED.value, "unsolved"),
    Status.iteration_limit: (SolverStatus.OSQP_MAX_ITER_REACHED.value, "maximum iterations reached"),
    Status.time_limit: (SolverStatus.OSQP_TIME_LIMIT_REACHED.value, "run time limit reached"),
    Status.numerical_error: (SolverStatus.OSQP_UNSOLVED.value, "unsolved"),
}
_SOLVED_INACCURATE = SolverStatus.OSQP_SOLVED_INACCURATE.value, "solved inaccurate"
_OBJECTIVE_VALUES = {Status.infeasible: INFINITY, Status.unbounded: -INFINITY}
_INACCURATE_TOLERANCE_FACTOR = 10  # OSQP's definition of "solved inaccurate".
_POLISHING_FAILED, _NOT_POLISHED, _POLISHED = -1, 0, 1
_ARGUMENT_NAMES = {"h_lower": "l", "h[": "u[", "h has": "u has", "G[": "A[", "G has": "A has", "of G": "of A"}


def _convert_error(error: ValueError) -> OSQPException:
    """Return an error of `Problem` or `Solver` with OSQP's error code and argument names."""
    message = str(error)
    if "not convex" in message:
        return OSQPException(SolverError.OSQP_NONCVX_ERROR, message)
    for flexqp_name, osqp_name in _ARGUMENT_NAMES.items():
        message = message.replace(flexqp_name, osqp_name)
    return OSQPException(SolverError.OSQP_DATA_VALIDATION_ERROR, message)


def _convert_to_dense(gradient: Any) -> Any:
    """Duplicate entries have equal gradients, which `toarray` would sum."""
    entries, dense = gradient.tocoo(), np.zeros(gradient.shape)
    dense[entries.coords] = entries.data
    return dense


class OSQP:
    """Minimise ½x'Px + q'x subject to l <= Ax <= u. The methods have the names and arguments of OSQP's."""

    capabilities = int(Capability.DIRECT_SOLVER | Capability.UPDATE_MATRICES | Capability.DERIVATIVES)

    def __init__(self, *args: Any, algebra: str | None = None, **ignored: Any) -> None:
        self.algebra = algebra or default_algebra()
        self.settings = SimpleNamespace(**DEFAULT_SETTINGS)
        self.m: int | None = None
        self.n: int | None = None
        self._solver: Solver | None = None
        self._solution: Result | None = None  # Set while the current data has the status "solved".
        self._gradient_functions: dict[str, Any] | None = None

    def __str__(self) -> str:
        return "OSQP's interface on flexqp" + ("" if self._solver else ", not set up")

    def version(self) -> str:
        return __version__

    def constant(self, which: str) -> Any:
        return constant(which)

    def has_capability(self, capability: str) -> bool:
        name = capability.removeprefix("OSQP_CAPABILITY_")
        if name not in Capability.__members__:
            raise RuntimeError(f"Unrecognized capability {capability}")
        return bool(self.capabilities & Capability[name])

    @property
    def solver_type(self) -> str:
        return "indirect" if self.settings.linsys_solver == constant("OSQP_INDIRECT_SOLVER") else "direct"

    @property
    def cg_preconditioner(self) -> str | None:
        return "diagonal" if self.settings.cg_precond == constant("OSQP_DIAGONAL_PRECONDITIONER") else None

    def _get_solver(self) -> Solver:
        if self._solver is None:
            raise OSQPException(SolverError.OSQP_WORKSPACE_NOT_INIT_ERROR, "No problem is loaded. Call setup first.")
        return self._solver

    def setup(self, P: Any = None, q: Any = None, A: Any = None, l: Any = None, u: Any = None, **settings: Any) -> None:
        """Load a problem. Only the upper triangle of `P` is read. Raise `OSQPException` for invalid data."""
        start_time, settings = perf_counter(), merge_settings(DEFAULT_SETTINGS, settings)
        solver_settings = translate_settings(settings)
        try:
            if P is None and q is None and A is None:
                raise ValueError("The problem has no variables: P, q and A are all None.")
            if A is None and (l is not None or u is not None):
                raise ValueError("l or u is given without A.")
            n = np.shape(P)[0] if P is not None else np.size(q) if q is not None else np.shape(A)[1]
            stored_P = StoredUpperTriangle("P", sp.csc_matrix((n, n)) if P is None else P)
            stored_A = StoredMatrix("A", sp.csc_matrix((0, n)) if A is None else A)
            m = stored_A.shape[0]
            q = np.zeros(n) if q is None else q
            u = np.inf if u is None and m else u
            problem = Problem(stored_P.pop_initial_matrix(), q, stored_A.pop_initial_matrix(), u, h_lower=l)
            solver = Solver(problem, **solver_settings)
        except ValueError as error:
            raise _convert_error(error) from None
        self._solver, self._P, self._A, self.m, self.n = solver, stored_P, stored_A, m, n
        self.settings = SimpleNamespace(**settings)
        self._solution = self._gradient_functions = None
        self._warm_start: tuple[Any, Any] = None, None
        self._no_certificate, self._no_ray = np.full(m, np.nan), np.full(n, np.nan)
        self._setup_time, self._update_time, self._is_first_solve = perf_counter() - start_time, 0.0, True

    def update_settings(self, **changes: Any) -> None:
        """Change settings. Raise `ValueError` for an unknown name or an invalid value."""
        settings, solver = merge_settings(vars(self.settings), changes), self._get_solver()
        solver_settings = translate_settings(settings)
        if any(getattr(solver.settings, name) != value for name, value in solver_settings.items()):
            self._solver = Solver(solver.problem, **solver_settings)  # The settings of a `Solver` are immutable.
            self._apply_warm_start(*self._warm_start)
        self.settings = SimpleNamespace(**settings)

    def update(
        self,
        q: Any = None,
        l: Any = None,
        u: Any = None,
        Px: Any = None,
        Px_idx: Any = None,
        Ax: Any = None,
        Ax_idx: Any = None,
    ) -> None:
        """Change vectors, or stored entries of P's upper triangle and of A.

        Invalid data raises `OSQPException` and leaves the problem unchanged.
        """
        start_time, solver = perf_counter(), self._get_solver()
        changes, pending = {"q": q, "h_lower": l, "h": u}, []
        try:
            for name, stored, new_values, indices in (("P", self._P, Px, Px_idx), ("G", self._A, Ax, Ax_idx)):
                if new_values is not None and len(new_values):
                    values = stored.compute_updated_values(new_values, indices)
                    changes[name] = stored.assemble_matrix(values)
                    pending.append((stored, values))
            solver.update(**changes)
        except ValueError as error:
            raise _convert_error(error) from None
        for stored, values in pending:
            stored.values = values
        self._solution = self._gradient_functions = None
        self._update_time += perf_counter() - start_time

    def warm_start(self, x: Any = None, y: Any = None) -> None:
        """Start the next solve from `x` and `y`. An omitted vector keeps its previous value."""
        self._get_solver()
        x = self._warm_start[0] if x is None else convert_to_floats("x", x).copy()
        y = self._warm_start[1] if y is None else convert_to_floats("y", y).copy()
        self._apply_warm_start(x, y)
        self._warm_start, self.settings.warm_starting = (x, y), True

    def _apply_warm_start(self, x: Any, y: Any) -> None:
        if np.any(x) or np.any(y):
            self._get_solver().warm_start(x, y_ineq=y)
        else:  # Zeros are OSQP's cold start.
            self._get_solver().warm_start()

    def solve(self, raise_error: bool | None = None) -> SimpleNamespace:
        """Return OSQP's result: `x`, `y`, `prim_inf_cert`, `dual_inf_cert` and `info`.

        On an infeasible problem `x` is the least-violation point. With `raise_error`, any status other than "solved"
        raises `OSQPException`.
        """
        solver, settings = self._get_solver(), self.settings
        if not settings.warm_starting:
            solver.warm_start()
        start_time = perf_counter()
        try:
            result, status, polish_status = self._run_solver(solver)
        except ValueError as error:
            raise _convert_error(error) from None
        is_solved = status == _STATUSES[Status.optimal]
        self._solution, self._gradient_functions = result if is_solved else None, None
        self._warm_start = result.x, result.y_ineq
        info = self._create_info(result, status, polish_status, perf_counter() - start_time)
        self._update_time, self._is_first_solve = 0.0, False
        if settings.verbose:
            print(f"flexqp: {info.status}, objective {info.obj_val:.6g}, {info.iter} iterations, {info.run_time:.2e} s")
        if raise_error and not is_solved:
            raise OSQPException(info.status_val, result.explain())
        return SimpleNamespace(
            x=result.x.copy(),
            y=result.y_ineq.copy(),
            prim_inf_cert=self._no_certificate.copy() if result.certificate is None else result.certificate.y_ineq,
            dual_inf_cert=self._no_ray.copy() if result.ray is None else result.ray,
            info=info,
        )

    def _run_solver(self, solver: Solver) -> tuple[Result, tuple[int, str], int]:
        """Return the result, OSQP's status, and the status of polishing."""
        settings, result = self.settings, solver.solve()
        if result.status == Status.optimal:
            return result, _STATUSES[result.status], _POLISHED if settings.polishing else _NOT_POLISHED
        if settings.polishing:  # `solver` has the polishing tolerance, but the user's tolerance decides the status.
            user_settings = translate_settings(vars(settings) | {"polishing": False})
            if user_settings["time_limit"] is not None:
                user_settings["time_limit"] = max(user_settings["time_limit"] - result.solve_time, 0.0)
            solver = Solver(solver.problem, **user_settings)
            result = solver.solve()
            if result.status == Status.optimal:
                return result, _STATUSES[result.status], _POLISHING_FAILED
        if result.status == Status.inaccurate:
            tolerances = (_INACCURATE_TOLERANCE_FACTOR * eps for eps in (settings.eps_abs, settings.eps_rel))
            relaxed = resolve_with_tolerances(solver, result, *tolerances)
            if relaxed.status == Status.optimal:
                relaxed.status = Status.inaccurate  # At the user's tolerances.
                return relaxed, _SOLVED_INACCURATE, _NOT_POLISHED
        return result, _STATUSES[result.status], _NOT_POLISHED

    def _create_info(
        self, result: Result, status: tuple[int, str], polish_status: int, solve_time: float
    ) -> SimpleNamespace:
        objective = _OBJECTIVE_VALUES.get(result.status, result.objective)
        setup_time = self._setup_time if self._is_first_solve else 0.0
        return SimpleNamespace(
            status=status[1],
            status_val=status[0],
            status_polish=polish_status,
            obj_val=objective,
            dual_obj_val=objective - result.duality_gap,
            prim_res=result.primal_residual,
            pri_res=result.primal_residual,
            dual_res=result.dual_residual,
            dua_res=result.dual_residual,
            duality_gap=result.duality_gap,
            rel_kkt_error=max(result.primal_residual, result.dual_residual, result.duality_gap),
            primdual_int=0.0,
            iter=result.iterations,
            rho_updates=max(result.factorizations - 1, 0),
            rho_estimate=self.settings.rho,
            setup_time=self._setup_time,
            update_time=self._update_time,
            solve_time=solve_time,
            polish_time=0.0,
            run_time=setup_time + self._update_time + solve_time,
        )

    def codegen(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("OSQP's code generation is unsupported. Use the osqp package for it.")

    def adjoint_derivative_compute(self, dx: Any = None, dy: Any = None) -> None:
        """Differentiate a loss whose gradients in x and y are `dx` and `dy`.

        Raise `ValueError` unless the current data was solved, and `OSQPException` if the adjoint solve fails.
        """
        solver, result = self._get_solver(), self._solution
        if result is None:
            raise ValueError('Derivatives require the status "solved" for the current data. Call solve first.')
        n, m = result.x.size, result.y_ineq.size
        seed, adjoint = np.zeros(2 * (n + m) + 1), np.empty(derivatives.ADJOINT_PART_COUNT * (n + m))
        seed[:n] = convert_to_vector("dx", 0.0 if dx is None else dx, n, "variable")
        seed[2 * n : 2 * n + m] = convert_to_vector("dy", 0.0 if dy is None else dy, m, "row of A")
        point = np.concatenate([result.x, result.y_bound, result.y_ineq])
        self._gradient_functions = None
        derivatives.compute_derivative(get_workspace(solver.driver), point, seed, False, 0.0, 0.0, False, adjoint)
        if np.isnan(adjoint[0]):
            reason = "dx or dy is not finite, or the KKT matrix of the active set is too ill-conditioned"
            raise OSQPException(SolverError.OSQP_LINSYS_SOLVER_INIT_ERROR, f"The adjoint solve failed: {reason}.")

        def sum_outer_products(name: str, a: Any, b: Any, c: Any, d: Any) -> Any:
            stored = self._P if name == "P" else self._A
            rows, columns = stored.row_indices, stored.column_indices
            return a[rows] * b[columns] + c[rows] * d[columns]

        self._gradient_functions = derivatives.create_gradient_functions(
            (n, 0, m), result.x, adjoint, seed[-1], sum_outer_products
        )

    def _compute_gradient(self, name: str) -> Any:
        if self._gradient_functions is None:
            raise ValueError("No adjoint is available. Call solve and then adjoint_derivative_compute.")
        return self._gradient_functions[name]()

    def adjoint_derivative_get_vec(self) -> tuple[Any, Any, Any]:
        """Return the gradients in q, l and u."""
        return self._compute_gradient("q"), self._compute_gradient("h_lower").copy(), self._compute_gradient("h").copy()

    def adjoint_derivative_get_mat(self, as_dense: bool = True, dP_as_triu: bool = True) -> tuple[Any, Any]:
        """Return the gradients in the stored entries of P and A."""
        P_values, A_values = self._compute_gradient("P"), self._compute_gradient("G")
        dP, dA = self._P.assemble_matrix(P_values).copy(), self._A.assemble_matrix(A_values).copy()
        if dP_as_triu:
            dP = sp.triu(dP, format="csc")
        if as_dense:
            return _convert_to_dense(dP), _convert_to_dense(dA)
        for matrix in (dP, dA):  # The attribute names of OSQP's own sparse type.
            matrix.x, matrix.i, matrix.p = matrix.data, matrix.indices, matrix.indptr
        return dP, dA


def solve(
    P: Any = None, q: Any = None, A: Any = None, l: Any = None, u: Any = None, **settings: Any
) -> SimpleNamespace:
    """Set up and solve in one call, as in version 0.6."""
    model = OSQP()
    model.setup(P, q, A, l, u, **settings)
    return model.solve()
