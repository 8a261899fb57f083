"""A kernel that loopy made computes what loopy's own code does."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.runtime.devices import get_device

pytestmark = pytest.mark.filterwarnings("ignore::loopy.LoopyWarning")

A, B, C = [5, -7, 100, 9], [2, 2, 3, -4], [2, 3, 100, 1]
VALUES = """
    c[i]*(a[i]/b[i]); a[i]/b[i]; a[i]*0.5 + b[i]; a[i]*c[i]; (a[i] + c[i])//2; a[i] - c[i]; i/2*2
    a[i]**2; abs(b[i]) - 3; 1 if a[i] - c[i] < 0 else 2; a[i] if b[i] > 2 else 1.5; -a[i] + 1
    sum(j, a[j]*c[j]); sum(j, a[j]/b[j]); reduce(max, j, 2*a[j]*b[j]); (a[i] > 0) + (b[i] > 0)
"""
EXPRESSIONS = [each.strip() for line in VALUES.strip().splitlines() for each in line.split(";")]


def loopy_kernel(*args):
    return lp.make_kernel(*args, lang_version=(2018, 2))


def by_loopy(kernel, **arguments):
    queue = get_device("cpu").queue
    return lp.set_options(kernel, return_dict=True).executor(queue.context)(queue, **arguments)[1]


@pytest.mark.parametrize(
    ("inputs", "output"),
    [("iii", "i"), ("iii", None), ("BbB", "q"), ("hqI", "d"), ("fid", None), ("fff", "i")],
)
def test_values_and_types(inputs, output):
    names = [f"y{k}" for k in range(len(EXPRESSIONS))]
    lines = [f"{y}[i] = {e}".replace("j", f"j{y}") for y, e in zip(names, EXPRESSIONS)]
    if "f" in inputs:
        lines = [line for line in lines if "//" not in line]
    reduced = ",".join(["i", *(f"j{y}" for y, e in zip(names, EXPRESSIONS) if "j" in e)])
    kernel = loopy_kernel(f"{{[{reduced}]: 0<={reduced}<4}}", lines)
    if output:
        kernel = lp.add_dtypes(kernel, {line.partition("[")[0]: np.dtype(output) for line in lines})
    arrays = {n: np.array(v).astype(t) for n, v, t in zip("abc", (A, B, C), inputs)}
    expected = by_loopy(kernel, **arrays)
    for found in (interpret(kernel, **arrays), pf.compile(kernel)(**arrays)._asdict()):
        for line in lines:
            name = line.partition("[")[0]
            assert found[name].dtype == expected[name].dtype, line
            np.testing.assert_allclose(found[name], expected[name], rtol=2e-7, err_msg=line)


def test_an_integer_quotient_wherever_the_kernel_goes():
    kernel = loopy_kernel("{[i]: 0<=i<n}", "y[i] = c[i]*(a[i]/b[i])")
    kernel = lp.add_dtypes(kernel, {"y": np.int32})
    arrays = {name: np.full(3, value, np.int32) for name, value in zip("cab", (2, 5, 2))}
    typed = pf.add_dtypes(kernel, {"a,b,c": np.int32})
    for same in (kernel, pf.split_iname(kernel, "i", 2), pf.split_iname(typed, "i", 2)):
        assert pf.jit(same)(**arrays).tolist() == [4] * 3
    assert pf.Program([pf.Call(kernel)])(**arrays).tolist() == [4] * 3


def test_a_kernel_keeps_its_arithmetic_through_to_loopy():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = a[i] + a[i]")
    assert pf.compile(kernel.to_loopy())(a=np.uint8([200])).tolist() == [144]


def test_the_last_of_equal_values_wins_an_argmax():
    kernel = loopy_kernel("{[k]: 0<=k<n}", "v, at = argmax(k, x[k], k)")
    x = np.array([3.0, 1.0, 3.0, np.nan])
    expected, found = by_loopy(kernel, x=x), pf.jit(kernel)(x=x)
    assert (found.v, found.at) == (expected["v"], expected["at"]) == (3, 2)
