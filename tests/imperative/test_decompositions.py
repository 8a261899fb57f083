"""The functions that the tracer and segments share."""

import numpy as np
import pytest

from tests.imperative.agreement import check, in_a_segment
from tests.tracing.agreement import values


def options(x, i):
    masked, means, cleaned = np.ones_like(x), np.empty_like(x[0]), np.where(x > 1, np.inf, x)
    np.add.outer(x[:, 0], x[0], out=masked, where=x > 0)
    x.mean(0, out=means)
    np.nan_to_num(cleaned, copy=False, posinf=9)
    return (
        *(masked, means, cleaned, np.diff(x, prepend=0), *np.atleast_3d(x, x[0]), np.dot(x, 2)),
        *(np.round(i, -1), np.nan_to_num(i), np.clip(i, -1000, 2), np.trace(i, dtype=float)),
        np.clip(i, 200.0, 500),
    )


def test_a_segment_takes_the_tracers_options():
    assert check(in_a_segment(options), (values((5, 7), float), values((3, 3), "i1")))._segments


@pytest.mark.filterwarnings("ignore:Nothing of")
@pytest.mark.parametrize("ufunc_method", ["reduce", "accumulate"])
def test_a_total_is_taken_in_the_dtype_of_out(ufunc_method):
    def function(x, out):
        if ufunc_method == "reduce":
            return np.multiply.reduce(x, out=out[0])
        return np.multiply.accumulate(x, out=out)

    check(in_a_segment(function), (np.full((3, 2), 1 << 40), np.zeros((3, 2))), strict=False)


@pytest.mark.filterwarnings("ignore:Nothing of")
def test_a_roll_needs_a_shift_for_each_axis():
    rolled = in_a_segment(lambda x: np.roll(x, (1, 1), (0, 1, 1)))
    check(rolled, (values((3, 4), float),), strict=False)
