"""Indices in temporaries go back into their subscripts, where that changes nothing."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("<> a = i - 1 \n <> b = a % n \n y[i] = x[b]", set()),
        ("<> a = max(i - 1, 0) \n <> unused = 2*i \n y[i] = x[a] + unused", {"unused"}),
        ("<> a = (i + 1) % n \n y[i] = x[a]*a/3", None),
        ("<uint8> a = i + 200 \n y[i] = x[a % n]", None),
        ("<> a = i \n a = a // 2 \n y[i] = x[a]", {"a"}),
        ("<> a = int32(x[i]) \n y[i] = x[a]", {"a"}),
    ],
)
def test_what_is_inlined_and_that_the_result_stays(text, left):
    declared = [lp.GlobalArg("x", np.float32, "n"), ...]
    kernel = pf.make_kernel("{[i]: 0<=i<n}", f"for i \n {text} \n end", declared)
    scheduled, x = pf.autoschedule(kernel, "cpu"), np.linspace(0, 9, 70, dtype=np.float32)
    assert "g.0" in scheduled.nest.tags.values()
    assert left in (None, set(scheduled.nest.temporaries))
    found, wanted = (interpret(each, x=x)["y"] for each in (scheduled, kernel))
    np.testing.assert_array_equal(found, wanted, strict=True)
