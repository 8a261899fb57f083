"""Indices that are checked before the loops that use them."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.index_arrays import index_arrays

ROWS = "{[i,j]: 0<=i<n and 0<=j<3}"


@pytest.mark.parametrize(
    ("text", "is_settled"),
    [
        ("y[i] = sum(j, x[c[i,j]])", True),
        ("y[i] = x[c[i,0]] + x[c[i,1]]", True),
        ("y[i,j] = x[c[i,(j+1) % 3]]", True),
        ("for i,j\n <> k = c[i,j]\n y[i,j] = x[k]\n if k > 0\n z[i,j] = x[k]\n end\n end", True),
        ("y[i] = x[c[i,0]] + x[c[i,2]]", False),
        ("y[i,j] = x[c[i,j]] if c[i,j] >= 0 else 0", False),
        ("y[i,j] = x[c[i,j]] + (w[c[i,j]] if x[0] > 0 else 0)", False),
        ("y[i,j] = x[c[i,j] - 1]", False),
        ("y[i,j] = x[d[c[i,j]]]", False),
        ("for i,j\n <int8> k = c[i,j]\n y[i,j] = x[k]\n end", False),
        ("for i,j\n <> k = c[i,j]\n k = k + 1\n y[i,j] = x[k]\n end", False),
        ("for i,j\n c[i,j] = j\n y[i,j] = x[c[i,j]]\n end", False),
    ],
)
def test_one_pass_settles_only_an_array_that_is_used_whole(text, is_settled):
    assert bool(index_arrays(pf.make_kernel(ROWS, text).nest)) == is_settled


@pytest.mark.parametrize("dtype", ["i4", "i8", "u1"])
def test_one_pass_finds_every_bad_index(dtype):
    kernel = pf.jit(pf.make_kernel(ROWS, "y[i] = sum(j, x[c[i,j]])"))
    c, x = (np.arange(9003) % 7).astype(dtype).reshape(-1, 3), np.arange(7.0)
    y = kernel(c=c, x=x)
    assert (y == x[c].sum(1)).all()
    assert [step.kind for step in kernel.plan(c=c, x=x).steps] == ["check", "call"]
    assert "is_inside" not in kernel.variant(c=c, x=x).source
    for place, value in ((0, 7), (4097, -1), (9002, 100)):
        bad = c.copy()
        bad.flat[place] = np.array(value).astype(dtype)
        with pytest.raises(pf.ArgumentError, match=r"`x\[c\[i, j\]\]` is out of bounds"):
            kernel(c=bad, x=x + 1, y=y)
        assert (y == x[c].sum(1)).all()
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        kernel(c=c, x=x[:0])


def test_a_constant_is_checked_once():
    kernel = pf.jit(pf.make_kernel(ROWS, "y[i] = sum(j, x[c[i,j]])"))
    both, x = pf.constant([[[0, 1, 6]], [[0, 7, 1]], [[-1, 0, 0]]]), np.arange(7.0)
    good, y = both[0], np.zeros(1)
    assert [kernel(c=good, x=x, y=y)[0] for _ in range(3)] == [7, 7, 7]
    assert kernel.plan(c=good, x=x, y=y).steps[0].launcher is None
    for c, table in ((both[1], x), (both[2], x), (np.array(both[1]), x), (good, x[:6])):
        with pytest.raises(pf.ArgumentError, match=r"`x\[c\[i, j\]\]` is out of bounds"):
            kernel(c=c, x=table + 1, y=y)
    assert y == 7


def test_elements_that_a_call_does_not_use_may_be_anything():
    kernel = pf.jit(pf.make_kernel("{[t,i]: 0<=t<steps and 0<=i<n}", "y[i] += x[c[i]] + t"))
    c, x = np.array([1, -5, 0, 9]), np.array([10.0, 20])
    assert list(kernel(c=c[::2], x=x, y=np.zeros(2), steps=1)) == [20, 10]
    assert not kernel(c=c, x=x, y=np.zeros(4), steps=0).any()


def test_a_program_checks_before_its_first_call_writes():
    double = pf.make_kernel("{[i]: 0<=i<m}", "x[i] = 2*x[i]")
    program = pf.Program([double, pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[c[i]]")])
    x = np.ones(3)
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        program(x=x, c=np.array([0, 3]))
    assert (x == 1).all()
