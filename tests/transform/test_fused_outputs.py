"""An output that fusion passes on keeps the zeros and the type that it had between the calls."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret


def K(text, domain="{[i]: 0<=i<n}"):
    return pf.make_kernel(domain, text)


def test_nothing_is_left_over_from_an_earlier_call():
    fused = pf.fuse_kernels([K("if x[i]>0\n t[i]=x[i]\nend"), K("y[i]=t[i]+1")], temporaries="t")
    run = pf.jit(fused)
    assert (run(x=np.full(100_000, 5)) == 6).all()
    assert (run(x=np.full(100_000, -5)) == 1).all()
    assert fused.nest.temporaries["t"].shape == ()


INTEGERS, SINGLES = np.array([1, 3, -2, 100], np.int8), np.float32([0.1, 0.7, 3, 5])
STENCIL = K("y[i] = (t[i] + t[i+1])*w[i] + w[i+1]", "{[i]: 0<=i<n-1}")
CHAINS = {
    "unwritten edge": [K("t[i] = x[i]", "{[i]: 1<=i<n}"), K("y[i] = t[i] + 1")],
    "edge of a stencil": [K("t[i] = x[i]", "{[i]: 1<=i<n}"), STENCIL],
    "booleans": [K("t[i] = x[i] > 1 {if=x[i] > 0}"), K("y[i] = t[i]")],
    "halved": [K("t[i] = x[i]"), K("t[i] = t[i]/2"), K("y[i] = t[i]")],
    "accumulated": [K("t[i] = x[i]"), K("t[i] = t[i] + w[i]"), K("y[i] = t[i]*w[i]")],
    "weak": [K("t[i] = 0.1"), K("y[i] = t[i]*w[i]")],
    "weak, then single": [K("t[i] = 1 \n t[i] = t[i] + w[i]"), K("y[i] = t[i]*w[i]")],
    "a count": [K("t[i] = i"), K("y[i] = t[i]*x[i]")],
    "weak and recomputed": [K("t[i] = 0.1*i"), STENCIL],
    "half": [K("t[i] = float16(w[i])*float16(w[i])"), K("y[i] = t[i]*w[i]")],
}


@pytest.mark.parametrize("temporaries", ["t", ""])
@pytest.mark.parametrize("name", CHAINS)
def test_it_gives_what_the_calls_would(name, temporaries):
    def run(kernel, values):
        return interpret(kernel, **{n: v for n, v in values.items() if n in kernel.entry.arg_dict})

    given = {"x": INTEGERS, "w": SINGLES, "n": 4}
    values = dict(given)
    for kernel in CHAINS[name]:
        values |= run(kernel, values)
    found = run(pf.fuse_kernels(CHAINS[name], temporaries=temporaries), given)["y"]
    np.testing.assert_array_equal(found, values["y"], strict=True)


def test_the_types_hold_on_the_device_and_through_another_fusion():
    halved = pf.fuse_kernels(CHAINS["halved"], temporaries="t")
    again = pf.fuse_kernels([halved, K("y[i] = y[i] + 0.75"), K("z[i] = y[i]")], temporaries="y")
    assert pf.jit(again)(x=np.array([1, 3])).tolist() == [0, 1]
    half = pf.compile(pf.fuse_kernels(CHAINS["half"], temporaries="t"))(w=SINGLES)
    np.testing.assert_array_equal(half, SINGLES.astype(np.float16) ** 2 * SINGLES)


def test_suffixes_name_the_temporaries():
    part = K("<> h = 2*x[i] \n x[i] = h")
    assert set(pf.fuse_kernels([part, part], ["_a", "_b"]).nest.temporaries) == {"h_a", "h_b"}
    with pytest.raises(pf.TransformError, match="suffixes"):
        pf.fuse_kernels([part, part], ["_a"])
    with pytest.raises(pf.TransformError, match="'q', which kernel 0 lacks"):
        pf.fuse_kernels([part, part], data_flow=[("q", 0, 1)])
