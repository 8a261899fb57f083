"""The shape of the package."""

import ast
from pathlib import Path

import polyfuse as pf

PACKAGE = Path(pf.__file__).parent
LAYERS = """version errors extras foreign_caches hints target ir frontend loopy_io analysis
    transform lowering codegen runtime schedule program testing tracing export tune jit pipeline
    logits display __init__ cli __main__"""
# A value's methods may show it, or convert it, by importing when they are called.
IN_METHODS = {("ir", "loopy_io"), ("ir", "display"), ("tune", "display")}


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, *below in (name.split(".") for name in names):
            if top == "polyfuse":
                layer = below[0] if below and below[0] in LAYERS.split() else "__init__"
                if not (node.col_offset and (layer_of(path), layer) in IN_METHODS):
                    yield layer


def test_a_package_imports_only_from_those_above_it():
    rank = LAYERS.split().index
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for layer in imported_layers(path)
        if rank(layer) > rank(layer_of(path))
    ]
    assert upward == []


def test_every_folder_is_a_package_so_that_it_is_installed():
    assert all((path.parent / "__init__.py").exists() for path in PACKAGE.rglob("*.py"))


def test_every_public_name_exists():
    assert [name for name in pf.__all__ if not hasattr(pf, name)] == []
