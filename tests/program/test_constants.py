import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.program.constants import snapshot_of


def test_a_constant_is_a_copy_that_nothing_makes_writable():
    original = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    w = pf.constant(original)
    original += 1
    assert (
        type(w + 1) is np.ndarray and w.flags.f_contiguous and w.tolist() == [[0, 1, 2], [3, 4, 5]]
    )
    for view in (w, w.T, w[1:]):
        assert pf.constant(view) is view
        with pytest.raises(ValueError, match="read-only"):
            view += 1
        with pytest.raises(ValueError, match="read-only"):
            np.add.at(view, (0, 0), 1)
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True


def test_a_copy_of_a_constant_can_be_updated():
    updated = pf.constant([1.0, 2.0]).copy()
    updated *= 2
    np.add.at(updated, [0, 0], 1)
    assert pf.constant(updated).tolist() == [4, 4]


def test_only_constants_count_as_constant():
    w, frozen = pf.constant([1.0]), np.ones(3)
    frozen.flags.writeable = False
    others = [
        frozen,
        np.broadcast_to(np.ones(1), 3),
        w + 1,
        w.copy(),
        pickle.loads(pickle.dumps(w)),
    ]
    assert not any(map(snapshot_of, others))


def test_packed_copies_die_with_the_constant():
    w = pf.constant([1.0])
    packed = weakref.ref(snapshot_of(w).derived("key", 8, lambda: np.ones(1)))
    assert packed() is not None
    del w
    gc.collect()
    assert packed() is None


def test_ever_new_views_push_the_oldest_copies_out():
    w, made = pf.constant(np.zeros(1 << 20, np.uint8)), []
    for view in [*range(8), *range(8), 8, 1, 0]:
        snapshot_of(w).derived(view, w.nbytes, partial(made.append, view))
    assert made == [*range(9), 0]


@pytest.mark.parametrize("value", ["weights", None, [[1], [2, 3]], np.ma.array([1.0])])
def test_what_is_no_array_of_numbers(value):
    with pytest.raises(pf.ArgumentError):
        pf.constant(value)
