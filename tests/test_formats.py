import gzip
import io
import json
import os
import random
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from file_problems import INF, NAMES, assert_same_problem, create_full_problem, create_portable_fields

import flexqp
from flexqp import Problem
from flexqp.formats import file_io, json_parser

STORED_DIRECTORY = Path(__file__).parent / "stored"


def write_and_read(problem, path):
    flexqp.write(problem, path)
    return flexqp.read(path)


@pytest.mark.parametrize("name", ["p.json", "p.npz", "P.JSON.GZ", "p.npz.gz"])
@pytest.mark.parametrize("matrix_type", [np.array, sp.csc_matrix])
def test_our_formats_keep_every_field(tmp_path, name, matrix_type):
    assert_same_problem(
        write_and_read(create_full_problem(matrix_type), tmp_path / name), create_full_problem(matrix_type)
    )


@pytest.mark.parametrize("name", ["p.mat", "p.mps", "p.QPS", "p.sif", "p.mps.gz", "p.mat.gz"])
def test_public_formats_keep_the_problem(tmp_path, name):
    problem = Problem(**create_portable_fields())
    assert_same_problem(write_and_read(problem, tmp_path / name), problem, ignore=["names"])


@pytest.mark.parametrize("name", ["p.json", "p.npz", "p.mat", "p.mps"])
@pytest.mark.parametrize("P", [None, sp.eye(1)])
def test_no_rows(tmp_path, name, P):
    problem = write_and_read(Problem(P, [3.0]), tmp_path / name)
    assert (problem.sizes, problem.q, problem.lb, problem.ub) == ((1, 0, 0), [3], [-INF], [INF])


@pytest.mark.parametrize("name", ["version1.json", "version1.npz"])
def test_version_1_stays_readable(name):
    assert_same_problem(flexqp.read(STORED_DIRECTORY / name), create_full_problem())


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("p.mat", {"names": NAMES}),
        ("p.mat", {"maximize": True}),
        ("p.mat", {"penalty_eq": 1.0}),
        ("p.mps", {"penalty_ineq": 1.0}),
        ("p.mps", {"priority_eq": 2.0}),
        ("p.mps", {"priority_ineq": INF}),
    ],
)
def test_a_format_rejects_fields_that_it_cannot_store(tmp_path, name, extra):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=f"cannot hold the problem's {next(iter(extra))}"):
        flexqp.write(Problem(**create_portable_fields(), **extra), path)
    assert path.read_text() == "old"


