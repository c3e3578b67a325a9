import re

import numpy as np
import pytest
import scipy.sparse as sp
from file_problems import INF, NAMES, assert_same_problem, create_portable_fields

import flexqp
from flexqp import Names, Problem
from flexqp.formats import mps_tokenizer

TEXT = """\
NAME          SAMPLE
* A comment
ROWS
 N  cost
 G  low
 L  high
 E  same
COLUMNS
    x         cost               1.5   low                2.0
    x         same               1.0
    y         cost              -2.0   high               3.0
    y         same              -1.0
RHS
    rhs       low                4.0   high               6.0
    rhs       cost               7.0
BOUNDS
 UP bnd       x                 20.0
QUADOBJ
    x         x                  8.0
    x         y                  2.0
    y         y                 10.0
ENDATA
"""
EXPECTED = Problem(
    P=sp.csc_matrix([[8, 2], [2, 10]]),
    q=[1.5, -2],
    G=sp.csc_matrix([[2, 0], [0, 3]]),
    h_lower=[4, -INF],
    h=[INF, 6],
    A=sp.csc_matrix([[1, -1]]),
    b=[0],
    lb=[0, 0],
    ub=[20, INF],
    offset=-7,
    names=Names(["x", "y"], ["low", "high"], ["same"]),
)
BOUND_RECORD = " UP bnd       x                 20.0"
MIRROR_RECORD = "    y         x                  2.0\nENDATA"


@pytest.fixture
def read_mps(tmp_path):
    def read_content(content):
        (tmp_path / "p.mps").write_bytes(content if isinstance(content, bytes) else content.encode())
        return flexqp.read(tmp_path / "p.mps")

    return read_content


