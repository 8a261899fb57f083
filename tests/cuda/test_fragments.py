"""The emulator's fragments, from the PTX manual's formulas, against CUTLASS's layouts of them.

Those are facts from `cute/atom/mma_traits_sm80.hpp`: the extents and the strides of a thread's
number and of a value's, fastest first, in a matrix that is stored by columns.
"""

import ctypes

import numpy as np
import pytest

from tests.cuda import host_build

LAYOUTS = {
    ("A", 16): ((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)),
    ("B", 16): ((4, 8, 2, 2), (16, 1, 8, 64)),
    ("C", 16): ((4, 8, 2, 2), (32, 1, 16, 8)),
    ("A", 32): ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)),
    ("B", 32): ((4, 8, 4, 2), (32, 1, 8, 128)),
}


class Place(ctypes.Structure):
    _fields_ = (("row", ctypes.c_int), ("column", ctypes.c_int))


@pytest.fixture(scope="module")
def place_in_fragment():
    function = host_build.load(host_build.build("// sync")).place_in_fragment
    function.restype = Place
    return function


@pytest.mark.parametrize(("matrix", "depth"), LAYOUTS)
def test_each_element_is_where_cutlass_has_it(place_in_fragment, matrix, depth):
    extents, strides = LAYOUTS[matrix, depth]
    for number in range(np.prod(extents)):
        offset = np.dot(np.unravel_index(number, extents, order="F"), strides)
        found = place_in_fragment(ord(matrix), depth, number % 32, number // 32)
        # CUTLASS has B with a row for each column of the product.
        expected = divmod(offset, 8) if matrix == "B" else divmod(offset, 16)[::-1]
        assert (found.row, found.column) == expected
