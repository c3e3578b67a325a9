"""The refusal of a model that only CasADi can evaluate."""

from collections.abc import Iterable, Sequence

from flexqp.nlp.models.base import Evaluator
from flexqp.nlp.models.sx_interpreter import OPERATION_NAMES, Program
from flexqp.nlp.models.symbolic import ca

_OPERATION_NAMES = {value: name[3:] for name, value in vars(ca).items() if name.startswith("OP_")}
_HARMLESS_OPERATIONS = frozenset(OPERATION_NAMES).union(  # The matrix operations among them also work on SX symbols.
    "INPUT OUTPUT CONSTPOW SQ TWICE CALL MTIMES TRANSPOSE DOT BILIN RANK1 HORZCAT VERTCAT DIAGCAT HORZSPLIT VERTSPLIT "
    "DIAGSPLIT RESHAPE GETNONZEROS SETNONZEROS ADDNONZEROS PROJECT SPARSITY_CAST NORMF NORM1 NORM2 NORMINF MMIN MMAX "
    "HORZREPMAT HORZREPSUM".split()
)


def _find_unsupported_operations(function: ca.Function) -> set[str]:
    if not (function.is_a("SXFunction") or function.is_a("MXFunction")):
        return {f"{function.name()} ({function.class_name()})"}
    names = {_OPERATION_NAMES[function.instruction_id(k)] for k in range(function.n_instructions())}
    operations = {name.lower() for name in names - _HARMLESS_OPERATIONS}
    return operations.union(*map(_find_unsupported_operations, function.find_functions(0)))


def get_programs(evaluators: Sequence[Evaluator], functions: Iterable[ca.Function]) -> list[Program]:
    """Return the program of each evaluator. Otherwise raise ValueError, naming the cause in `functions`."""
    programs = [evaluator.program for evaluator in evaluators if evaluator.program is not None]
    if len(programs) == len(evaluators):
        return programs
    functions = list(functions)
    if operations := set[str]().union(*map(_find_unsupported_operations, functions)):
        cause = f"it uses {', '.join(sorted(operations))}"
    elif all(function.is_a("SXFunction") for function in functions):
        cause = "it has too many instructions for the interpreter, or calls a function that is not inlined"
    else:
        cause = "it accepts only MX symbols"
    raise ValueError(
        f"The model needs CasADi at run time, so it cannot be exported: {cause}. "
        "Write it with elementary operations that work on casadi.SX symbols."
    )