VARIANTS = {
    "fixed": TEXT,
    "free": re.sub(" +", " ", TEXT),
    "tabs": re.sub(" +", "\t", TEXT),
    "flush left": re.sub("(?m)^ +", "", TEXT),
    "all indented": re.sub("(?m)^(?!\\*)", "  ", TEXT),
    "lower case": TEXT.lower(),
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n") + "\x1a",
    "old mac": TEXT.replace("\n", "\r"),
    "blank lines": "\n" + TEXT.replace("\n", "  \n\n").rstrip(),
    "no-break spaces": TEXT.replace("   ", " \xa0 "),
    "latin-1 comment": TEXT.replace("A comment", "Mészáros").encode("latin-1"),
    "dollar comment": TEXT.replace("20.0", "20.0 $ at most $5"),
    "record numbers": "".join(
        f"{line:72}CARD{i:04}\n" if line[0] == " " else line + "\n" for i, line in enumerate(TEXT.splitlines())
    ),
    "no name": TEXT.split("\n", 1)[1],
    "fortran numbers": TEXT.replace("20.0", "+.2D+02"),
    "no set names": TEXT.replace("rhs", "   ").replace("bnd", "   "),
    "set named like a row": TEXT.replace("rhs", "low"),
    "second free row": TEXT.replace(" G  low", " N  spare\n G  low").replace("RHS", " y spare 9\nRHS"),
    "objname": TEXT.replace("ROWS", "OBJNAME\n cost\nROWS\n N  spare"),
    "empty sections": TEXT.replace("BOUNDS", "RANGES\nBOUNDS"),
    "empty markers": TEXT.replace("RHS", " m 'MARKER' 'INTORG'\n m 'MARKER' 'INTEND'\nRHS"),
    "lower triangle": TEXT.replace("x         y", "y         x"),
    "qmatrix": TEXT.replace("QUADOBJ", "QMATRIX").replace("ENDATA", MIRROR_RECORD),
    "qsection triangle": TEXT.replace("QUADOBJ", "QSECTION cost"),
    "qsection full": TEXT.replace("QUADOBJ", "QSECTION").replace("ENDATA", MIRROR_RECORD),
    "quadratic part after endata": TEXT.replace("QUADOBJ", "ENDATA\nNAME SAMPLE\nQUADOBJ"),
    "text after endata": TEXT + "Name of the model: sample\nSets of 3 rows\n\0\0",
    "range on the objective": TEXT.replace("BOUNDS", "RANGES\n rng cost 4\nBOUNDS"),
    "lazy constraints": TEXT.replace(" L  high", "LAZYCONS\n L  high"),
    "user cuts": TEXT.replace("COLUMNS", "USERCUTS\n G cut\nCOLUMNS").replace("BOUNDS", " rhs cut 1\nBOUNDS"),
    "second rhs set": TEXT.replace("BOUNDS", " other low 9 same 9\nBOUNDS"),
    "second range set": TEXT.replace("BOUNDS", "RANGES\n one same 0\n two low 1\nBOUNDS"),
    "second bound set": TEXT.replace("QUADOBJ", " UP other x 1\n BV other y\nQUADOBJ"),
    "objsense overrides a comment": "*SENSE:Maximize\nOBJSENSE MIN\n" + TEXT,
    "minimize": TEXT.replace("ROWS", "OBJSENSE\n    MIN\nROWS"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunk_size", [1, 100, mps_tokenizer.CHUNK_SIZE])
def test_variants_of_one_problem(read_mps, monkeypatch, variant, chunk_size):
    monkeypatch.setattr(mps_tokenizer, "CHUNK_SIZE", chunk_size)
    assert_same_problem(read_mps(VARIANTS[variant]), EXPECTED)


def test_fixed_names_with_spaces(read_mps, tmp_path):
    problem = read_mps(TEXT.replace("low", "l w").replace(" x  ", " x 1"))
    assert_same_problem(problem, EXPECTED.replace(names=Names(["x 1", "y"], ["l w", "high"], ["same"])))
    flexqp.write(problem, tmp_path / "again.mps", fixed=True)
    assert_same_problem(flexqp.read(tmp_path / "again.mps"), problem)


def test_names_that_start_with_a_dollar(read_mps):
    problem = read_mps(TEXT.replace("high", "$top"))
    assert_same_problem(problem, EXPECTED.replace(names=Names(["x", "y"], ["low", "$top"], ["same"])))


@pytest.mark.parametrize("sense", ["OBJSENSE MAXIMIZE", "OBJSENSE\n    MAX", "objsense\nmax"])
def test_maximize(read_mps, sense):
    problem = read_mps(TEXT.replace("ROWS", sense + "\nROWS"))
    assert problem.maximize
    assert_same_problem(problem, EXPECTED, ignore=["maximize"])


@pytest.mark.parametrize(
    ("row", "width", "bounds"),
    [
        ("low", 2, (4, 6)),
        ("low", -2, (4, 6)),
        ("high", 1, (5, 6)),
        ("high", -1, (5, 6)),
        ("high", 1e20, (-INF, 6)),
        ("same", 3, (0, 3)),
        ("same", -3, (-3, 0)),
    ],
)
def test_ranges(read_mps, row, width, bounds):
    problem = read_mps(TEXT.replace("BOUNDS", f"RANGES\n rng {row} {width}\nBOUNDS"))
    i = problem.names.ineq.index(row)
    assert (problem.h_lower[i], problem.h[i]) == bounds


@pytest.mark.parametrize(
    ("records", "bounds"),
    [
        (["LO b x -1"], (-1, INF)),
        (["FX b x 3"], (3, 3)),
        (["FR b x"], (-INF, INF)),
        (["FR x"], (-INF, INF)),
        (["MI b x 0"], (-INF, INF)),
        (["UP b x 4", "MI b x"], (-INF, 4)),
        (["UP b x 4", "PL b x"], (0, INF)),
        (["FR b x", "UP b x 4"], (-INF, 4)),
        (["UP b x -1"], (-INF, -1)),
        (["UP b x -1", "LO b x -2"], (-2, -1)),
        (["UP b x 0"], (0, 0)),
        (["LO b x -1e30", "UP b x Infinity"], (-INF, INF)),
    ],
)
def test_bounds(read_mps, records, bounds):
    problem = read_mps(TEXT.replace(BOUND_RECORD, "\n".join(" " + record for record in records)))
    assert (problem.lb[0], problem.ub[0]) == bounds


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NAME ", "Title ", "line 1: 'Title' is not a section"),
        ("BOUNDS", "BOUND", "line 16: 'BOUND' is not a section"),
        ("BOUNDS", "RHS", "line 16: there is already a RHS"),
        ("QUADOBJ", "QCMATRIX low", "line 18: QCMATRIX declares quadratic constraints"),
        ("QUADOBJ", "QSECTION low", "line 18: row 'low' is quadratic"),
        ("ENDATA", "", "line 21: the file ends without ENDATA"),
        ("ENDATA", "ENDATA\n" + TEXT, "line 25: there is already a ROWS"),
        ("ROWS", "OBJSENSE UP\nROWS", "line 3: OBJSENSE is 'UP'"),
        (" G  low", " X  low", "line 5: the row type 'X'"),
        (" L  high", " L  low", "line 6: row 'low' is declared twice"),
        ("x         same", "x         sane", "line 10: row 'sane' is not declared"),
        ("x         same", "x         low ", "line 10: 'x' already has an entry in row 'low'"),
        ("1.5", "1,5", "line 9: '1,5' is not a number"),
        ("1.5", "nan", "line 9: 'nan' is not a number"),
        ("1.5", "inf", "line 9: a coefficient must be finite"),
        ("   high               3.0", "   high", "line 11: expected a variable and one or two pairs"),
        ("    y         cost", " m 'MARKER' 'INTORG'\n y cost", "line 12: variable 'y' is an integer"),
        ("rhs       cost", "rhs       high", "line 15: row 'high' already has a value"),
        ("4.0", "1e30", "line 14: no finite point"),
        (BOUND_RECORD, " BV bnd x", "line 17: variable 'x' is binary"),
        (BOUND_RECORD, " UI bnd y 3", "line 17: variable 'y' is an integer"),
        (BOUND_RECORD, " SC bnd y 3", "line 17: variable 'y' is semi-continuous"),
        (BOUND_RECORD, " UB bnd y 3", "line 17: the bound type 'UB'"),
        (BOUND_RECORD, " UP bnd z 3", "line 17: variable 'z' is not declared"),
        (BOUND_RECORD, " UP y", "line 17: the bound has no value"),
        (BOUND_RECORD, BOUND_RECORD + "\n LO bnd x 21", "line 17: no value of 'x' lies between 21 and 20"),
        ("ENDATA", MIRROR_RECORD, "line 22: .* mirrors an earlier one"),
        ("ENDATA", " y y 1\nENDATA", "line 22: .* is given twice"),
        ("QUADOBJ", "QMATRIX", "line 20: .* differs from its mirror image"),
    ],
)
@pytest.mark.parametrize("chunk_size", [1, mps_tokenizer.CHUNK_SIZE])
def test_errors_give_the_line_and_cause(read_mps, monkeypatch, old, new, message, chunk_size):
    monkeypatch.setattr(mps_tokenizer, "CHUNK_SIZE", chunk_size)
    with pytest.raises(ValueError, match=message):
        read_mps(TEXT.replace(old, new))


