"""The contract of every KKT back end, the choice among them, and the ordering."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from flexqp._jit.arrays import MAX_INDEX
from flexqp._jit.decorators import entry
from flexqp.data.csr import create_matrix
from flexqp.kkt import memory_limit, selection, system
from flexqp.kkt.memory_limit import FactorTooLarge
from flexqp.kkt.minimum_degree import WORK_ARRAY_COUNT, order_by_minimum_degree
from flexqp.kkt.ordering import compute_ordering
from flexqp.settings import KKT_KINDS

KINDS = ["auto", "dense", "sparse", "simplicial", "supernodal"]


@entry
def _create_matrix(columns, start, column, value):
    return create_matrix(columns, start, column, value)


@entry
def factorize(kkt, shift, inverse_rho):
    system.reload_values(kkt)
    return system.factorize(kkt, shift, inverse_rho)


@entry
def _solve_in_place(kkt, vector):
    system.solve_system(kkt, vector)


def compile_matrices(*matrices):
    """Return `Matrix` records that share their values with the SciPy `matrices`."""
    return [
        _create_matrix(M.shape[1], M.indptr.astype(np.uint32), M.indices.astype(np.uint32), M.data) for M in matrices
    ]


def create_system(P, C, kind):
    return selection.create_system_or_raise(P, C, getattr(selection, f"KIND_{kind.upper()}"))


def canonicalize(*matrices):
    matrices = [sp.csr_array(M, dtype=float) for M in matrices]
    for M in matrices:
        M.sum_duplicates()
    return matrices


def solve_kkt(kkt, rhs):
    vector = np.r_[rhs, 7.0]
    _solve_in_place(kkt, vector)
    assert vector[-1] == 7.0
    return vector[:-1]


def assemble_kkt(P, C, shift, inverse_rho):
    return sp.block_array([[P + sp.diags_array(shift), C.T], [C, sp.diags_array(-inverse_rho)]], format="csr")


def generate_sparse(rng, m, n, density):
    return sp.csr_array(rng.standard_normal((m, n)) * (rng.random((m, n)) < density))


def compute_gram(M):
    return M.T @ M / max(M.shape[0], 1)


def generate_diagonal(rng, n):
    return sp.csr_array(np.diag(rng.random(n) * (rng.random(n) < 0.7)))


def generate_stages(rng, states, inputs, horizon, coupled, by_stage=True):
    width = states + inputs
    P = sp.block_diag(
        [sp.coo_array(compute_gram(rng.standard_normal((width, width)))) for _ in range(horizon)], format="csr"
    )
    C = sp.kron(sp.eye(horizon), sp.eye(states, width), "csr")
    C = C + sp.kron(sp.eye(horizon, k=-1), rng.standard_normal((states, width)) / width, "csr")
    C.eliminate_zeros()
    order = np.argsort(np.arange(width * horizon) % width >= (0 if by_stage else states), kind="stable")
    return (P if coupled else generate_diagonal(rng, width * horizon))[order][:, order], C[:, order]


def generate_regression(rng, m, n, density):
    return generate_diagonal(rng, n + 2 * m + 3), sp.hstack(
        [sp.eye(m), generate_sparse(rng, m, n, density), -sp.eye(m), sp.csr_array((m, 3))]
    )


def create_tridiagonal(n):
    return sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))


def create_laplacian(side):
    return sp.kronsum(create_tridiagonal(side), create_tridiagonal(side))


def permute_randomly(rng, P):
    order = rng.permutation(P.shape[0])
    return sp.csr_array(P)[order][:, order]


SHAPES = {
    "one variable": lambda rng: (np.ones((1, 1)), np.zeros((0, 1))),
    "no entries": lambda rng: (np.zeros((5, 5)), np.zeros((3, 5))),
    "a zero stored in one triangle": lambda rng: (
        sp.csr_array(([0.0, 2, -1, 0, -1, 2], [1, 8, 9, 0, 8, 9], [0] * 9 + [3, 6])),
        generate_sparse(rng, 2, 10, 0.3),
    ),
    "no rows": lambda rng: (compute_gram(rng.standard_normal((9, 9))), np.zeros((0, 9))),
    "dense": lambda rng: (compute_gram(rng.standard_normal((37, 37))), rng.standard_normal((290, 37))),
    "dense P, sparse C": lambda rng: (
        compute_gram(rng.standard_normal((20, 270))),
        generate_sparse(rng, 50, 270, 0.02),
    ),
    "wide": lambda rng: (generate_diagonal(rng, 301), rng.standard_normal((9, 301))),
    "wide and sparse": lambda rng: (generate_diagonal(rng, 400), generate_sparse(rng, 41, 400, 0.05)),
    "singleton columns": lambda rng: generate_regression(rng, 70, 6, 0.9),
    "singleton columns, sparse": lambda rng: generate_regression(rng, 200, 45, 0.05),
    "stages": lambda rng: generate_stages(rng, 7, 3, 12, coupled=False),
    "coupled stages": lambda rng: generate_stages(rng, 5, 2, 12, coupled=True),
    "states before inputs": lambda rng: generate_stages(rng, 6, 3, 30, coupled=True, by_stage=False),
    "chain with dense rows": lambda rng: (create_tridiagonal(500), rng.standard_normal((3, 500))),
    "grid": lambda rng: (permute_randomly(rng, create_laplacian(22)), generate_sparse(rng, 30, 484, 0.005)),
    "scattered": lambda rng: (
        compute_gram(generate_sparse(rng, 150, 300, 0.015)),
        generate_sparse(rng, 120, 300, 0.01),
    ),
}


def generate_diagonals(rng, C, low=-1, high=1):
    return 10.0 ** rng.uniform(low, high, C.shape[1]), 10.0 ** rng.uniform(low, high, C.shape[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_solves_after_each_change_of_values(shape, kind):
    rng = np.random.default_rng(0)
    P, C = canonicalize(*SHAPES[shape](rng))
    values = P.data.copy(), C.data.copy()
    P.data[:], C.data[:] = np.nan, np.nan
    kkt = create_system(*compile_matrices(P, C), kind)
    assert kkt.factor_work > 0 and kkt.solve_work > 0
    assert not factorize(kkt, generate_diagonals(rng, C)[0] * np.nan, generate_diagonals(rng, C)[1])
    solve_kkt(kkt, np.full(sum(C.shape), np.nan))  # Neither failure may affect later solves.
    for _ in range(2):
        P.data[:], C.data[:] = values[0] * rng.random(), values[1] * rng.standard_normal(C.nnz)
        shift, inverse_rho = generate_diagonals(rng, C)
        assert factorize(kkt, shift, inverse_rho)
        for rhs in rng.standard_normal((2, sum(C.shape))):
            assert abs(assemble_kkt(P, C, shift, inverse_rho) @ solve_kkt(kkt, rhs) - rhs).max() < 1e-9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_refinement_converges_for_extreme_weights(shape, kind):
    rng = np.random.default_rng(1)
    P, C = canonicalize(*SHAPES[shape](rng))
    shift = generate_diagonals(rng, C, -5, 12)[0]
    inverse_rho = generate_diagonals(rng, C, -6, 20)[1]
    kkt = create_system(*compile_matrices(P, C), kind)
    K = assemble_kkt(P, C, shift, inverse_rho)
    assert factorize(kkt, shift, inverse_rho)
    rhs, x = rng.standard_normal(K.shape[0]), np.zeros(K.shape[0])
    for _ in range(4):
        x += solve_kkt(kkt, rhs - K @ x)
    assert (abs(K @ x - rhs) < 1e-12 * (abs(K) @ abs(x) + abs(rhs))).all()


@pytest.mark.parametrize("kind", ["dense", "supernodal"])
@pytest.mark.parametrize(("n", "bandwidth"), [(37, 37), (130, 60), (333, 150), (1301, 1301), (2703, 2703)])
def test_panels_of_every_size_on_an_irregular_envelope(n, bandwidth, kind):
    rng, columns = np.random.default_rng(n), np.arange(n)

    def generate_band(ends):
        starts = ends - bandwidth * np.where(rng.random(ends.size) < 0.01, 3, rng.uniform(0.9, 1, ends.size))
        return rng.standard_normal((ends.size, n)) * ((starts[:, None] <= columns) & (columns < ends[:, None])) / n

    half = generate_band(columns)
    P, C = canonicalize(half + half.T + np.eye(n), generate_band(np.sort(rng.integers(0, n, 290))))
    kkt = create_system(*compile_matrices(P, C), kind)
    shift, inverse_rho = generate_diagonals(rng, C)
    assert factorize(kkt, shift, inverse_rho)
    rhs = rng.standard_normal(sum(C.shape))
    assert abs(assemble_kkt(P, C, shift, inverse_rho) @ solve_kkt(kkt, rhs) - rhs).max() < 1e-9


@pytest.mark.parametrize("kind", KINDS)
def test_factorization_detects_convexity_on_random_patterns(kind):
    rng, outcomes = np.random.default_rng(2), []
    for trial in range(150):
        n, m = rng.integers(1, 40), rng.integers(0, 40)
        half = generate_sparse(rng, n, n, rng.choice([0.0, 0.02, 0.3]))
        P, C = canonicalize(
            half + half.T - generate_diagonal(rng, n), generate_sparse(rng, m, n, rng.choice([0.03, 0.2, 1.0]))
        )
        inverse_rho = generate_diagonals(rng, C)[1] if trial % 3 else np.full(m, system.IGNORED_ROW_REGULARIZATION)
        min_eigenvalue = np.linalg.eigvalsh((P + C.T @ sp.diags_array(1 / inverse_rho) @ C).toarray())[0]
        margin = rng.choice([-0.01, 0.01])
        shift = np.full(n, margin - min_eigenvalue)
        kkt = create_system(*compile_matrices(P, C), kind)
        outcomes.append(factorize(kkt, shift, inverse_rho))
        assert outcomes[-1] == (margin > 0)
        if outcomes[-1]:
            rhs = rng.standard_normal(n + m)
            assert abs(assemble_kkt(P, C, shift, inverse_rho) @ solve_kkt(kkt, rhs) - rhs).max() < 1e-6
    assert 50 < sum(outcomes) < 100


@pytest.mark.parametrize("kind", KINDS)
def test_a_singular_matrix_is_not_factored(kind):
    P, C = canonicalize(np.ones((2, 2)), np.zeros((1, 2)))
    assert not factorize(create_system(*compile_matrices(P, C), kind), np.zeros(2), np.ones(1))


@pytest.mark.parametrize("kind", KINDS)
def test_threads_give_the_same_bits_and_keep_their_denormals(kind):
    P, C = canonicalize(*SHAPES["scattered"](np.random.default_rng(3)))

    def factorize_and_solve(_):
        kkt = create_system(*compile_matrices(P, C), kind)
        assert factorize(kkt, *generate_diagonals(np.random.default_rng(4), C))
        solution = solve_kkt(kkt, np.ones(sum(C.shape)))
        assert np.float64(1e-300) * 1e-15 > 0
        return solution.tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(factorize_and_solve, range(8))) == {factorize_and_solve(0)}


@pytest.mark.parametrize(
    ("generate", "back_end", "max_entries"),
    [
        (lambda rng: (sp.eye(20_000), rng.standard_normal((18, 20_000))), "condensed", 5e5),
        (lambda rng: generate_regression(rng, 2000, 50, 0.1), "condensed", 3e4),
        (
            lambda rng: (compute_gram(generate_sparse(rng, 300, 300, 0.1)), generate_sparse(rng, 50, 300, 0.1)),
            "condensed",
            1.2e5,
        ),
        (lambda rng: generate_stages(rng, 12, 4, 200, coupled=True, by_stage=False), "condensed", 3e5),
        (lambda rng: (create_tridiagonal(100_000), np.ones((1, 100_000))), "simplicial", 4e5),
        (lambda rng: (permute_randomly(rng, create_tridiagonal(5000)), sp.csr_array((0, 5000))), "simplicial", 1.1e4),
        (lambda rng: (permute_randomly(rng, create_laplacian(100)), sp.csr_array((0, 10_000))), "supernodal", 3.5e5),
    ],
)
def test_automatic_choice(generate, back_end, max_entries):
    kkt = create_system(*compile_matrices(*canonicalize(*generate(np.random.default_rng(5)))), "auto")
    assert kkt.back_end == getattr(system, back_end.upper())
    assert 0 < kkt.entry_count <= max_entries


def test_kind_constants_are_the_indices_of_the_setting():
    assert [getattr(selection, f"KIND_{kind.upper()}") for kind in KKT_KINDS] == list(range(len(KKT_KINDS)))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_factor_too_large_is_rejected_with_its_size(kind, monkeypatch):
    rng = np.random.default_rng(6)
    P, C = canonicalize(compute_gram(generate_sparse(rng, 1500, 1500, 0.003)), generate_sparse(rng, 500, 1500, 0.003))
    monkeypatch.setattr(memory_limit, "get_max_entries", lambda: 100_000)
    with pytest.raises(FactorTooLarge, match=r"\d{3},\d{3} entries .* 100,000") as raised:
        create_system(*compile_matrices(P, C), kind)
    assert isinstance(raised.value, MemoryError) and isinstance(raised.value, ValueError)


def test_a_dense_factor_beyond_the_index_type_is_rejected():
    n = 100_000
    with pytest.raises(FactorTooLarge, match="GB"):
        create_system(*compile_matrices(*canonicalize(create_tridiagonal(n), np.ones((1, n)))), "dense")


def count_factor_entries(P, ordering):
    """Entries below the diagonal of the factor of a positive definite matrix, by SuperLU."""
    options = {"SymmetricMode": True}
    return splu(sp.csc_array(P), ordering, diag_pivot_thresh=0, relax=1, options=options).L.nnz - P.shape[0]


@pytest.mark.parametrize("shape", ["grid", "scattered", "coupled stages"])
def test_ordering_fills_about_as_little_as_exact_minimum_degree(shape):
    rng = np.random.default_rng(7)
    P, C = canonicalize(*SHAPES[shape](rng))
    K = abs(assemble_kkt(P, C, *generate_diagonals(rng, C))) + 1000 * sp.eye_array(sum(C.shape))
    order, estimate = compute_ordering(*compile_matrices(P, C), MAX_INDEX, MAX_INDEX)
    assert sorted(order) == list(range(K.shape[0]))
    entries = count_factor_entries(K[order][:, order], "NATURAL")
    assert entries <= 1.1 * count_factor_entries(K, "MMD_AT_PLUS_A")
    assert 0.9 * entries <= estimate <= entries  # The estimate excludes the dense rows.


def test_ordering_is_the_same_when_its_lists_must_be_compacted():
    (graph,) = canonicalize(create_laplacian(30) - 4 * sp.eye(900))
    graph.eliminate_zeros()
    orders = np.empty((2, 900), np.int32)
    for order, spare_capacity in zip(orders, (900, 100_000), strict=True):
        lists = np.r_[graph.indices, np.zeros(spare_capacity)].astype(np.int32)
        degree_offsets, work = np.zeros(900, np.int32), np.empty(WORK_ARRAY_COUNT * 901, np.int32)
        order_by_minimum_degree(900, graph.indptr.astype(np.int32), lists, degree_offsets, work, order, 900)
    assert (orders[0] == orders[1]).all()


def test_dense_rows_are_ordered_last():
    P, C = canonicalize(create_tridiagonal(3000), np.ones((4, 3000)))
    assert set(compute_ordering(*compile_matrices(P, C), MAX_INDEX, MAX_INDEX)[0][-4:]) == set(range(3000, 3004))


def test_an_edge_to_a_dense_row_counts_in_the_degree():
    """Each row has 10 dense columns and one slack variable, which must be eliminated first to avoid fill-in."""
    P, C = canonicalize(sp.eye(510), sp.hstack([np.ones((500, 10)), sp.eye(500)]))
    step = np.argsort(compute_ordering(*compile_matrices(P, C), MAX_INDEX, MAX_INDEX)[0])
    assert (step[10:510] < step[510:]).all()
