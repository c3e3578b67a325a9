"""Which parts of the solver an export needs. A part is left out only if no data of the exported sizes can reach it."""

from flexqp._jit.arrays import to_bool, to_signed
from flexqp._jit.decorators import entry
from flexqp.data.standard_form import StandardForm, allocate_default_vectors, copy_standard_form
from flexqp.kkt.selection import DENSE_WORK_PER_CUBE
from flexqp.kkt.system import MAX_CG_ITERATIONS
from flexqp.qp import fallback
from flexqp.qp.context import SolveContext
from flexqp.qp.method import FLEXQP, INTERIOR, METHODS
from flexqp.qp.options import SolverOptions
from flexqp.qp.workspace import PATTERN_CHANGED, create_workspace, load_problem
from flexqp.settings import Settings

_SPARSE_BACK_ENDS = ("symbolic", "simplicial", "supernodal")  # Extended precision also needs their ordering.
_CONDENSED_BACK_END = ("envelope", "condensed", "storage")
_EQUALITY_SAMPLE_COUNT = 4096  # Every count is tried for a problem with fewer rows.

SQP_METHODS = 1 << FLEXQP | 1 << INTERIOR


def check_settings(settings: Settings) -> None:
    """Raise ValueError for a setting that needs a clock, a terminal or Python."""
    if settings.time_limit is not None:
        raise ValueError(
            f"The time limit is {settings.time_limit!r}, but exported code reads no clock. "
            "Remove time_limit or deadline, and bound the time with max_iterations."
        )
    if settings.verbose:
        raise ValueError("verbose is True, but exported code prints nothing. Remove it.")
    if getattr(settings, "recorder", None) is not None:
        raise ValueError("recorder is set, but exported code cannot record its subproblems. Remove it.")


@entry
def find_reachable_methods(problem: StandardForm, options: SolverOptions) -> int:
    """Return the bit set of the methods that the driver can try for some data with the pattern of `problem`."""
    trial, row_count, methods = copy_standard_form(problem), problem.lower.size, 0
    allocate_default_vectors(trial, problem.q.size, row_count)
    workspace = create_workspace(trial, options, SolveContext())
    load_problem(workspace, trial, to_signed(PATTERN_CHANGED), to_bool(True))
    for i in range(row_count + 1):  # The choice depends on the data only through the number of equalities.
        if i % (1 + row_count // _EQUALITY_SAMPLE_COUNT) == 0:
            for method, stall_limit, _ in fallback._ATTEMPTS:
                methods |= to_signed(fallback._is_enabled(workspace, method, stall_limit)) << method
        if i < row_count:
            trial.lower[i] = trial.upper[i] = 0.0
    return methods


def _may_select_cg(order: int) -> bool:
    """A CG iteration costs more than a nanosecond for each row, and no factor of K costs more than a dense one."""
    return DENSE_WORK_PER_CUBE * order**3 > MAX_CG_ITERATIONS * order


def find_unreachable_modules(methods: int, kkt: str, max_kkt_order: int) -> tuple[str, ...]:
    """Return the prefixes of the modules whose entries cannot run with the bit set `methods` and the setting `kkt`."""
    packages = [f"{module.__package__}." for index, module in enumerate(METHODS) if not methods >> index & 1]
    back_ends = {
        "dense": _SPARSE_BACK_ENDS,
        "sparse": _CONDENSED_BACK_END,
        "cg": _SPARSE_BACK_ENDS + _CONDENSED_BACK_END,
    }
    modules = [f"flexqp.kkt.{name}" for name in back_ends.get(kkt, ())]
    if kkt != "cg" and not (kkt == "auto" and _may_select_cg(max_kkt_order)):
        modules.append("flexqp.kkt.cg")
    return (*modules, *packages)
