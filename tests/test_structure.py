"""The package's layers, and which of its files may know JAX's insides."""

import ast
import graphlib
import pathlib
import re
from collections.abc import Collection

import pytest
from jax.extend.core import Primitive

import jaxtap
from jaxtap._jaxpr import primitives

PACKAGE = pathlib.Path(jaxtap.__file__).parent
# Each may import only those before it.
LAYERS = [
    "_libraries",
    "_errors",
    "_paths",
    "_jax",
    "_heap",
    "_checked_containers",
    "_trees",
    "_reducers",
    "_taps",
    "_compare",
    "_display",
    "_jaxpr",
    "_marking",
    "_sites",
    "_optimizer",
    "_frontends",
    "_python_state",
    "_lowering",
    "_costs",
    "_api",
    "_nan",
    "_command",
    "__main__",
]


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def imports():
    """From each module of the package to those that it imports, also within functions."""
    files = {module_name(file): file for file in PACKAGE.rglob("*.py")}
    found = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                found[name].update(each if each in files else node.module for each in submodules)
    assert "jaxtap._api.pipeline" in found["jaxtap._api.capturing"]
    return found


def test_no_import_runs_upward(imports):
    layer = lambda name: len(LAYERS) if name == "jaxtap" else LAYERS.index(name.split(".")[1])
    assert not [(name, other) for name, others in imports.items() for other in others if layer(other) > layer(name)]


def test_no_import_runs_in_a_circle(imports):
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)


@pytest.fixture(scope="module")
def syntax_trees():
    return {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}


def names_in(tree):
    """The attributes that a module reads, and the names that it imports. A `Kind` may be named like a primitive."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "Kind":
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def primitives_made_in(tree):
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            yield from (name for name in map(ast.unparse, node.targets) if name.endswith("_p"))


def holds_a_primitive(value):
    members = value if isinstance(value, Collection) else [value]
    return any(isinstance(member, Primitive) for member in members)


def compares_the_name_of_a_primitive(tree):
    comparisons = [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]
    operands = [operand for node in comparisons for operand in (node.left, *node.comparators)]
    return any(ast.unparse(operand).endswith("primitive.name") for operand in operands)


# All other files ask `construct_of` what an equation is.
FILES_THAT_KNOW_A_PRIMITIVE = {
    # These name them for the rest.
    *("_jax/compat.py", "_jax/jits.py", "_jax/patches.py", "_jaxpr/constructs.py", "_jaxpr/primitives.py"),
    # `custom_jvp`, and the classic forms of hijax primitives.
    *("_jaxpr/derivative_rules.py", "_jaxpr/hijax.py"),
    # `shard_map`, which has no jaxpr yet when Python binds it.
    *("_marking/batch_dims_first.py", "_marking/live.py", "_marking/own_operations.py"),
    # `stop_gradient`.
    *("_marking/blockers.py", "_marking/marker.py"),
    # All three, to run a custom rule when JAX would.
    "_lowering/patch/timely_rules.py",
    # The `select` by which `checkify` picks an error's code.
    "_marking/retracing.py",
    # Those that only copy a value.
    *("_sites/flow.py", "_sites/forwarding.py", "_sites/weight_flow.py"),
    # Those on the way from a weight to its module, and from its adjoint to its update.
    *("_optimizer/graph.py", "_optimizer/updates.py", "_optimizer/views.py"),
    # Those that give all devices the same.
    "_lowering/capture/replicas.py",
    # Products, and those that only copy an array.
    *("_costs/flops.py", "_costs/saved.py", "_costs/weights.py", "_jax/kernels.py", "_sites/dataflow.py"),
    # Those that freeze a site.
    "_lowering/stream/outer_gradient.py",
    # How a NaN passes through each operation.
    *("_nan/descriptions.py", "_nan/flow.py", "_nan/repeats.py", "_nan/search.py"),
}


def test_only_the_listed_files_know_a_primitive_of_jax(syntax_trees):
    own = {name for tree in syntax_trees.values() for name in primitives_made_in(tree)}
    aliases = {name for name, value in vars(primitives).items() if holds_a_primitive(value)}

    def knows_a_primitive(tree):
        names = set(names_in(tree)) - own
        return any(name.endswith("_p") or name in aliases for name in names) or compares_the_name_of_a_primitive(tree)

    assert {file for file, tree in syntax_trees.items() if knows_a_primitive(tree)} == FILES_THAT_KNOW_A_PRIMITIVE


def is_way_into_private_jax(node):
    match node:
        case ast.Import(names=names):
            return any(alias.name.startswith("jax._src") for alias in names)
        case ast.ImportFrom(module=module, names=names):
            return any(f"{module}.{alias.name}".startswith("jax._src") for alias in names)
        case ast.Attribute(attr="_src"):
            return True
        case ast.Constant(value=str(text)):
            return re.search(r"\b_src\b", text) is not None
    return False


def reaches_private_jax(tree):
    return any(map(is_way_into_private_jax, ast.walk(tree)))


@pytest.mark.parametrize(
    "line",
    [
        "import jax._src.core as core",
        "from jax import _src",
        "from jax._src.core import Trace",
        "jax._src.core.Trace",
        "importlib.import_module('jax._src.core')",
        "os.path.join(os.path.dirname(jax.__file__), '_src')",
        "f'{folder}/_src/lax'",
    ],
)
def test_each_way_into_the_private_part_of_jax_is_noticed(line):
    assert reaches_private_jax(ast.parse(line))


def test_only_one_folder_reaches_the_private_part_of_jax(syntax_trees):
    files = [file for file, tree in syntax_trees.items() if reaches_private_jax(tree)]
    assert "_jax/compat.py" in files
    assert [file for file in files if not file.startswith("_jax/")] == []