def test_arguments_in_the_wrong_order(tmp_path):
    with pytest.raises(TypeError, match="a Problem and then a path"):
        flexqp.write(tmp_path / "p.json", create_full_problem())


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "p.json").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space.*p.json"):
        flexqp.write(create_full_problem(), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_writing_keeps_links_and_permissions(tmp_path):
    (target := tmp_path / "private.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(target)
    flexqp.write(create_full_problem(), link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert_same_problem(flexqp.read(target), create_full_problem())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"x", "must end in one of"),
        ("p.mps", b"", "is empty"),
        ("p.mps.gz", b"NAME", "gzip"),
        ("p.mps.gz", gzip.compress(b"NAME")[:-5], "gzip"),
        ("p.mps", gzip.compress(b"NAME", mtime=0), "add .gz"),
        ("p.npz", b"text", "not an .npz"),
        ("p.mat", b"text", "not a MATLAB file"),
        ("p.mat", b"MATLAB 7.3 MAT-file", "-v7"),
        ("p.json", b'{"q": [1],\n}', "line 2, column 1"),
        ("p.json", b'{"q": [1]\n"h": 2}', "line 2, column 1"),
        ("p.json", b"[1]", "one object"),
        *[("p.json", b'{"q": %b}' % text, "not valid JSON") for text in (b"[,1]", b"[1,]", b"[1,,2]", b"[[1},2]")],
        ("p.json", b'{"_": ' + b"[" * 100_000, "nested"),
        ("p.json", b'{"q": ' + b"[" * 100_000, "nested"),
        ("p.json", b'{"q": [1], "ub": [1], "ub": [2]}', "'ub' is given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        flexqp.read(tmp_path / name)


def test_content_above_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_io, "MAX_BYTES", 5000)
    (tmp_path / "p.mps.gz").write_bytes(gzip.compress(b" " * 6000))
    np.savez_compressed(tmp_path / "p.npz", q=np.zeros(1000))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="larger than the limit"):
            flexqp.read(path)


SPARSE_ROW = {"shape": [1, 2], "row": [0], "col": [1], "value": [1]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"flexqp_format": 2, "cones": []}, "version 2.*Upgrade"),
        ({"flexqp_format": "one"}, "must be the number 1"),
        ({"g": [[1, 1]], "H": [1]}, "unknown key 'g'. Did you mean 'G'"),
        ({"lbs": [0, 0]}, "Did you mean 'lb'"),
        ({"constraints": []}, "unknown key 'constraints'"),
        ({"h": [1]}, "G is missing"),
        ({"q": None}, "no q"),
        ({"q": [1, "1,5"]}, "q must be real numbers.*1,5"),
        ({"G": [[1, 1], [1]], "h": [1, 1]}, "G must be real numbers in a regular shape"),
        ({"lb": [0, None]}, r"lb\[1\] is NaN"),
        ({"maximize": "false"}, "true or false"),
        ({"names": {"vars": ["a", "b"]}}, "unknown key 'names.vars'"),
        ({"names": {"variables": [1, 2]}}, "list of strings"),
        ({"G": SPARSE_ROW | {"shape": [10**7, 2]}, "h": 1}, r"G.shape is \(10000000, 2\)"),
        ({"G": SPARSE_ROW | {"col": [2]}, "h": [1]}, r"G.col\[0\] is 2"),
        ({"G": SPARSE_ROW | {"col": [0.5]}, "h": [1]}, r"G.col\[0\] is 0.5"),
        ({"G": SPARSE_ROW | {"value": []}, "h": [1]}, "one length"),
        ({"G": {"shape": [1, 2]}, "h": [1]}, "has no 'row'"),
    ],
)
def test_invalid_json_fields(tmp_path, fields, message):
    (path := tmp_path / "p.json").write_text(json.dumps({"q": [1, 1]} | fields))
    with pytest.raises(ValueError, match=message):
        flexqp.read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unversioned_json(tmp_path, encoding):
    text = '{"P": [[2, 0], [0, 1]], "q": [1, 2], "G": [], "h": [], "ub": ["inf", 1], "about": "é", "_mine": 0}'
    (path := tmp_path / "p.json").write_text(text, encoding)
    assert_same_problem(flexqp.read(path), Problem(np.diag([2, 1]), [1, 2], ub=[INF, 1]))


def test_npz_of_qpsolvers(tmp_path):
    arrays = {"P": np.eye(2), "q": np.ones(2), "G": np.asfortranarray([[1, 2], [3, 4]]), "h": np.ones(2, ">f4")}
    np.savez(path := tmp_path / "p.npz", **arrays, A=None, b=None, lb=None, ub=None)
    assert_same_problem(flexqp.read(path), Problem(**arrays))


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_npz_pickles_are_neither_executed_nor_treated_as_absent(tmp_path):
    for P in (sp.eye(2, format="csc"), DirectoryCreator(str(tmp_path / "ran"))):
        np.savez(path := tmp_path / "p.npz", P=P, q=np.ones(2))
        with pytest.raises(ValueError, match="P is a pickled object"):
            flexqp.read(path)
    assert not (tmp_path / "ran").exists()


