"""A `casadi.Opti` program as the arguments of `SQP`, and its solution by the user's own variables."""

import dataclasses
from typing import Any

from flexqp.nlp.models.symbolic import ca
from flexqp.nlp.result import SQPResult


class OptiResult(SQPResult):
    """The result of `SQP(opti)`. It is pickled as a plain `SQPResult`, because an Opti cannot be pickled."""

    __slots__ = ("_opti", "_symbols", "_values")

    def __init__(self, result: SQPResult, source: OptiSource, parameters: Any) -> None:
        super().__init__(*_get_fields(result))
        self._opti, self._symbols = source.opti, source.symbols
        self._values = ca.vertcat(result.x, parameters, result.lam_g)

    def __reduce__(self) -> Any:
        return SQPResult, _get_fields(self)

    def value(self, expression: Any) -> Any:
        """Evaluate an `expression` of the variables, parameters and duals at the solution, like `OptiSol.value`."""
        substituted = ca.substitute(ca.MX(expression), self._symbols, ca.MX(self._values))
        return self._opti.value(substituted, self._opti.initial())


def _get_fields(result: SQPResult) -> tuple[Any, ...]:
    return tuple(getattr(result, field.name) for field in dataclasses.fields(SQPResult))


class OptiSource:
    """The objective and the constraints that an Opti had at construction, with its current values."""

    def __init__(self, opti: ca.Opti) -> None:
        self.opti = opti
        self.nlp = {"x": opti.x, "p": opti.p, "f": opti.f, "g": opti.g}
        self._constraints = opti.advanced.constraints()
        self.symbols = ca.vertcat(opti.x, opti.p, opti.lam_g)
        self._bounds = ca.Function("bounds", [opti.p], [opti.lbg, opti.ubg])
        if any(opti.advanced.get_meta(symbol).domain != ca.OPTI_DOMAIN_REAL for symbol in ca.symvar(opti.x)):
            raise ValueError("opti has an integer variable, but SQP supports only continuous variables.")

    def is_outdated(self) -> bool:
        """Return True if `minimize` or `subject_to` has changed the problem since construction."""
        # The hash of an MX identifies its node. `opti.g` is a new node each time.
        old, new = [self.nlp["f"], *self._constraints], [self.opti.f, *self.opti.advanced.constraints()]
        return list(map(hash, old)) != list(map(hash, new))

    def get_arguments(self, parameters: Any = None) -> dict[str, Any]:
        """Return the arguments of `SQP.solve`. `parameters` replaces the values from `set_value`."""
        opti, initial = self.opti, self.opti.initial()
        if parameters is None:
            try:
                parameters = opti.value(self.nlp["p"]) if self.nlp["p"].numel() else ca.DM(0, 1)
            except RuntimeError as error:
                raise ValueError("A parameter of opti has no value. Call opti.set_value, or pass p.") from error
        lbg, ubg = self._bounds(parameters)
        return {"x0": opti.value(self.nlp["x"], initial), "p": parameters, "lbg": lbg, "ubg": ubg}
