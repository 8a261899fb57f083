from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided

from polyfuse.runtime.layouts import Placement, overlaps_itself, spanned_memory


def views():
    memory, generator = np.arange(400), np.random.default_rng(0)
    for _ in range(500):
        rank = generator.integers(1, 4)
        shape, strides = generator.integers(1, 5, rank), generator.integers(-9, 10, rank)
        yield as_strided(memory[200:], shape, strides * memory.itemsize)


def test_self_overlap_is_exact():
    for view in views():
        assert overlaps_itself(view) == (len(np.unique(view)) < view.size)


def test_a_placement_finds_every_element_in_the_least_memory():
    for view in views():
        place = Placement.of(view)
        flat = spanned_memory(view, place.span)
        assert (flat[0], flat[-1]) == (view.min(), view.max())
        for index in product(*map(range, view.shape)):
            assert flat[place.offset + np.dot(index, place.strides)] == view[index]
