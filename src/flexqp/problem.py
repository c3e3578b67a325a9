"""The data of a quadratic program."""

import functools
import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp._jit.arrays import MAX_INDEX, Vector
from flexqp._jit.calls import get_entry_point
from flexqp.data import errors, stacking, standard_form
from flexqp.data.conversion import (
    CSR,
    DENSE,
    EMPTY_VECTOR,
    MAX_SIZE,
    Block,
    canonicalize_block,
    convert_to_block,
    convert_to_floats,
    convert_to_vector,
    get_machine_epsilon,
)
from flexqp.data.labels import GROUPS, UNLABELLED_TYPES, Labels, align_arguments, has_labels
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import MACHINE_EPSILON
from flexqp.names import Names

_MATRICES = ("P", "A", "G")
_VECTORS = {  # In the order of `replace_vectors`: the index of its size in `sizes`, and its default value.
    "q": (0, 0.0),
    "b": (1, None),
    "h_lower": (2, -math.inf),
    "h": (2, math.inf),
    "lb": (0, -math.inf),
    "ub": (0, math.inf),
    "penalty_eq": (1, math.inf),
    "penalty_ineq": (2, math.inf),
    "priority_eq": (1, 1.0),
    "priority_ineq": (2, 1.0),
}
_VECTOR_INDICES = {name: index for index, name in enumerate(_VECTORS)}
_VECTOR_NAMES = frozenset(_VECTORS)
_VECTOR_SPECS = [(name, *spec) for name, spec in _VECTORS.items()]
_DIMENSION_NAMES = ("variable", "row of A", "row of G")
_NO_VECTORS = [EMPTY_VECTOR] * len(_VECTORS)
_NO_NAMES = Names()
_NO_LABELS: Labels = {}
_NO_EPSILONS: dict[str, float] = {}
_CONSTRAINT_FIELDS = frozenset(("G", "h", "h_lower", "A", "b", "lb", "ub"))
_ARRAY_VECTOR_FIELDS = frozenset(("q", "h", "h_lower", "b", "lb", "ub"))
FIELDS = (*_MATRICES, *_VECTORS, "offset", "names", "maximize")


