"""`SQP`, the public solver for CasADi models."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from flexqp.nlp.models.casadi_model import CasadiModel, NLPDefinition, parse_nlp
from flexqp.nlp.models.opti import OptiResult, OptiSource
from flexqp.nlp.models.symbolic import ca
from flexqp.nlp.preload import load_kernels
from flexqp.nlp.result import SQPResult
from flexqp.nlp.settings import create_settings
from flexqp.nlp.solver import SQPSolver
from flexqp.nlp.validation import convert_to_bounds, convert_to_finite_vector


class SQP:
    """Minimises f(x, p) subject to lbx <= x <= ubx and lbg <= g(x, p) <= ubg.

    `nlp` is CasADi's dict, in SX or MX, or a `casadi.Opti`. `settings` are the fields of `SQPSettings`. One solver
    serves one thread at a time, and its solves are independent.
    """

    def __init__(self, nlp: Mapping[str, Any] | ca.Opti, **settings: Any) -> None:
        self.settings = create_settings(settings)
        self._opti = OptiSource(nlp) if isinstance(nlp, ca.Opti) else None
        self._defaults: dict[str, Any] = {}
        self._set_up(self._opti.nlp if self._opti else nlp)

    def _set_up(self, nlp: Any) -> None:
        start_time = perf_counter()
        self._definition = nlp if isinstance(nlp, NLPDefinition) else parse_nlp(nlp)
        self._model = CasadiModel(self._definition.function, self.settings.hessian)
        self._solver = SQPSolver(self._model, self.settings)
        if self.settings.time_limit is not None:
            load_kernels(self.settings.hessian)
        self.setup_time = perf_counter() - start_time

    def _synchronize_with_opti(self, parameters: Any = None) -> None:
        if self._opti is None:
            return
        if self._opti.is_outdated():
            source = OptiSource(self._opti.opti)
            self._set_up(source.nlp)
            self._opti = source
        if parameters is not None:
            parameters = self._convert_parameters(parameters)
        self._defaults = self._opti.get_arguments(parameters)

    def _convert_parameters(self, value: Any) -> Any:
        value = self._definition.p.flatten_value("p", value)
        return convert_to_finite_vector("p", value, self._model.parameters.size, "parameter")

    def __getstate__(self) -> dict[str, Any]:
        self._synchronize_with_opti()
        return {"definition": self._definition, "settings": self.settings, "defaults": self._defaults}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.settings, self._opti, self._defaults = state["settings"], None, state["defaults"]
        self._set_up(state["definition"])

    def solve(
        self,
        x0: Any = None,
        lbx: Any = None,
        ubx: Any = None,
        lbg: Any = None,
        ubg: Any = None,
        p: Any = None,
        lam_x0: Any = None,
        lam_g0: Any = None,
    ) -> SQPResult:
        """Find a local minimum from the start `x0`, `lam_x0` and `lam_g0`, with the parameter values `p`.

        A scalar fills a vector. Omitted bounds are infinite and omitted starting values are zero, unless an Opti
        supplies them. Raises ValueError for an invalid argument, or if the model is not finite at or near `x0`.
        """
        self._synchronize_with_opti(p)
        start_time = perf_counter()
        model, solver, n, m = self._model, self._solver, self._model.n, self._model.m
        x_layout, g_layout = self._definition.x, self._definition.g
        x0, lbx, ubx, lam_x0, lbg, ubg, lam_g0 = (
            layout.flatten_value(name, self._defaults.get(name) if value is None else value)
            for layout, arguments in (
                (x_layout, {"x0": x0, "lbx": lbx, "ubx": ubx, "lam_x0": lam_x0}),
                (g_layout, {"lbg": lbg, "ubg": ubg, "lam_g0": lam_g0}),
            )
            for name, value in arguments.items()
        )
        solver.lower[:n], solver.upper[:n] = convert_to_bounds(("lbx", "ubx"), lbx, ubx, n, "variable")
        solver.lower[n:], solver.upper[n:] = convert_to_bounds(("lbg", "ubg"), lbg, ubg, m, "row of g")
        if p is not None or model.parameters.size:
            model.parameters[:] = self._convert_parameters(self._defaults.get("p") if p is None else p)
        solver.w[:n] = 0.0 if x0 is None else convert_to_finite_vector("x0", x0, n, "variable")
        solver.y[:n] = 0.0 if lam_x0 is None else convert_to_finite_vector("lam_x0", lam_x0, n, "variable")
        solver.y[n:] = 0.0 if lam_g0 is None else convert_to_finite_vector("lam_g0", lam_g0, m, "row of g")
        result = solver.solve(start_time)
        return OptiResult(result, self._opti, model.parameters) if self._opti else result
