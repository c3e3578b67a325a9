"""The rules of the architecture: which module may import another, assign cached state, or claim a status."""

import ast
import functools
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "flexqp"
LAYERS = [
    {"__init__", "__main__", "cli", "demos", "plots", "interop", "batch", "codegen"},
    {"learn"},
    {"control"},
    {"nlp"},
    {"unfolded"},
    {"formats", "families", "conflicts"},
    {"qp"},
    {"policy"},
    {"kkt"},
    {"problem", "settings", "result", "explanation", "names", "data"},
    {"_jit", "_util"},
]
DEPTH = {subpackage: depth for depth, layer in enumerate(LAYERS) for subpackage in layer}
OTHER_SOLVERS = {"osqp", "piqp", "clarabel", "daqp", "elastiqp", "highspy", "benchmarks"}
METHOD_PACKAGES = ("admm", "ipm", "active_set")
VERIFIED_STATUSES = {"optimal", "infeasible", "unbounded"}
VERIFICATION = "qp/termination/verification.py"


@functools.cache
def get_nodes():
    """Return (file, node) for each syntax node of the package. `file` is a POSIX path relative to the package."""
    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    return [(file, node) for file in sorted(trees) for node in ast.walk(trees[file])]


def iterate_imports():
    """Yield (file, the dotted name that it imports), including imports inside functions."""
    for file, node in get_nodes():
        if isinstance(node, ast.Import):
            yield from ((file, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def iterate_attribute_assignments():
    """Yield (file, the source of the object, the attribute's name) for each assignment to an attribute."""
    for file, node in get_nodes():
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield file, ast.unparse(node.value), node.attr


def get_subpackage(file):
    return file.split("/")[0].removesuffix(".py")


def get_depth(name):
    """A name that is not a module comes from the package's `__init__`, which is in the top layer."""
    return DEPTH.get(name.removeprefix("flexqp.").split(".")[0], 0)


def test_every_module_has_a_layer():
    assert {get_subpackage(file) for file, _ in get_nodes()} - set(DEPTH) == set()


def test_imports_point_down():
    imports = [(file, name) for file, name in iterate_imports() if name.split(".")[0] == "flexqp"]
    assert imports
    assert [(file, name) for file, name in imports if get_depth(name) < get_depth(get_subpackage(file))] == []


def test_no_other_solver_is_imported():
    assert [(file, name) for file, name in iterate_imports() if name.split(".")[0] in OTHER_SOLVERS] == []


@pytest.mark.parametrize("method", METHOD_PACKAGES)
def test_a_method_imports_no_other_method(method):
    imports = [(file, name) for file, name in iterate_imports() if file.startswith(f"qp/{method}/")]
    forbidden = [f"flexqp.qp.{module}." for module in (*METHOD_PACKAGES, "method", "driver") if module != method]
    assert imports
    assert [(file, name) for file, name in imports if f"{name}.".startswith(tuple(forbidden))] == []


def test_only_the_workspace_module_assigns_the_fields_of_a_workspace():
    assignments = {
        (file, attribute) for file, source, attribute in iterate_attribute_assignments() if source.endswith("workspace")
    }
    assignments.discard(
        ("qp/training_access.py", "options")
    )  # Training replaces the policy, which no cache depends on.
    assert {file for file, _ in assignments} == {"qp/workspace.py"}


@pytest.mark.parametrize(
    ("attributes", "expected_files"),
    [
        ({"change_since_scaling", "scaling_mode", "has_hessian_factor", "iterate_owner"}, {"qp/workspace.py"}),
        ({"is_strictly_convex"}, {"qp/workspace.py"}),
        ({"owner", "has_initial_factor", "current_system"}, {"qp/kkt_system.py"}),
        ({"is_best_checked"}, {"qp/workspace.py", "qp/termination/monitor.py"}),
    ],
)
def test_only_the_module_of_a_cache_assigns_its_validity_fields(attributes, expected_files):
    assignments = [(file, name) for file, _, name in iterate_attribute_assignments() if name in attributes]
    assert {name for _, name in assignments} == attributes
    assert {file for file, _ in assignments} == expected_files


def test_only_the_verification_defines_the_codes_of_verified_statuses():
    """A status code is an index into `STATUS_NAMES`, which a module can find only from the name of the status."""
    files = {
        file
        for file, node in get_nodes()
        if isinstance(node, ast.Constant)
        and node.value in VERIFIED_STATUSES
        or isinstance(node, ast.Attribute)
        and node.attr in VERIFIED_STATUSES
    }
    assert {file for file in files if get_subpackage(file) == "qp" or file == "batch/kernels.py"} == {VERIFICATION}


def test_the_codes_of_verified_statuses_are_private():
    codes = {"_OPTIMAL", "_INFEASIBLE", "_UNBOUNDED"}
    definitions = {node.id for file, node in get_nodes() if file == VERIFICATION and isinstance(node, ast.Name)}
    assert codes <= definitions
    assert [(file, name) for file, name in iterate_imports() if name.rpartition(".")[2] in codes] == []
    assert [file for file, node in get_nodes() if isinstance(node, ast.Attribute) and node.attr in codes] == []
