"""The shape of the package."""

import ast
from pathlib import Path

import polyfuse as pf

PACKAGE = Path(pf.__file__).parent
LAYERS = """version errors extras foreign_caches hints kernel analysis transform codegen runtime
    export schedule program testing tracing tune jit pipeline logits display __init__ cli
    __main__"""


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, *below in (name.split(".") for name in names):
            if top == "polyfuse":
                yield below[0] if below and below[0] in LAYERS.split() else "__init__"


def test_a_package_imports_only_from_those_above_it():
    rank = LAYERS.split().index
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for layer in imported_layers(path)
        # Repr methods may import display.
        if layer != "display"
        and rank(layer) > rank(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert upward == []


def test_every_folder_is_a_package_so_that_it_is_installed():
    assert all((path.parent / "__init__.py").exists() for path in PACKAGE.rglob("*.py"))


def test_every_public_name_exists():
    assert [name for name in pf.__all__ if not hasattr(pf, name)] == []
