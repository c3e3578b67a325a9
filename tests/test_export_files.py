"""The arguments of `export`, its output directory, and the parts of an export that run without a C compiler."""

import errno
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import flexqp
from flexqp._jit.calls import get_entry_point
from flexqp.cli import app
from flexqp.codegen import export as export_module
from flexqp.codegen import heap, heap_size, image, linking, qp_entries
from flexqp.codegen.reachability import find_reachable_methods, find_unreachable_modules
from flexqp.qp.configuration import get_configuration
from flexqp.qp.kkt_system import KKTSolver

PROBLEM = flexqp.Problem(np.eye(2), np.ones(2), lb=0.0)
PORTFOLIO = Path(__file__).parents[1] / "examples" / "portfolio.json"


@pytest.fixture
def skip_compilation(monkeypatch):
    monkeypatch.setattr(export_module, "compile_object", lambda interface, name, target: interface.image.code.tobytes())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({"name": name}, "must be a C identifier") for name in ("", "2d", "a-b", "../a", "é", "a\n", "int", None)),
        ({"name": "stdio"}, "would hide"),
        ({"name": 300 * "a"}, "at most 128"),
        ({"target": "riscv64-linux"}, "target is 'riscv64-linux', but must be one of host, x86_64-linux"),
        ({"target": "x86_64-linux", "cpu": "cortex-a72"}, "cpu is 'cortex-a72'.*x86-64-v3"),
        ({"cpu": "pentium"}, "cpu is 'pentium'"),
        ({"time_limit": 0.01}, "max_iterations"),
        ({"verbose": True}, "verbose"),
        ({"eps_abs": -1.0}, "eps_abs"),
        ({"policy": "missing.safetensors"}, "policy"),
    ],
)
def test_an_invalid_argument_leaves_nothing_behind(tmp_path, keywords, message):
    with pytest.raises(ValueError, match=message):
        flexqp.export(PROBLEM, tmp_path / "new" / "generated", **keywords)
    assert list(tmp_path.iterdir()) == []


def test_an_invalid_subject_is_rejected(tmp_path):
    with pytest.raises(TypeError, match="not str"):
        flexqp.export("problem.json", tmp_path)
    with pytest.raises(TypeError, match="'tolerance' is not a setting"):
        flexqp.export(PROBLEM, tmp_path, tolerance=1.0)
    with pytest.raises(ValueError, match="not convex"):
        flexqp.export(PROBLEM.replace(P=-np.eye(2)), tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "arguments", [[PORTFOLIO, "--target", "avr"], [PORTFOLIO, "--name", "my solver"], ["missing.json"]], ids=str
)
def test_the_command_reports_bad_input(tmp_path, arguments):
    outcome = CliRunner().invoke(app, ["export", *map(str, arguments), "-o", str(tmp_path / "generated")])
    assert outcome.exit_code == 2 and outcome.stderr.startswith("Error:") and str(arguments[-1]) in outcome.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_export_is_reproducible_and_replaces_an_earlier_one(tmp_path, skip_compilation):
    (tmp_path / "notes.txt").write_text("kept")
    flexqp.export(PROBLEM, tmp_path)
    first = read_files(tmp_path)
    flexqp.export(flexqp.Problem(np.eye(3), np.ones(3)), tmp_path)
    assert b"SOLVER_VARIABLE_COUNT 3" in read_files(tmp_path)["solver.h"]
    flexqp.export(flexqp.Problem(**PROBLEM.fields()), tmp_path)
    assert read_files(tmp_path) == first and first["notes.txt"] == b"kept"


@pytest.mark.parametrize("file_name", ["solver.h", "solver.o", "example.c", "CMakeLists.txt"])
def test_a_foreign_file_is_not_replaced(tmp_path, file_name):
    (tmp_path / file_name).write_text("mine")
    with pytest.raises(FileExistsError, match=file_name):
        flexqp.export(PROBLEM, tmp_path)
    assert read_files(tmp_path) == {file_name: b"mine"}


