import pytest

from polyfuse.tune.digests import code_digest

SOURCE = """
import functools, threading, numpy as np, polyfuse as pf
FACTOR, TAGS, LOCK = 2, {"vec", "unr", "ilp"}, threading.Lock()
unused = 1

class Settings:
    def width(self): return 8

@functools.cache
def helper(n):
    return helper(n - 1) if n else FACTOR * Settings().width()

def make(offset):
    @pf.recipe(tile=[4, 8], constraints=lambda tile: tile > 1)
    def recipe(knl, tile, dtype=np.float32):
        return [pf.split_iname(knl, "i", helper(tile) + offset, tag) for tag in TAGS if LOCK]
    return recipe

recipe = make(100)
"""


def digest(source, file="cell-1"):
    names = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), names)
    return code_digest(names["recipe"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"i"', '"j"'),
        ("[4, 8]", "[4, 16]"),
        ("tile > 1", "tile > 2"),
        ("float32", "float64"),
        ("= 2,", "= 3,"),
        ('"ilp"', '"l.0"'),
        ("n - 1", "n - 2"),
        ("return 8", "return 4"),
        ("make(100)", "make(101)"),
        ("split_iname", "chunk_iname"),
    ],
)
def test_an_edit_to_anything_that_a_recipe_uses_changes_its_digest(old, new):
    assert digest(SOURCE.replace(old, new)) != digest(SOURCE)


def test_its_place_its_comments_and_the_process_do_not(run_python):
    moved = "# A comment.\n\n" + SOURCE.replace("unused = 1", "unused = 2")
    assert digest(moved, "cell-7") == digest(SOURCE)
    script = f"{SOURCE}\nfrom polyfuse.tune.digests import code_digest\nprint(code_digest(recipe))"
    assert run_python(script, PYTHONHASHSEED=7).stdout.strip() == digest(SOURCE)
