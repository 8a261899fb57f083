import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf

LINE = "{[i]: 0<=i<n}"


def test_the_schedule_follows_the_layout():
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = 2*x[i,j]")
    run, x = pf.jit(kernel, device="cpu"), np.arange(40.0 * 50).reshape(40, 50)
    for order, contiguous in ("Cj", "Fi"):
        arguments = {"x": np.asarray(x, order=order), "y": np.zeros(x.shape, order=order)}
        assert_array_equal(run(**arguments), 2 * x)
        tags = run.variant(**arguments).kernel.nest.tags
        assert [iname[0] for iname, tag in tags.items() if tag == "vec"] == [contiguous]


def test_the_scheduled_kernel_keeps_the_callers_steps():
    kernel = pf.add_dtypes(pf.make_kernel(LINE, "y[i] = 2*x[i]"), {"x": np.float32})
    steps = pf.jit(kernel).variant(x=[1]).kernel.steps
    assert steps[:1] == kernel.steps and len(steps) > 1


def test_scalars_of_every_kind():
    text = ["u[i] = flag*x[i]", "v[i] = half*x[i]", "w[i] = turn*x[i]", "z[i] = wide*x[i] + big"]
    x = np.arange(20, dtype=np.float32)
    scalars = {"flag": np.True_, "half": np.float16(0.5), "turn": 1j, "wide": np.complex128(2 + 1j)}
    result = pf.jit(pf.make_kernel(LINE, text))(x=x, big=np.uint64(2**63), **scalars)
    expected = [scalar * x for scalar in scalars.values()]
    expected[-1] += np.uint64(2**63)
    for found, wanted in zip(result, expected, strict=True):
        assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("integer", [int, np.int32])
def test_a_scalar_in_an_index_is_checked(integer):
    run, x = pf.jit(pf.make_kernel(LINE, "y[i] = x[i + k]")), np.arange(5.0)
    assert_array_equal(run(x=x, n=3, k=integer(2)), [2, 3, 4])
    for k in (3, -1):
        with pytest.raises(pf.ArgumentError):
            run(x=x, n=3, k=integer(k))
    with pytest.raises(pf.PolyfuseError, match="integer"):
        run(x=x, n=3, k=1.5)


def test_a_python_function_is_traced():
    assert pf.jit(lambda x: 2 * x)(np.arange(3)).tolist() == [0, 2, 4]