def test_an_edited_example_is_not_replaced(tmp_path, skip_compilation):
    flexqp.export(PROBLEM, tmp_path)
    with (tmp_path / "example.c").open("a") as file:
        file.write("/* edited */")
    expected = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="example.c"):
        flexqp.export(PROBLEM, tmp_path)
    with pytest.raises(NotADirectoryError, match="example.c"):
        flexqp.export(PROBLEM, tmp_path / "example.c" / "generated")
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("has_earlier_export", [False, True])
def test_a_write_error_restores_the_directory(tmp_path, monkeypatch, skip_compilation, has_earlier_export):
    directory, replace = tmp_path / "new" / "generated", Path.replace
    if has_earlier_export:
        flexqp.export(PROBLEM, directory)
    expected = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fail_on_the_object(source, target):
        if source.name == "solver.o" and target.parent == directory:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_the_object)
    with pytest.raises(OSError, match="No space"):
        flexqp.export(flexqp.Problem(np.eye(3), np.ones(3)), directory)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == expected


def test_heap_blocks_never_overlap_and_coalesce_when_freed():
    allocate, free = get_entry_point(heap.allocate_block), get_entry_point(heap.free_block)
    words, rng, blocks, failure_count = np.zeros(4096, np.int64), np.random.default_rng(0), {}, 0
    get_entry_point(heap.initialize_heap)(words)
    for label in range(3000):
        if blocks and rng.random() < 0.45:
            block = list(blocks)[rng.integers(len(blocks))]
            data, expected = blocks.pop(block)
            assert (data == expected).all()
            free(words, block)
        elif block := allocate(words, 8 * (size := int(rng.integers(0, 100)))):
            data = words[block + heap.HEADER_WORD_COUNT :][:size]
            assert data.size == size
            data[:], blocks[block] = label, (data, label)
        else:
            failure_count += 1
    for block in blocks:
        free(words, block)
    capacity = 8 * (words.size - 2 * heap.HEADER_WORD_COUNT)
    assert failure_count and not allocate(words, capacity + 1) and allocate(words, capacity)


def list_unassigned_records(record_type, address):
    """Return the names of the record fields that are unassigned, here or in the `KKTSolver`."""
    payload, names = image._get_layout(record_type.payload).from_address(address), []
    for index, (name, field_type) in enumerate(record_type.fields.items()):
        if hasattr(field_type, "cls") and not (data := getattr(payload, str(index)).data):
            names.append(name)
        elif getattr(field_type, "cls", None) is KKTSolver:
            names += list_unassigned_records(field_type, data)
    return names


def test_the_heap_is_measured_with_every_part_that_is_created_on_demand():
    options = get_configuration({}).options
    workspace = get_entry_point(heap_size.create_full_workspace)(PROBLEM.standard_form, options, 0b111)
    assert list_unassigned_records(workspace._numba_type_, workspace._meminfo.data) == ["initial_system"]  # Batches.


@pytest.mark.parametrize("kkt", ["dense", "sparse", "cg"])
def test_only_the_selection_refers_to_an_omitted_back_end(kkt):
    roots = qp_entries.initialize_qp, qp_entries.update_qp, qp_entries.solve_qp
    text = linking.link_entries(roots, find_unreachable_modules(0b111, kkt, 10))
    slots = re.findall(r"^(@\S+) = .*@flexqp.omitted_entry ", text, re.MULTILINE)
    definitions = text.split("\ndefine ")[1:]
    callers = [body.partition("\n")[0] for body in definitions if any(slot in body for slot in slots)]
    assert callers and [head for head in callers if "flexqp.kkt.selection." not in head] == []


@pytest.mark.parametrize(
    ("variable_count", "method", "expected"),
    [(2, "auto", 0b111), (3000, "auto", 0b011), (2, "interior", 0b010), (2, "active_set", 0b110)],
)
def test_the_reachable_methods_follow_the_driver(variable_count, method, expected):
    form = flexqp.Problem(None, np.ones(variable_count), lb=0.0).standard_form
    assert get_entry_point(find_reachable_methods)(form, get_configuration({"method": method}).options) == expected
