"""Only the terms of sums over a loop become multiply-adds."""

import pickle
import re
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.ir.fp_contract import with_fp_contract
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import AutomaticVariants, schedule_contracted

LINE, CUBE = "{[i]: 0<=i<n}", "{[i,j,k]: 0<=i,j,k<n}"
A = np.random.default_rng(0).random(101)


def typed(domain, text, dtype=np.float64):
    kernel = pf.make_kernel(domain, text)
    return pf.add_dtypes(kernel, dict.fromkeys(set(re.findall(r"(\w+)\[", text)), dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_operation_rounds_as_in_numpy(dtype):
    text = """
    u[i] = sqrt(a[i]*a[i] - b[i]*b[i])
    v[i] = v[i] + a[i]*b[i]
    <> t = a[i]**2
    t = t - b[i]**2
    w[i] = t
    s[0] = s[0] + (a[i]*a[i] - b[i]*b[i])
    """
    a = A.astype(dtype)
    run = pf.compile(pf.tag_inames(pf.make_kernel(LINE, text), "i:vec"))
    found = run(a=a, b=a, v=-a * a, s=np.zeros(1, dtype))
    for values in found:
        assert_array_equal(values, 0)


def test_a_recomputed_value_equals_its_own_extreme():
    def both(x, keep):
        s = np.where(keep, x, np.finfo("f").min) * 128**-0.5
        e = np.exp(s - s.max(-1, keepdims=True))
        t = x * 0.1
        return e / e.sum(-1, keepdims=True), np.sqrt(t - t.min())

    x, keep = A[:100].astype("f4").reshape(2, 50) + 3, np.array([[False], [True]])
    for found, wanted in zip(pf.jit(both)(x, keep), both(x, keep)):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_function_gives_the_same_in_a_vector_and_outside(dtype):
    names = ["exp", "log", "tanh", "erf", "sin", "cos", "exp2", "atan", "sinh"]
    calls = [*(f"{name}(x[i])" for name in names), "x[i]**1.7", "atan2(x[i], 3)", "sin(1e7*x[i])"]
    text = "\n".join(f"y{n}[i] = {call}" for n, call in enumerate(calls))
    text += "\n" + text.replace("[i]", "[j]").replace("y", "z")
    kernel = pf.tag_inames(pf.make_kernel([LINE, "{[j]: 0<=j<n}"], text), "i:vec")
    found = pf.compile(kernel)(x=np.linspace(0.1, 9, 4000, dtype=dtype))
    for n, call in enumerate(calls):
        assert_array_equal(getattr(found, f"y{n}"), getattr(found, f"z{n}"), call)


def test_a_written_fma_rounds_once():
    kernel = pf.make_kernel(LINE, "y[i] = fma(a[i], a[i], -a[i]*a[i])")
    wanted = [float(Fraction(a) ** 2 - Fraction(a * a)) for a in A]
    assert pf.compile(kernel)(a=A).tolist() == interpret(kernel, a=A)["y"].tolist() == wanted


@pytest.mark.parametrize(
    ("domain", "text", "is_fused"),
    [
        (CUBE, "c[i,j] = sum(k, a[i,k]*b[k,j])", True),
        (CUBE, "c[i,j] = sum(k, (a[i,k] - b[j,k])**2)", True),
        (CUBE, "c[i,j] = c[i,j] + a[i,k]*b[j,k] + b[i,k]*a[j,k]", True),
        (
            "{[k,i,j]: 0<=k<n and k<i,j<n}",
            "a[i,k] = a[i,k]/a[k,k]\na[i,j] = a[i,j] - a[i,k]*a[k,j]",
            True,
        ),
        (LINE, "y[i] = y[i] + a[i]*b[i]", False),
        (LINE, "s[0] = s[0] + sqrt(a[i]*b[i] - 1)", False),
        (LINE, "s[0] = s[0] + a[i]*b[i]\ny[i] = s[0]", False),
        (LINE, "s[0] = s[0] + s[0]*a[i]", False),
        ("{[t,i]: 0<=t,i<n}", "for t,i\nv[i] = v[i] - 2*x[i]\nx[i] = x[i] + 3*v[i]\nend", False),
    ],
)
def test_what_counts_as_a_sum_over_a_loop(domain, text, is_fused):
    kernel = typed(domain, text)
    assert ("pf_multiply_add" in pf.generate_code(kernel)) == is_fused
    assert ("fma(" in pf.generate_code(kernel, "cuda")) == is_fused


@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_scheduled_product_keeps_its_multiply_adds(target, dtype):
    kernel = pf.autoschedule(typed(CUBE, "c[i,j] = sum(k, a[i,k]*b[k,j])", dtype), target)
    source = pf.generate_code(kernel, "cuda" if target == "cuda" else "opencl")
    assert re.search(r"c_sum.*(pf_multiply_add_\w+|fma)\(", source)


def test_contract_allows_them_everywhere():
    kernel = typed(LINE, "y[i] = a[i]*a[i] - b[i]")
    assert with_fp_contract(kernel).fingerprint != kernel.fingerprint
    for run in (pf.compile(kernel, contract=True), pf.jit(contract=True)(kernel)):
        source = pickle.loads(pickle.dumps(run)).variant(a=A, b=A).source
        assert "pf_multiply_add" in source and "CONTRACT OFF" not in source
    for contract in (False, True):
        traced = pf.jit(lambda a, b: a * a - b, contract=contract)
        np.testing.assert_allclose(traced(A, -A), A * A + A, rtol=1e-15)
        assert ("pf_multiply_add" in traced.variants[0].source) == contract


def test_contract_keeps_the_schedule_for_special_sizes():
    x = np.ones((1 << 16, 8), np.float32)
    loops = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[i,j]*x[i,j] + 1")
    variants = partial(AutomaticVariants, schedule=schedule_contracted)
    variant = CompiledKernel(loops, None, True, variants).variant(x=x)
    assert variant.signature.sizes == {"m": 8} and "pf_multiply_add" in variant.source


def test_a_kernel_matches_itself_where_a_determinant_is_zero():
    text = "y[e] = 1/(X[c[e,0],0]*X[c[e,1],1] - X[c[e,1],0]*X[c[e,0],1])"
    kernel = pf.add_dtypes(pf.make_kernel("{[e]: 0<=e<n}", text), {"X": "f8", "c": "i4"})
    c = np.array([[0, 0], [0, 1], [2, 2]], "i4")
    X = A[:6].reshape(3, 2)
    pf.auto_test_vs_ref(kernel, kernel, parameters={"c": c, "X": X})
    assert np.isposinf(pf.jit(kernel)(c=c, X=X)).tolist() == [True, False, True]