def test_npz_header_that_declares_a_huge_size(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**13,)})
    with zipfile.ZipFile(path := tmp_path / "p.npz", "w") as archive:
        archive.writestr("q.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"declares the shape \(10000000000000,\)"):
        flexqp.read(path)


def read_mat(tmp_path, **changes):
    stored = {"P": sp.eye(2, format="csc"), "q": np.array([[1], [2]], np.uint8), "r": np.uint8(3)}
    stored |= {"A": sp.csc_matrix([[1, 1.0], [1, 0], [0, 1]]), "l": [1, -1e20, 0], "u": np.array([1, 2, 3], np.uint8)}
    scipy.io.savemat(tmp_path / "p.mat", {key: value for key, value in (stored | changes).items() if value is not None})
    return flexqp.read(tmp_path / "p.mat")


def test_mat_identity_rows_are_bounds(tmp_path):
    expected = Problem(sp.eye(2), [1, 2], A=sp.csc_matrix([[1, 1]]), b=[1], lb=[-INF, 0], ub=[2, 3], offset=3)
    assert_same_problem(read_mat(tmp_path), expected)


@pytest.mark.parametrize("last_rows", [[[2, 0], [0, 1]], [[0, 1], [1, 0]], [[1, 1e-30], [0, 1]], [[1, 0], [0, 0]]])
def test_mat_other_last_rows_stay_rows(tmp_path, last_rows):
    problem = read_mat(tmp_path, A=np.array([[1, 1], *last_rows]))
    np.testing.assert_array_equal(problem.G.toarray(), last_rows)
    assert np.isinf(problem.lb).all() and np.isinf(problem.ub).all()


def test_mat_infinity_that_a_converter_rounded(tmp_path):
    assert read_mat(tmp_path, l=[-9.999999999999908e19, 0, 0]).h_lower == [-INF]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lb": [0, 0]}, "unknown key 'lb'"),
        ({"u": None}, "there is no u"),
        ({"l": [2, 0, 0]}, r"l\[0\] = 2 and u\[0\] = 1"),
        ({"l": [0, 0]}, "l has shape"),
        ({"q": "text"}, "q must be real numbers"),
        ({"P": sp.eye(2, format="csc") * 1j}, "P must be real numbers"),
        ({"A": sp.csc_matrix((2 * 10**9, 2))}, r"A has shape \(2000000000, 2\)"),
    ],
)
def test_invalid_mat_fields(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        read_mat(tmp_path, **changes)


def test_mat_with_an_unknown_type_of_number(tmp_path):
    read_mat(tmp_path)
    doubles = np.array([9, 16], "u4").tobytes()
    (path := tmp_path / "p.mat").write_bytes(path.read_bytes().replace(doubles, np.array([9999, 16], "u4").tobytes()))
    with pytest.raises(ValueError, match="corrupt.*9999 is not a numeric type"):
        flexqp.read(path)


def corrupt_bytes(content, rng):
    start = rng.randrange(len(content))
    end = start + rng.choice([0, 1, 1, 1, 4, 40, len(content)])
    other = rng.randrange(len(content))
    replacements = [
        b"",
        b" ",
        b"\n",
        b"-",
        b"9",
        b"e999",
        b"nan",
        b"$",
        b"*",
        rng.randbytes(1),
        content[other : other + 30],
    ]
    return content[:start] + rng.choice(replacements) + content[end:]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["p.json", "p.npz", "p.mat", "p.mps", "p.mps.gz"])
def test_corrupt_files_are_read_or_rejected(tmp_path, name):
    flexqp.write(Problem(**create_portable_fields()), path := tmp_path / name)
    content, original, rng, rejected_count = path.read_bytes(), flexqp.read(path), random.Random(0), 0
    for _ in range(300):
        path.write_bytes(corrupt_bytes(content, rng))
        try:
            problem = flexqp.read(path)
        except ValueError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)
            rejected_count += 1
        else:
            if name not in ("p.json", "p.mps"):  # The others have checksums.
                assert_same_problem(problem, original)
    assert rejected_count > 100


@pytest.mark.parametrize("matrix_type", [np.array, sp.csc_matrix])
def test_mat_upper_triangle_is_mirrored(tmp_path, matrix_type):
    P = read_mat(tmp_path, P=matrix_type([[4.0, 1], [0, 2]])).P
    np.testing.assert_array_equal(sp.csc_matrix(P).toarray(), [[4, 1], [1, 2]])
    with pytest.raises(ValueError, match="not symmetric"):
        read_mat(tmp_path, P=matrix_type([[4.0, 1], [3, 2]]))


def test_mat_sparse_vectors(tmp_path):
    assert_same_problem(read_mat(tmp_path, q=sp.csc_matrix([[1.0], [2]])), read_mat(tmp_path))


def test_mat_logical_values_tagged_as_doubles(tmp_path):
    expected = read_mat(tmp_path, A=sp.csc_matrix(np.array([[1, 1], [1, 1], [0, 1]], bool)))
    content = (path := tmp_path / "p.mat").read_bytes()
    uint8_element, double_element = (np.array([code, 5], "u4").tobytes() + bytes([1] * 5) for code in (2, 9))
    assert content.count(uint8_element) == 1
    path.write_bytes(content.replace(uint8_element, double_element))
    assert_same_problem(flexqp.read(path), expected)


MPS_PREFIX = b"ROWS\n N cost\nCOLUMNS\n"


