import numpy as np
import pymbolic.primitives as p
import pytest
from pymbolic import parse

from polyfuse.analysis.sizes import evaluate, solve
from polyfuse.errors import ArgumentError
from polyfuse.ir.expressions import free_names


def solved(axes, **given):
    """Each axis is an array of its own, named by its extent."""
    extents = {text: (parse(text),) for text in axes}
    names = free_names(tuple(extents.values()))
    return solve(names, extents, {text: (length,) for text, length in axes.items()}, given)


@pytest.mark.parametrize(
    ("axes", "sizes"),
    [
        ({"n": 7}, {"n": 7}),
        ({"n + 1": 7}, {"n": 6}),
        ({"2*n - 1": 7}, {"n": 4}),
        ({"10 - n": 7}, {"n": 3}),
        ({"n*m": 12, "m": 4}, {"n": 3, "m": 4}),
        ({"n*n": 49}, {"n": 7}),
        ({"n + m - 1": 9, "m": 3}, {"n": 7, "m": 3}),
        ({"max(n, m)": 9, "m": 3}, {"n": 9, "m": 3}),
        ({"n // 2": 3, "(n + 1) // 2": 4}, {"n": 7}),
        ({"n": 0}, {"n": 0}),
        ({"max(n, 1)": 1}, {"n": 1}),
        ({"max(2*n - 1, 5)": 5}, {"n": 3}),
        ({"max(n, 1)": 1, "n": 0}, {"n": 0}),
        ({"n": 0, "n + 1": 0}, {"n": -1}),
        ({"n - 2": 0, "n": 1}, {"n": 1}),
        ({"2*n - 1": 0}, {"n": 0}),
        ({"n*m": 0, "m": 4}, {"n": 0, "m": 4}),
        ({"n": 2**40}, {"n": 2**40}),
    ],
)
def test_sizes_follow_from_lengths(axes, sizes):
    assert solved(axes) == sizes


@pytest.mark.parametrize(
    "axes", [{"n // 2": 3}, {"max(n, m)": 3, "m": 3}, {"n*m": 0, "m": 0}, {"n + m": 5}]
)
def test_an_ambiguous_size_is_never_guessed(axes):
    with pytest.raises(ArgumentError, match=r"Pass .*n=\.\.\."):
        solved(axes)


def test_a_given_size_settles_an_ambiguous_one():
    assert solved({"n // 2": 3}, n=np.int8(7), unrelated=0.5) == {"n": 7}


@pytest.mark.parametrize(
    "axes", [{"2*n": 7}, {"n": 3, "n + 1": 3}, {"n*m": 13, "m": 4}, {"4": 5}, {"n*n": 50}]
)
def test_lengths_must_match_exactly(axes):
    with pytest.raises(ArgumentError, match="but the kernel needs"):
        solved(axes)


def test_a_mismatch_says_where_the_size_came_from():
    n = p.Variable("n")
    with pytest.raises(ArgumentError, match=r"'b' has shape \(4,\).* \(n,\), with n=3 from 'a'"):
        solve({"n"}, {"a": (n,), "b": (n,)}, {"a": (3,), "b": (4,)}, {})


def test_a_float_is_no_size():
    with pytest.raises(ArgumentError, match="'n' must be an integer"):
        solved({"n": 3}, n=3.0)


def test_evaluation_does_not_wrap_around():
    assert evaluate(p.Product((np.int32(4), p.Variable("n"))), {"n": 2**40}) == 2**42
