"""Resolvers, and the layouts that they give."""

import itertools

import islpy as isl
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.analysis.sizes import evaluate_shape
from polyfuse.program.layouts import read_layout
from polyfuse.program.rewriting import conversion
from polyfuse.runtime.devices import get_device
from tests.program.kernels import DOUBLE, TILES

MAPS = [
    TILES,
    "{[i,j] -> [j, i]}",
    "{[i,j] -> [i + 1, 2*j]}",
    "{[i,j] -> [i, i + j]}",
    "{A[i,j] -> B[floor(j/4), i, (i + j) mod 4]}",
    "{[i,j] -> [floor(i/2), 2*j + (i mod 2)]}",
    "{[i,j] -> [i, j] : i < 2; [i,j] -> [i, j + 1] : i >= 2}",
]


@pytest.mark.parametrize("text", MAPS)
def test_packing_puts_each_element_where_the_map_says(text):
    layout, relation = read_layout(text).on((2, 0)), isl.Map(text)
    dtype = np.dtype(np.int32)
    pack, unpack = conversion(3, dtype, None, layout), conversion(3, dtype, layout, None)
    for rows, columns in [(0, 2), (1, 1), (4, 5)]:
        plain = np.arange(1, 2 * rows * columns + 1, dtype=dtype).reshape(columns, 2, rows)
        sizes = dict(zip(("n0", "n1", "n2"), plain.shape))
        expected = np.zeros(evaluate_shape(layout.shape(plain.shape), {}), dtype)
        for i, j in itertools.product(range(rows), range(columns)):
            own = relation.fix_val(isl.dim_type.in_, 0, i).fix_val(isl.dim_type.in_, 1, j).range()
            place = [own.dim_max_val(axis).to_python() for axis in range(expected.ndim - 1)]
            expected[:, *place] = plain[j, :, i]
        assert_array_equal(interpret(pack, source=plain, **sizes)["target"], expected)
        assert_array_equal(interpret(unpack, source=expected, **sizes)["target"], plain)


def test_equal_maps_are_one_layout():
    other = "{[a,b] -> [p,q,r,s] : a = 3p + r and b = 4q + s and 0 <= r < 3 and 0 <= s < 4}"
    assert read_layout(other) == read_layout(isl.Map(TILES))
    assert str(read_layout(other)) == "{[i, j] -> [i // 3, j // 4, i % 3, j % 4]}"
    assert read_layout("{[x,y] -> [x,y]}") is None


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("{[i,j] -> [i + j]}", r"not injective: the elements \[0, 1\] and \[1, 0\]"),
        ("{[i,j] -> [i, j] : j < 8}", r"the element \[0, 8\] no place"),
        ("{[i,j] -> [i, j, k] : 0 <= k < 2}", r"the element \[0, 0\] several places"),
        ("{[i,j] -> [i, j - i]}", r"the element \[1, 0\] a negative index"),
        ("{[i] -> [i]}", "two indices"),
        ("[n] -> {[i,j] -> [i + n, j]}", "no sizes"),
        ("tiles", "isl can't read"),
        (8, "no isl map"),
        (KeyError("left"), "its resolver raised KeyError"),
    ],
)
def test_a_failed_resolution_names_array_and_device_and_changes_nothing(resolver, answer, cause):
    def resolve(role, dtype, target):
        if isinstance(answer, Exception):
            raise answer
        return answer

    resolver("cpu", resolve)
    program, x = pf.Program([DOUBLE], roles={"x": "left"}), np.ones((2, 3), np.float32)
    before = str(program), program.calls[0].kernel.fingerprint
    with pytest.raises(pf.ProgramError, match=cause) as caught:
        program(x=x)
    assert f"'x' (left, float32) gets no layout on {get_device().name!r}" in str(caught.value)
    assert (str(program), program.calls[0].kernel.fingerprint) == before
    resolver("cpu", None)
    assert_array_equal(program(x=x), 2 * x)
