"""The selection of a back end from the sparsity patterns of P and C.

All callees are entries, so only those of the selected back end are compiled.
"""

import numpy as np

from flexqp._jit.arrays import MAX_INDEX, to_signed
from flexqp._jit.calls import call_at, get_address, get_entry_point
from flexqp._jit.decorators import builder, entry, kernel
from flexqp.data.csr import Matrix
from flexqp.kkt import cg, condensed, envelope, memory_limit, simplicial, storage, supernodal, symbolic
from flexqp.kkt.kernels import estimate_total_work
from flexqp.kkt.minimum_degree import ABORTED
from flexqp.kkt.ordering import compute_ordering
from flexqp.kkt.system import CG, CONDENSED, MAX_CG_ITERATIONS, SIMPLICIAL, KKTSystem, reload_values

# The first four are the indices into `settings.KKT_KINDS`. The last two force one sparse back end, for tests.
KIND_AUTO, KIND_DENSE, KIND_SPARSE, KIND_CG, KIND_SIMPLICIAL, KIND_SUPERNODAL = range(6)

MIN_SUPERNODE_HEIGHT = 10  # With fewer entries per column, the simplicial kernel is faster than the tiled one.
DENSE_WORK_PER_CUBE = 1.0 / 128.0  # The supernodal estimate for a dense block of order n is this times n³.


@entry
def create_system(P: Matrix, C: Matrix, kind: int, max_entries: int) -> tuple[KKTSystem, int]:
    """Create a system for the sparsity patterns of P and C. Their values are not read.

    A factor with more than `max_entries` entries is never allocated. `KIND_AUTO` then uses conjugate gradients. It also
    starts with them if one factorisation costs more than their longest solve.

    Returns:
        The system and 0; or, if the factor of another `kind` is too large, an unusable system and its entry count.
    """
    if kind == KIND_CG:
        system = cg.analyze_pattern(P, C)
    else:
        max_work = MAX_CG_ITERATIONS * cg.estimate_iteration_work(P, C) if kind == KIND_AUTO else np.inf
        system = _analyze_direct_back_ends(P, C, kind, max_entries, max_work)
        if system.entry_count > max_entries:
            if kind != KIND_AUTO:
                return system, system.entry_count
            system = cg.analyze_pattern(P, C)
        elif system.factor_work > max_work:
            system = cg.analyze_pattern(P, C)
            system.reselect_address = get_address(_reselect_back_end)
            system.min_direct_work, system.max_entries = max_work, max_entries
    _initialize_back_end(system)
    return system, 0


@entry
def _reselect_back_end(system: KKTSystem, state: cg.CGSystem) -> int:
    """Replace conjugate gradients by a direct back end if its factor fits and costs less than `system.cg_work`."""
    direct = _analyze_direct_back_ends(state.P, state.C, to_signed(KIND_AUTO), system.max_entries, np.float64(np.inf))
    if direct.entry_count > system.max_entries:
        system.reselect_address = 0
    elif direct.factor_work > system.cg_work:
        system.min_direct_work = direct.factor_work
    else:
        system.back_end, system.entry_count, system.state = direct.back_end, direct.entry_count, direct.state
        system.factor_work, system.solve_work = direct.factor_work, direct.solve_work
        system.iteration_work, system.reselect_address = 0.0, 0
        _initialize_back_end(system)
        reload_values(system)
    return 0


def create_system_or_raise(P: Matrix, C: Matrix, kind: int) -> KKTSystem:
    """Call `create_system` with this machine's memory limit. Raises `FactorTooLarge` if the factor exceeds it."""
    system, rejected_entry_count = get_entry_point(create_system)(P, C, kind, memory_limit.get_max_entries())
    memory_limit.check_factor_size(rejected_entry_count)
    return system


@builder
def _analyze_direct_back_ends(P: Matrix, C: Matrix, kind: int, max_entries: int, max_work: float) -> KKTSystem:
    """Return the unallocated direct system with the least estimated work, preferring one within `max_entries`."""
    if kind != KIND_AUTO and kind != KIND_DENSE:
        return _analyze_sparse_pattern(P, C, kind, max_entries, max_work)
    condensed_system, is_near_optimal = envelope.analyze_pattern(P, C)
    if kind == KIND_DENSE:
        return condensed_system
    is_within_limit = condensed_system.entry_count <= max_entries
    if is_within_limit and is_near_optimal:
        return condensed_system
    sparse_system = _analyze_sparse_pattern(P, C, kind, max_entries, max_work)
    if is_within_limit and (
        sparse_system.entry_count > max_entries or _estimate_work(condensed_system) <= _estimate_work(sparse_system)
    ):
        return condensed_system
    return sparse_system


@builder
def _analyze_sparse_pattern(P: Matrix, C: Matrix, kind: int, max_entries: int, max_work: float) -> KKTSystem:
    """Order and analyse K, unless the ordering shows that `max_entries` or `max_work` is exceeded.

    The symbolic analysis takes time proportional to the entry count. Without it, the result has infinite work.
    """
    max_clique_size = int(min((max_work / DENSE_WORK_PER_CUBE) ** (1.0 / 3.0), MAX_INDEX))
    order, entry_count = compute_ordering(P, C, max_entries, max_clique_size)
    if entry_count > max_entries or entry_count == ABORTED:
        system = KKTSystem()
        system.entry_count, system.factor_work = entry_count, np.inf
        return system
    min_height = MAX_INDEX if kind == KIND_SIMPLICIAL else 0 if kind == KIND_SUPERNODAL else MIN_SUPERNODE_HEIGHT
    return symbolic.analyze_pattern(P, C, order, min_height)


@kernel
def _estimate_work(system: KKTSystem) -> float:
    return estimate_total_work(system.factor_work, system.solve_work)


@kernel
def _initialize_back_end(system: KKTSystem) -> None:
    """Allocate the factor, and store the addresses of the back end's functions."""
    if system.back_end == CG:
        system.reload_address = get_address(cg.reload_values)
        system.factor_address = get_address(cg.factorize)
        system.solve_address = get_address(cg.solve_system)
    elif system.back_end == CONDENSED:
        call_at(get_address(storage.allocate_factor), (system.state,))
        system.reload_address = get_address(condensed.reload_values)
        system.factor_address = get_address(condensed.factorize)
        system.solve_address = get_address(condensed.solve_system)
    else:
        call_at(get_address(symbolic.allocate_factor), (system.state,))
        system.reload_address = get_address(simplicial.reload_values)
        if system.back_end == SIMPLICIAL:
            system.factor_address = get_address(simplicial.factorize)
            system.solve_address = get_address(simplicial.solve_system)
        else:
            system.factor_address = get_address(supernodal.factorize)
            system.solve_address = get_address(supernodal.solve_system)
