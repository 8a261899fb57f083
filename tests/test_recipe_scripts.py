"""The scripts in transforms/ run as users would run them."""

import re
import runpy
from pathlib import Path

import pytest

from polyfuse.transform.recipes import Recipe

SCRIPTS = sorted((Path(__file__).parents[1] / "transforms").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script(script):
    assert not re.search(r"from polyfuse|import polyfuse\.", script.read_text())
    names = runpy.run_path(str(script), run_name="__main__")
    (recipe,) = (value for value in names.values() if isinstance(value, Recipe))
    last = list(recipe.space())[-1]
    assert {step.evidence for step in recipe(names["kernel"], **last).steps} == {"proved"}