class Problem:
    """Minimise ½x'Px + q'x + offset subject to h_lower <= Gx <= h, Ax = b and lb <= x <= ub.

    The data is validated and copied. A problem is immutable: `replace` returns a modified copy. Each argument is also
    an attribute, which returns a copy, or None for a block with no rows.

    Args:
        P: The full symmetric matrix, dense or sparse. None gives a linear program.
        q: The linear cost. None is zero.
        G, h, h_lower: The inequality rows, with their upper and lower bounds.
        A, b: The equality rows.
        lb, ub: The variable bounds.
        offset: A constant in the objective.
        penalty_ineq, penalty_eq: A finite value makes a row soft, with that cost per unit of violation.
        priority_ineq, priority_eq: The weight of a hard row's violation if the problem is infeasible.
        names: The names of variables and rows. The default is the labels of pandas arguments.
        maximize: Maximise the objective. P must then be negative semidefinite.

    A vector may be a scalar, which applies to every entry.

    Raises:
        ValueError: If an argument has a wrong shape or value, or if the labels of pandas arguments disagree.
    """

    __slots__ = ("_epsilons", "_is_dense", "_labels", "_maximize", "_names", "_offset", "sizes", "standard_form")
    sizes: tuple[int, int, int]  # The counts of variables, equalities and inequalities.
    standard_form: StandardForm
    _is_dense: tuple[bool, ...]  # For P, A and G.
    _labels: Labels
    _epsilons: dict[str, float]  # For each constraint array that arrived with less than double precision.

    def __init__(
        self,
        P: Any,
        q: Any,
        G: Any = None,
        h: Any = None,
        A: Any = None,
        b: Any = None,
        lb: Any = None,
        ub: Any = None,
        *,
        h_lower: Any = None,
        offset: float = 0.0,
        penalty_ineq: Any = math.inf,
        penalty_eq: Any = math.inf,
        priority_ineq: Any = 1.0,
        priority_eq: Any = 1.0,
        names: Names | None = None,
        maximize: bool = False,
    ) -> None:
        values = (q, b, h_lower, h, lb, ub, penalty_eq, penalty_ineq, priority_eq, priority_ineq)
        self._labels = _NO_LABELS
        data = (P, A, G, *values)
        if not UNLABELLED_TYPES.issuperset(map(type, data)) and has_labels(data):
            arguments = dict(zip(FIELDS, (*data, offset, names, maximize), strict=True))
            arguments, labels, label_names = align_arguments(arguments, _NO_LABELS, _NO_NAMES)
            Problem.__init__(self, **arguments)
            self._set_offset_and_names(offset, label_names)
            self._labels = labels
            return
        n = q.size if type(q) is np.ndarray and q.ndim == 1 else _count_variables(P, q)
        if not 0 < n <= MAX_SIZE:
            raise ValueError(f"q has shape ({n},), but a problem needs from 1 to {MAX_SIZE:,} variables.")
        self._maximize = bool(maximize)
        self._set_matrices(n, (convert_to_block("P", P, n), convert_to_block("A", A, n), convert_to_block("G", G, n)))
        _, equality_count, inequality_count = self.sizes
        if equality_count and b is None:
            raise ValueError("A is given without b.")
        if inequality_count and h is None and h_lower is None:
            raise ValueError("G is given without h or h_lower.")
        vectors = [
            EMPTY_VECTOR if value is None or value is default else self._convert_vector(name, value, block)
            for value, (name, block, default) in zip(values, _VECTOR_SPECS)  # noqa: B905 - `strict` triples the cost.
        ]
        self._epsilons = _NO_EPSILONS
        self._record_precision({"G": G, "h": h, "h_lower": h_lower, "A": A, "b": b, "lb": lb, "ub": ub})
        self._set_offset_and_names(offset, names)
        self._set_vectors(vectors)

    def _convert_vector(self, name: str, value: Any, block: int) -> Vector:
        size = self.sizes[block]
        if not size and name in ("b", "h", "h_lower") and np.size(value):
            raise ValueError(f"{name} has shape {np.shape(value)}, but {_MATRICES[block]} is missing or has no rows.")
        return convert_to_vector(name, value, size, _DIMENSION_NAMES[block])

    def _set_matrices(self, n: int, blocks: tuple[Block, Block, Block]) -> None:
        P, A, G = blocks
        if P[1] not in (0, n):
            raise ValueError(f"P has shape ({P[1]}, {n}), but needs shape ({n}, {n}) to match q.")
        if (entry_count := 2 * P[4].size + A[4].size + G[4].size) > MAX_INDEX:
            raise ValueError(
                f"P (counted twice), A and G store {entry_count:,} entries, past the limit of {MAX_INDEX:,}."
            )
        self.sizes, self._is_dense = (n, A[1], G[1]), (P[0] == DENSE, A[0] == DENSE, G[0] == DENSE)
        sense = -1.0 if self._maximize else 1.0
        self.standard_form, error_code, i, j = get_entry_point(standard_form.stack_matrices)(n, P, A, G, sense)
        if error_code == stacking.NON_CANONICAL:
            blocks = (
                canonicalize_block(P, n, symmetric_pattern=True) if P[1] else P,
                canonicalize_block(A, n),
                canonicalize_block(G, n),
            )
            self.standard_form, error_code, i, j = get_entry_point(standard_form.stack_matrices)(n, *blocks, sense)
        if error_code == stacking.ASYMMETRIC:
            raise errors.create_asymmetry_error(i, j)
        if error_code:
            raise errors.create_matrix_error(_MATRICES[i], blocks[i], n, error_code)

    def _set_vectors(self, vectors: list[Vector]) -> None:
        data_epsilon = max(self._epsilons.values()) if self._epsilons else MACHINE_EPSILON
        self.standard_form, error_code, row = get_entry_point(standard_form.replace_vectors)(
            self.standard_form, self._offset, data_epsilon, *vectors
        )
        if error_code:
            raise errors.create_vector_error(self.standard_form, -1.0 if self._maximize else 1.0, error_code, row)

    def _record_precision(self, arguments: dict[str, Any]) -> None:
        """Update `_epsilons` for the constraint arrays in `arguments`, from their floating-point formats."""
        for name, value in arguments.items():
            if value is not None and name in _CONSTRAINT_FIELDS:
                if (epsilon := get_machine_epsilon(value)) > MACHINE_EPSILON:
                    self._epsilons = self._epsilons | {name: epsilon}
                elif name in self._epsilons:
                    self._epsilons = {key: old for key, old in self._epsilons.items() if key != name}

    def _set_offset_and_names(self, offset: Any, names: Names | None) -> None:
        if type(offset) is not float:
            offset = float(convert_to_vector("offset", 0.0 if offset is None else offset, 1, "objective")[0])
        if not math.isfinite(offset):
            raise ValueError(f"offset is {'NaN' if math.isnan(offset) else offset}, but must be finite.")
        if names is not None:
            if not isinstance(names, Names):
                raise ValueError(f"names must be a flexqp.Names, not {type(names).__name__}.")
            names.check_sizes(variables=self.sizes[0], eq=self.sizes[1], ineq=self.sizes[2])
        self._offset, self._names = offset, names or _NO_NAMES

    def replace(self, **changes: Any) -> Problem:
        """Return a copy in which the arguments named in `changes` are replaced. None keeps an argument.

        pandas arguments are aligned to this problem's labels. If the number of variables or rows changes, default
        vectors and uniform penalties and priorities adapt to it, and the names of that group are dropped.

        Raises:
            TypeError: If a keyword is not an argument of `Problem`.
            ValueError: If the resulting data is invalid.
        """
        if not UNLABELLED_TYPES.issuperset(map(type, changes.values())) and has_labels(changes.values()):
            return self._replace_labelled(changes)
        new, vectors = self.replace_standard_form(self.standard_form), _NO_VECTORS.copy()
        new._record_precision(changes)
        if not _VECTOR_NAMES.issuperset(changes):
            if unknown := changes.keys() - FIELDS:
                raise TypeError(f"{min(unknown)!r} is not part of a problem. The parts are {', '.join(FIELDS)}.")
            others = {name: value for name, value in changes.items() if value is not None and name not in _VECTORS}
            if not new._replace_matrices_and_metadata(self, others):
                return self._rebuild_problem(changes)
        try:
            for name, value in changes.items():
                if value is not None and name in _VECTORS:
                    vectors[_VECTOR_INDICES[name]] = new._convert_vector(name, value, _VECTORS[name][0])
        except ValueError:
            if any(self.sizes[1:]) or new.P is not None:
                raise
            return self._rebuild_problem(changes)  # Without a matrix, q alone sets the number of variables.
        new._set_vectors(vectors)
        return new

    def replace_standard_form(self, form: StandardForm) -> Problem:
        """Return a problem with this one's metadata and the data in `form`, which must have the same sizes."""
        new = Problem.__new__(Problem)
        new.sizes, new.standard_form, new._is_dense, new._epsilons = self.sizes, form, self._is_dense, self._epsilons
        new._maximize, new._offset, new._names, new._labels = self._maximize, self._offset, self._names, self._labels
        return new

    def replace_data_epsilon(self, epsilon: float) -> Problem:
        """Return this problem, with constraints that arrived in a format with the machine epsilon `epsilon`."""
        if epsilon <= MACHINE_EPSILON:
            return self
        new = self.replace_standard_form(self.standard_form)
        new.__setstate__((None, {"_epsilons": dict.fromkeys(_CONSTRAINT_FIELDS, epsilon)}))
        return new

    def get_array_fields(self) -> frozenset[str]:
        """Return the arguments whose replacement by a float64 ndarray of the same shape keeps the metadata."""
        dense_matrices = (name for name, is_dense in zip(_MATRICES, self._is_dense, strict=True) if is_dense)
        return _ARRAY_VECTOR_FIELDS.union(dense_matrices).difference(self._epsilons)

    def align_vectors(self, **vectors: Any) -> list[Any]:
        """Return `vectors` (x, y_eq, y_ineq, y_bound) with each pandas value in the order of this problem's labels."""
        if has_labels(vectors.values()):
            vectors, _, _ = align_arguments(vectors, self._labels, self._names)
        return list(vectors.values())

    def _replace_labelled(self, changes: dict[str, Any]) -> Problem:
        arrays, labels, names = align_arguments(changes, self._labels, self._names)
        new = self.replace(**arrays)
        new._set_group_metadata(names, labels)
        return new

    def _set_group_metadata(self, names: Names, labels: Labels) -> None:
        """Store `names` and `labels`, except for the groups whose length differs from this problem's size."""
        sizes = dict(zip(GROUPS, self.sizes, strict=True))
        groups = {group: getattr(names, group) for group in GROUPS}
        self._names = Names(**{key: value for key, value in groups.items() if value and len(value) == sizes[key]})
        self._labels = {group: value for group, value in labels.items() if len(value.labels) == sizes[group]}

    def _replace_matrices_and_metadata(self, old: Problem, changes: dict[str, Any]) -> bool:
        """Apply `changes` and share the vectors of `old`. Return False if a size or the objective sense changes."""
        n = old.n
        if "maximize" in changes or any(np.shape(changes[name])[-1:] != (n,) for name in _MATRICES if name in changes):
            return False
        if not changes.keys().isdisjoint(_MATRICES):
            P, A, G = (
                convert_to_block(name, changes[name], n) if name in changes else old._get_block(name)
                for name in _MATRICES
            )
            if (n, A[1], G[1]) != old.sizes:
                return False
            self._set_matrices(n, (P, A, G))
            self._is_dense = tuple(
                self._is_dense[k] if name in changes else old._is_dense[k] for k, name in enumerate(_MATRICES)
            )
            get_entry_point(standard_form.share_vectors)(old.standard_form, self.standard_form)
        self._set_offset_and_names(changes.get("offset", old.offset), changes.get("names", old.names))
        return True

    def _rebuild_problem(self, changes: dict[str, Any]) -> Problem:
        """Implement `replace` through the constructor, so that the sizes and the objective sense may change."""
        changes = {name: value for name, value in changes.items() if value is not None}
        arguments: dict[str, Any] = {**self.fields(), "names": None, **changes}
        is_removed = [name in changes and np.shape(changes[name])[:1] == (0,) for name in _MATRICES]
        for name, block, default in _VECTOR_SPECS:
            vector = arguments[name]
            if name in changes or vector is None:
                continue
            if block and is_removed[block]:
                arguments[name] = None
            elif name == "q":
                if not vector.any():
                    arguments["q"] = np.zeros(_count_columns(changes, self.n))
            elif np.all(vector == (vector[0] if name.startswith(("penalty", "priority")) else default)):
                arguments[name] = float(vector[0])  # A scalar fits any size.
        if "P" not in changes and sp.issparse(P := arguments["P"]) and not P.nnz and np.size(arguments["q"]) != self.n:
            arguments["P"] = None
        new = Problem(**arguments)
        new._set_group_metadata(changes.get("names", self._names), self._labels)
        if kept_epsilons := {name: value for name, value in self._epsilons.items() if name not in changes}:
            new.__setstate__((None, {"_epsilons": new._epsilons | kept_epsilons}))
        return new

    def fields(self) -> dict[str, Any]:
        """Return the keyword arguments that construct this problem."""
        return {name: getattr(self, name) for name in FIELDS}

    def __reduce__(self) -> tuple[Any, ...]:
        metadata = {name: value for name in ("_labels", "_epsilons") if (value := getattr(self, name))}
        return functools.partial(Problem, **self.fields()), (), (None, metadata) if metadata else None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in state[1].items():
            setattr(self, name, value)
        self._set_vectors(_NO_VECTORS)

    def __repr__(self) -> str:
        return "Problem({} variables, {} equalities, {} inequalities)".format(*self.sizes)

    def _get_row_slice(self, block: int) -> slice:
        """Return the rows of the standard form that hold the bounds (`block` 0), A (1) or G (2)."""
        start = sum(self.sizes[:block])
        return slice(start, start + self.sizes[block])

    def _get_block(self, name: str) -> Block:
        row_count = self.sizes[_MATRICES.index(name)]
        first_row = self.sizes[1] if name == "G" else 0
        indptr, indices, data = get_entry_point(standard_form.get_csr_arrays)(self.standard_form, name == "P")
        indptr = indptr[first_row : first_row + row_count + 1].view(np.int32)
        entries = slice(indptr[0], indptr[-1])
        data = -data[entries] if name == "P" and self._maximize else data[entries]
        return CSR, row_count, indptr - indptr[0], indices[entries].view(np.int32), data

    def _get_matrix(self, name: str) -> Any:
        _, row_count, indptr, indices, data = self._get_block(name)
        is_dense = self._is_dense[_MATRICES.index(name)]
        if not row_count or (name == "P" and is_dense and not data.size):
            return None
        matrix = sp.csr_matrix((data, indices, indptr), (row_count, self.n))
        return matrix.toarray() if is_dense else matrix.tocsc()

    def _get_vector(self, field: str, block: int) -> Any:
        return getattr(self.standard_form, field)[self._get_row_slice(block)].copy() if self.sizes[block] else None

    P = property(lambda self: self._get_matrix("P"))
    A = property(lambda self: self._get_matrix("A"))
    G = property(lambda self: self._get_matrix("G"))
    q = property(lambda self: self.standard_form.q * (-1.0 if self._maximize else 1.0))
    b = property(lambda self: self._get_vector("upper", 1))
    h = property(lambda self: self._get_vector("upper", 2))
    h_lower = property(lambda self: self._get_vector("lower", 2))
    lb = property(lambda self: self._get_vector("lower", 0))
    ub = property(lambda self: self._get_vector("upper", 0))
    penalty_eq = property(lambda self: self._get_vector("penalty", 1))
    penalty_ineq = property(lambda self: self._get_vector("penalty", 2))
    priority_eq = property(lambda self: self._get_vector("priority", 1))
    priority_ineq = property(lambda self: self._get_vector("priority", 2))
    n = property(lambda self: self.sizes[0])
    offset = property(lambda self: self._offset)
    names = property(lambda self: self._names)
    maximize = property(lambda self: self._maximize)


def _count_columns(arguments: dict[str, Any], default: int) -> int:
    """Return the column count of the first matrix in `arguments` that has rows, or `default` if there is none."""
    shapes = (np.shape(arguments[name]) for name in _MATRICES if name in arguments)
    return next((shape[-1] for shape in shapes if shape and shape[0]), default)


def _count_variables(P: Any, q: Any) -> int:
    if q is not None:
        return convert_to_floats("q", q).size
    if P is None:
        raise ValueError("P and q are both None. For a feasibility problem, pass q = zeros(n).")
    return (np.shape(P) or (1,))[-1]
