"""The interface of a method, and the registry of methods.

A method is a module with three entries, each of which returns an int:

- `create_state(workspace)` allocates its state and passes it to `store_method_state`.
- `start(workspace, state, stall_limit)` initialises that state for `workspace.start_kind`.
- `run(workspace, state, stall_limit)` iterates until it returns one of the outcomes in `context`. It reports iterates
  to the workspace's monitor, which alone decides whether they are optimal.
"""

from flexqp._jit.calls import call_at, create_address_table
from flexqp._jit.decorators import kernel
from flexqp._jit.record import is_null
from flexqp.qp.active_set import solver as active_set
from flexqp.qp.admm import solver as admm
from flexqp.qp.context import PAUSED
from flexqp.qp.ipm import solver as ipm
from flexqp.qp.workspace import Workspace

METHODS = (admm, ipm, active_set)  # In the order of `METHOD_NAMES`.
FLEXQP, INTERIOR, ACTIVE_SET = range(len(METHODS))

_get_create_address = create_address_table([method.create_state for method in METHODS])
_get_start_address = create_address_table([method.start for method in METHODS])
_get_run_address = create_address_table([method.run for method in METHODS])


@kernel
def start_method(workspace: Workspace, method: int, stall_limit: int) -> None:
    workspace.context.method = method
    if is_null(workspace.method_states[method]):
        call_at(_get_create_address(method), (workspace,))
    call_at(_get_start_address(method), (workspace, workspace.method_states[method], stall_limit))


@kernel
def run_method(workspace: Workspace, method: int, stall_limit: int) -> int:
    """Continue the method that was started last on `workspace`, and return its outcome."""
    workspace.context.method = method
    outcome = call_at(_get_run_address(method), (workspace, workspace.method_states[method], stall_limit))
    return PAUSED if workspace.context.has_timed_out else outcome
