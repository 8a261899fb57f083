"""What was released keeps working. A change may add to released_api.txt, but not edit it.

A default of `...` there stands for any default. Methods are listed without `self`.
"""

import inspect
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

_, *SECTIONS = re.split(
    r"^\[(.*)\]$", Path(__file__).with_name("released_api.txt").read_text(), flags=re.MULTILINE
)
RELEASED = dict(zip(SECTIONS[::2], SECTIONS[1::2]))


def parameters(function):
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


def broken_parameters(released, current):
    """The names of those that keep an old call from working as it did."""
    old, new = parameters(released), parameters(current)
    broken, matched = [], []
    for place, was in enumerate(old):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            now = next((p for p in new if p.kind == was.kind), None)
        elif was.kind == was.KEYWORD_ONLY:
            now = next((p for p in new if p.name == was.name), None)
        else:
            now = next(iter(new[place:]), None)
        matched.append(now)
        if now is None or not still_fits(was, now):
            broken.append(was.name)
    fixed = (p for p in new if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return broken + [p.name for p in fixed if p.default is p.empty and p not in matched]


def still_fits(was, now):
    is_renamed = was.kind in (was.POSITIONAL_OR_KEYWORD, was.KEYWORD_ONLY) and now.name != was.name
    if is_renamed or now.kind not in (was.kind, now.POSITIONAL_OR_KEYWORD):
        return False
    if was.default is ...:
        return now.default is not now.empty
    return was.default is was.empty or now.default == was.default


@pytest.mark.parametrize("module_name", RELEASED)
def test_released_names_and_parameters_remain(module_name):
    module = import_module(module_name)
    for line in filter(None, RELEASED[module_name].splitlines()):
        name, is_called, listed = line.removesuffix(")").partition("(")
        assert name.partition(".")[0] in getattr(module, "__all__", vars(module))
        found = attrgetter(name)(module)
        if is_called:
            assert broken_parameters(eval(f"lambda {listed}: None"), found) == [], name


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        ("a, b=1, d=2, *, c=None, e=3", []),
        ("a=0, b=1, c=None", []),
        ("x, b=1, *, c=None", ["a"]),
        ("a, *, b=1, c=None", ["b"]),
        ("a, b=2, *, c=None", ["b"]),
        ("a, b=1", ["c"]),
        ("a, b=1, *, c=None, d", ["d"]),
    ],
)
def test_adding_is_told_from_breaking(current, broken):
    released = eval("lambda a, b=1, *, c=None: None")
    assert broken_parameters(released, eval(f"lambda {current}: None")) == broken