def test_utf16_is_rejected_with_advice(read_mps):
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read_mps(TEXT.encode("utf-16"))


def test_names_and_sense_are_written(tmp_path):
    problem = Problem(**create_portable_fields(), names=NAMES, maximize=True)
    flexqp.write(problem, tmp_path / "p.mps")
    assert_same_problem(flexqp.read(tmp_path / "p.mps"), problem)


def test_a_large_bound_does_not_round_the_small_one(tmp_path):
    problem = Problem(None, [1], sp.csc_matrix([[1], [1]]), [1e15, -0.001], h_lower=[0.001, -1e15])
    flexqp.write(problem, tmp_path / "p.mps")
    assert_same_problem(flexqp.read(tmp_path / "p.mps"), problem, ignore=["names"], rtol=1e-15)


def test_fixed_columns(tmp_path):
    problem = Problem(**create_portable_fields() | {"q": -np.pi * np.logspace(-100, 15, 6)})
    flexqp.write(problem, path := tmp_path / "p.mps", fixed=True)
    assert max(map(len, path.read_text().splitlines())) == 36
    assert_same_problem(flexqp.read(path), problem, ignore=["names"], rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "fixed", "message"),
    [
        (["a", "a"], False, "'a' is used twice"),
        (["a", "b c"], False, "has a space"),
        (["a", ""], False, "cannot hold the name"),
        (["a", "b\nc"], False, "cannot hold the name"),
        (["a", "*"], False, "cannot hold the name"),
        (["a", "ninechars"], True, "up to 8"),
    ],
)
def test_names_that_mps_cannot_hold(tmp_path, names, fixed, message):
    with pytest.raises(ValueError, match=message):
        flexqp.write(Problem(None, [1, 1], names=Names(names)), tmp_path / "p.mps", fixed=fixed)


def test_variables_that_occur_only_in_the_quadratic_section(read_mps):
    problem = read_mps("ROWS\n N Obj\nCOLUMNS\nBOUNDS\n LO BOUND x 1\nQUADOBJ\n x x 2\n x y -1\n y y 2\nENDATA")
    expected = Problem(sp.csc_matrix([[2, -1], [-1, 2]]), [0, 0], lb=[1, 0], names=Names(["x", "y"], [], []))
    assert_same_problem(problem, expected)


@pytest.mark.parametrize(
    ("header", "cost", "maximize"),
    [
        ("*SENSE:Maximize", "3.000000000000e+00", True),  # PuLP 3
        ("*SENSE:Maximize", "-3.000000000000e0", True),  # PuLP 4
        ("* sense: max", "3", True),
        ("*SENSE:Minimize", "3.000000000000e0", False),
        ("OBJSENSE\n MAX", "3.000000000000e0", True),
    ],
)
def test_objective_sense_of_pulp(read_mps, header, cost, maximize):
    problem = read_mps(f"{header}\nNAME m\nROWS\n N OBJ\nCOLUMNS\n x OBJ {cost}\nRHS\nBOUNDS\nENDATA\n")
    assert (problem.maximize, problem.q.tolist()) == (maximize, [3])


def test_bounds_of_pulp(read_mps):
    text = "*SENSE:Minimize\nROWS\n N OBJ\nCOLUMNS\n x OBJ 1\nBOUNDS\n UP BND {}\nENDATA\n"
    assert read_mps(text.format("unused 4")).ub.tolist() == [INF, 4]
    with pytest.raises(ValueError, match="between 0 and -1"):
        read_mps(text.format("x -1"))


def test_generated_names_differ_from_the_given_names(tmp_path):
    names = Names(variables=["BND", "y"], ineq=["RHS", "RNG", "e0"])
    problem = Problem(None, [1, 1], sp.eye(3, 2), 2, sp.eye(1, 2), 1, h_lower=1, lb=-5, names=names)
    flexqp.write(problem, path := tmp_path / "p.mps")
    assert_same_problem(flexqp.read(path), problem, ignore=["names"])
    records = [line.split() for line in path.read_text().split("\nRHS\n")[1].splitlines() if line.startswith(" ")]
    assert len(records) == 9 and {record[-3] for record in records}.isdisjoint({"BND", "RHS", "RNG"})
