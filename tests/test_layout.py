"""The shape of the package."""

import ast
import re
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import polyfuse as pf

PACKAGE = Path(pf.__file__).parent
LAYERS = """version formatting foreign_caches adapter errors extras target ir frontend loopy_io
    analysis transform lowering schedule codegen runtime autoschedule program testing tracing
    imperative export loopy_api display tune jit pipeline logits pytorch methods __init__ cli
    __main__"""


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


@cache
def imports_in(path):
    """(module, name) pairs. The name is None for a whole module."""
    pairs = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            pairs += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            pairs += [(alias.name, None) for alias in node.names]
    return pairs


def imported_layers(path):
    for module, name in imports_in(path):
        top, below, *_ = [*module.split("."), name]
        if top == "polyfuse":
            yield below if below in LAYERS.split() else "__init__"


def test_a_package_imports_only_from_those_above_it():
    rank = LAYERS.split().index
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for layer in imported_layers(path)
        if rank(layer) > rank(layer_of(path))
    ]
    assert upward == []


def test_no_modules_of_a_package_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for module, member in imports_in(path):
            used = f"{module}.{member}" if f"{module}.{member}" in paths else module
            if used in paths and layer_of(paths[used]) == layer_of(path):
                imports[name].add(used)
    assert set(TopologicalSorter(imports).static_order()) == paths.keys()


def test_only_the_adapter_imports_loopy():
    importers = {
        layer_of(path)
        for path in PACKAGE.rglob("*.py")
        for module, _ in imports_in(path)
        if module.split(".")[0] == "loopy"
    }
    assert importers == {"adapter"}


def test_the_adapter_hands_on_single_names_that_are_used():
    handed_on = {
        name
        for path in PACKAGE.rglob("*.py")
        for module, name in imports_in(path)
        if module.startswith("polyfuse.adapter")
    }
    assert handed_on.isdisjoint({"loopy", "*", None})
    words = Counter(w for p in PACKAGE.rglob("*.py") for w in re.findall(r"\w+", p.read_text()))
    taken = {name for path in PACKAGE.glob("adapter/*.py") for _, name in imports_in(path)}
    assert [name for name in taken - {None, "annotations"} if words[name] < 2] == []


def test_every_folder_is_a_package_so_that_it_is_installed():
    assert all((path.parent / "__init__.py").exists() for path in PACKAGE.rglob("*.py"))


def test_every_public_name_exists():
    assert [name for name in pf.__all__ if not hasattr(pf, name)] == []


def test_a_call_loads_neither_the_views_nor_the_search(run_python):
    loaded = run_python("""
        import sys, numpy as np, polyfuse as pf

        pf.jit(lambda x: np.exp(x) - x.mean())(np.ones(8))
        print(*sys.modules)
    """).stdout.split()
    assert {"polyfuse.display", "polyfuse.tune.search", "mako"}.isdisjoint(loaded)
