"""`use_instruction` takes a sub-nest only if it is the instruction's."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime.devices import get_device

PAIRS = pf.HardwareInstruction(
    "add2",
    {"e": 2},
    "y[e] = y[e] + x[e]",
    [{"y": "float32", "x": "float32"}],
    code={"opencl": "($y)[0] += ($x)[0]; /* add2 */ ($y)[1] += ($x)[1]"},
)


def in_pairs(text, length=2, dtype=np.float32):
    kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<n}", text), {"a": dtype, "b": dtype})
    return pf.split_iname(kernel, "i", length)


def test_a_users_instruction_runs_where_it_is_whole():
    kernel = pf.use_instruction(in_pairs("b[i] = a[i] + b[i]"), PAIRS, "i_inner")
    assert kernel.steps[-1].evidence == "asserted"
    assert "add2" in pf.generate_code(kernel)
    assert "add2" not in pf.generate_code(kernel, target="cuda")
    a = np.arange(7, dtype=np.float32)
    assert_array_equal(pf.compile(kernel)(a=a, b=10 * a), 11 * a)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (("b[i] = b[i] - a[i]",), "does not compute"),
        (("b[i] = b[i] + b[i+1] + 0*a[i]",), "does not compute"),
        (("b[i] = b[i] + a[2*i]",), "does not lie in memory"),
        (("b[i] = b[i] + a[i]", 3), "must count from 0, to 2"),
        (("b[i] = b[i] + a[i]", 2, np.float64), "no operands of the types"),
        (("b[i] = b[i] + a[i] {if=a[i] > 0}",), "data decides"),
    ],
)
def test_another_nest_is_refused(kernel, message):
    with pytest.raises(pf.TransformError, match=message):
        pf.use_instruction(in_pairs(*kernel), PAIRS, "i_inner")


def test_a_misspelt_instruction_or_operand_is_named():
    with pytest.raises(pf.TransformError, match="mma.m16n8k16"):
        pf.use_instruction(in_pairs("b[i] = a[i]"), "mma.m16n8k1", "i_inner")
    with pytest.raises(pf.TransformError, match="must name one of y, x"):
        pf.HardwareInstruction("f", {"e": 2}, "y[e] = x[e]", [], code={"c": "f($z)"})


@pytest.mark.parametrize("dtypes", [("i1", "i1"), ("u1", "i1")])
def test_products_of_bytes_use_the_cpus_dot_products(dtypes):
    if not get_device().target.has_byte_dots:
        pytest.skip("this CPU has none")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, s, "u1").view(t) for s, t in zip([(43, 70), (70, 50)], dtypes))
    a[0], b[:, 0] = np.iinfo(a.dtype).min or 255, -128
    product = pf.jit(lambda a, b: a.astype(np.int32) @ b.astype(np.int32))
    assert_array_equal(product(a, b), product.__wrapped__(a, b))
    assert "pf_dot4" in product.variants[0].source
