import numba
import numpy as np
import pytest
import scipy.sparse as sp

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import call_at, get_address
from flexqp._jit.decorators import entry
from flexqp._jit.record import Record, erase_type
from flexqp.data.csr import add_transposed_product, create_matrix, multiply_vector


class Box(Record):
    values: Vector
    count: int


class Holder(Record):
    erased_record: Record


class Mixed(Record):
    first_flag: bool
    second_flag: bool
    weight: float
    last_flag: bool
    box: Box


@entry
def count_and_fill(box: Box, out: Vector) -> int:
    out[0] = box.values[0]
    return box.count


@numba.njit
def create_box(values):
    box = Box()
    box.values, box.count = values.copy(), 7
    return box


def test_python_reads_and_sets_fields():
    box = create_box(np.array([1.0, 2.0]))
    box.count += 1
    box.values[1] = 5.0
    assert (box.count, box.values.tolist()) == (8, [1.0, 5.0])


def test_fields_of_mixed_sizes_and_nested_records_agree_with_compiled_code():
    record = numba.njit(lambda: Mixed())()
    assert record.box is None
    record.second_flag, record.weight, record.box = True, 2, create_box(np.ones(1))
    read_fields = numba.njit(lambda r: (r.first_flag, r.second_flag, r.weight, r.last_flag, r.box.count))
    assert read_fields(record) == read_fields.py_func(record) == (False, True, 2.0, False, 7)
    assert type(record.box) is Box
    with pytest.raises(TypeError, match="box must be a Box, not Mixed"):
        record.box = record


def test_an_erased_record_is_called_by_address():
    @numba.njit
    def call_by_address(out):
        holder = Holder()
        holder.erased_record = erase_type(create_box(np.array([3.0])))
        return call_at(get_address(count_and_fill), (holder.erased_record, out)), holder

    out = np.zeros(1)
    assert call_by_address(out)[0] == 7
    assert out[0] == 3.0


def test_local_entries_of_one_name_keep_their_own_code():
    def create_constant_function(value):
        @entry
        def get_constant() -> int:
            return value

        return get_constant

    assert [create_constant_function(value)() for value in (1, 2)] == [1, 2]


def test_products_match_numpy():
    @numba.njit
    def compute_products(columns, start, column, value, x, y):
        M, Mx, Mty = create_matrix(columns, start, column, value), np.empty_like(y), np.zeros_like(x)
        multiply_vector(M, x, Mx)
        add_transposed_product(M, y, Mty)
        return Mx, Mty

    rng = np.random.default_rng(0)
    for density in (0.1, 0.9, 1.0):
        M = sp.random(30, 23, density, format="csr", random_state=rng)
        x, y = rng.standard_normal(23), rng.standard_normal(30)
        Mx, Mty = compute_products(23, M.indptr.astype(np.uint32), M.indices.astype(np.uint32), M.data, x, y)
        np.testing.assert_allclose(Mx, M @ x, atol=1e-12)
        np.testing.assert_allclose(Mty, M.T @ y, atol=1e-12)