@pytest.mark.parametrize(
    ("name", "prefix", "pattern", "message"),
    [
        ("p.mps.gz", b"", b"a\n", "line 1: 'a' is not a section"),
        ("p.mps.gz", b"", b"a", "line 1: the line is longer than the limit"),
        ("p.mps.gz", b"", b"NAME\n", "line 2: there is already a NAME"),
        ("p.mps.gz", b"ROWS\n", b" N a\n", "line 3: row 'a' is declared twice"),
        ("p.mps.gz", MPS_PREFIX, b" x cost 1\n", "line 5: 'x' already has an entry"),
        ("p.mps.gz", MPS_PREFIX + b"QUADOBJ\n", b" x x 1\n", "line 6: .* is given twice"),
        ("p.json.gz", b"", b"a\n", "one object"),
        ("p.json.gz", b'{"about": "', b"a", "longer than the limit"),
        ("p.json.gz", b'{"q": [', b"{},", "q must be real numbers"),
        ("p.json.gz", b'{"q": [[1],', b"[],", "q must be real numbers"),
        ("p.json.gz", b'{"cost": [', b"0,", "unknown key 'cost'"),
        ("p.npz.gz", b"", b"a", "not an .npz"),
        ("p.mat.gz", b"", b"a", "not a MATLAB file"),
    ],
)
def test_invalid_content_is_rejected_before_the_rest_is_read(tmp_path, name, prefix, pattern, message):
    """The gzip stream is truncated, so a reader that reaches its end reports that instead of `message`."""
    (path := tmp_path / name).write_bytes(gzip.compress(prefix + pattern * 2**22, compresslevel=1)[:-8])
    with pytest.raises(ValueError, match=message):
        flexqp.read(path)


@pytest.mark.parametrize("key", ["P", "G", "h", "lb", "offset", "names.eq"])
def test_npz_shapes_are_checked_before_decompression(tmp_path, key):
    np.savez_compressed(path := tmp_path / "p.npz", q=np.ones(2), **{key: np.zeros((2**20, 2), np.uint8)})
    with pytest.raises(ValueError, match=f"{key} has shape .*, but the problem allows"):
        flexqp.read(path)


@pytest.mark.parametrize("chunk_size", [1, 7, 50])
@pytest.mark.parametrize("indent", [None, 1])
def test_json_is_independent_of_the_buffer_size(tmp_path, monkeypatch, chunk_size, indent):
    names = flexqp.Names(variables=["a,b", "]", '"[', "\\", "{", ""])
    problem = create_full_problem(np.array).replace(names=names)
    flexqp.write(problem, path := tmp_path / "p.json")
    text = json.dumps({"_ignored": [{"a": [[[1]], "]"]}, []]} | json.loads(path.read_text()), indent=indent)
    monkeypatch.setattr(json_parser, "CHUNK_SIZE", chunk_size)
    monkeypatch.setattr(json_parser, "MAX_TOKEN_LENGTH", 30)
    path.write_text(text)
    assert_same_problem(flexqp.read(path), problem)

    path.write_text(invalid_text := text.replace("2.5", "2 5"))
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(invalid_text)
    with pytest.raises(ValueError, match=f"line {expected.value.lineno}, column {expected.value.colno}:"):
        flexqp.read(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["p.json", "p.npz", "p.mat", "p.mps.gz"])
def test_reading_from_a_pipe(tmp_path, name):
    expected = write_and_read(Problem(**create_portable_fields()), tmp_path / name)
    os.mkfifo(pipe := tmp_path / f"pipe_{name}")
    threading.Thread(target=pipe.write_bytes, args=[(tmp_path / name).read_bytes()], daemon=True).start()
    assert_same_problem(flexqp.read(pipe), expected)


@pytest.mark.parametrize("name", ["p.mat", "p.mps"])
def test_pandas_labels_never_prevent_writing(tmp_path, name):
    problem = write_and_read(Problem(None, pd.Series({"US bonds": 1.0, "gold": 2.0})), tmp_path / name)
    np.testing.assert_array_equal(problem.q, [1, 2])


def test_error_messages_escape_control_characters(tmp_path):
    np.savez(path := tmp_path / "\x1b[2J.npz", **{"q": np.ones(2), "q.\x1b[31m": np.ones(2)})
    with pytest.raises(ValueError) as raised:
        flexqp.read(path)
    assert str(raised.value).isprintable()
