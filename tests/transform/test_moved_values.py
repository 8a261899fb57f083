"""A value means the same after a step has moved it into another expression, or out of one."""

import pickle

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.loopy_io.from_loopy import as_kernel

A, B = np.array([200, 3, 255, 0], np.uint8), np.array([100, 4, 255, 1], np.uint8)
TABLE = np.arange(1000) * 3
WIDE = np.array([5, 1000, -7, 0])
THIRDS = np.array([1, 2, 4, 5], np.float32) / 3


def kernel_of(text):
    table = [lp.GlobalArg("lut", shape=1000)] if "lut" in text else []
    return pf.make_kernel("{[i]: 0<=i<n}", text, [*table, ...])


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(found[name], array, strict=True, err_msg=name)


INLINED = {
    "wraps in a subscript": ("<> t = a[i] + b[i] \n y[i] = lut[t]", {"a": A, "b": B}),
    "wraps before a division": ("<> t = (a[i] + b[i])//2 \n y[i] = lut[t + 1]", {"a": A, "b": B}),
    "wraps in a target": ("<> t = a[i] + 100 \n lut[t] = i", {"a": A}),
    "a hash": ("<> t = a[i]*1000003 \n y[i] = lut[t % 997]", {"a": np.uint32(A) << 20}),
    "a narrow scalar": ("<> t = c + c \n y[i] = lut[t] + a[i]", {"c": np.uint8(200), "a": A}),
    "a declared counter": ("<int32> t = i*1000000007 \n y[i] = t % 7 + a[i]", {"a": A}),
    "a declared index": ("<uint8> t = i*100 \n y[i] = lut[t] + a[i]", {"a": A}),
    "a declared remainder": ("<int32> t = i*1000000007 \n y[i] = lut[t % 7] + a[i]", {"a": A}),
    "a strong counter": ("<int64> t = i \n y[i] = t*x[i]", {"x": THIRDS}),
    "a strong fraction": ("<float64> t = i/3 \n y[i] = t*x[i]", {"x": THIRDS}),
    "a rounded half": ("<float16> t = x[i]*3 \n y[i] = t - 1", {"x": np.float16(THIRDS)}),
    "a negative term": ("<> t = -a[i] \n y[i] = w[i] + t", {"a": A, "w": WIDE}),
    "a negative multiple": (
        "<> t = -2*a[i] \n y[i] = w[i] + t",
        {"a": np.int8(A * 0 + 64), "w": WIDE},
    ),
    "a supplied output": ("t[i] = x[i]/2 \n y[i] = 2*t[i]", {"x": WIDE, "t": WIDE * 0}),
    "a wider output": ("t[i] = x[i] \n y[i] = t[i]/3", {"x": THIRDS, "t": np.zeros(4)}),
    "a weak output": ("t[i] = i/3 \n y[i] = t[i]*x[i]", {"x": THIRDS}),
    "a half output": ("t[i] = x[i]*3 \n y[i] = t[i] - 1", {"x": np.float16(THIRDS)}),
    "an output as an index": ("t[i] = w[i] \n y[i] = lut[t[i]]", {"w": WIDE, "t": A * 0}),
    "a constant for an iname": ("t[i] = i + a[i] \n y[i] = t[0] + 100", {"a": A}),
}


@pytest.mark.parametrize("case", INLINED)
def test_inlining_keeps_the_value_whenever_the_types_are_given(case):
    text, arguments = INLINED[case]
    kernel = kernel_of(text)
    arguments = arguments | ({"lut": TABLE} if "lut" in text else {})
    dtypes = {name: value.dtype for name, value in arguments.items()}
    wanted = interpret(kernel, **arguments)
    untyped = pf.assignment_to_subst(kernel, "t")
    typed = pf.assignment_to_subst(pf.add_dtypes(kernel, dtypes), "t")
    for inlined in (pickle.loads(pickle.dumps(untyped)), pf.add_dtypes(untyped, dtypes), typed):
        assert {step.evidence for step in inlined.steps} == {"proved"}
        assert_same(interpret(inlined, **arguments), wanted)


@pytest.mark.parametrize("run", [pf.compile, pf.jit])
def test_inlined_values_on_a_device(run):
    kernel = kernel_of(
        """
        <> t = (a[i] + b[i])//2
        <int32> h = i*1000003
        <> minus = -a[i]
        u[i] = w[i]/2
        y[i] = lut[t] + h % 7 + lut[h % 11] + minus + 2*u[i]
        """
    )
    for name in ("t", "h", "minus", "u"):
        kernel = pf.assignment_to_subst(kernel, name)
    a, b, w = (np.resize(array, 5000) for array in (A, B, WIDE))
    h, u = np.int32(np.arange(5000) * 1000003), np.zeros(5000, np.int64)
    y = np.zeros(5000, np.int64)
    run(kernel)(a=a, b=b, w=w, lut=TABLE, u=u, y=y)
    np.testing.assert_array_equal(
        y, TABLE[(a + b) // 2] + h % 7 + TABLE[h % 11] + (-a) + 2 * np.int64(w / 2)
    )


def test_an_index_from_data_stands_for_an_iname_with_its_type():
    kernel = pf.make_kernel(
        "{[i,j]: 0<=i<256 and 0<=j<n}", "<> t[i] = i + i \n y[j] = t[a[j]]", [...]
    )
    found = interpret(pf.assignment_to_subst(kernel, "t"), a=A)["y"]
    np.testing.assert_array_equal(found, 2 * np.int64(A))


def test_a_declared_index_stays_affine():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "<int32> t = (i + 1) % n \n y[i] = x[t] + x[n-1]")
    assert "x[(i + 1) % n]" in str(pf.assignment_to_subst(kernel, "t"))


def test_loopy_gets_a_cast_where_the_types_are_declared():
    inlined = pf.assignment_to_subst(kernel_of("<> t = a[i] + b[i] \n y[i] = lut[t]"), "t")
    typed = pf.add_dtypes(inlined, {"a,b": np.uint8, "lut": np.int64})
    back = as_kernel(typed.to_loopy())
    np.testing.assert_array_equal(interpret(back, a=A, b=B, lut=TABLE)["y"], TABLE[A + B])


@pytest.mark.parametrize(
    "text", ["f(k) := a[k] + b[k] \n y[i] = lut[f(i)]", "f(k) := -a[k] \n y[i] = b[i]/1 + f(i)"]
)
def test_precomputing_is_refused_at_types_that_would_wrap_around(text):
    kernel, table = kernel_of(text), {"lut": TABLE} if "lut" in text else {}
    stored = pf.precompute(kernel, "f")
    wide = {"a": np.int64(A), "b": np.int64(B), **table}
    assert_same(interpret(stored, **wide), interpret(kernel, **wide))
    with pytest.raises(pf.ArgumentError, match=r"'a' is uint8, so .* The step precompute\("):
        pf.compile(stored)(**wide | {"a": A})
    with pytest.raises(pf.IllegalTransform, match="may wrap around"):
        pf.precompute(pf.add_dtypes(kernel, {"a,b": np.uint8}), "f")


def test_a_small_test_does_not_excuse_a_narrower_temporary():
    kernel = pf.add_dtypes(kernel_of("f(k) := k*k \n y[i] = f(i) + w[i]"), {"w": np.int64})
    with pytest.raises(pf.IllegalTransform, match="converts its value"):
        pf.precompute(kernel, "f", dtype=np.int16)


def test_a_buffer_of_halves_rounds_as_its_array_does():
    kernel = kernel_of("y[i] = x[i]/3 \n y[i] = y[i]*3 - x[i]")
    arguments = {"x": THIRDS, "y": np.zeros(4, np.float16)}
    buffered = pf.buffer_array(kernel, "y", [])
    assert_same(interpret(buffered, **arguments), interpret(kernel, **arguments))


def test_a_subtrahend_is_kept_or_packed_without_its_sign():
    kept = pf.make_kernel(
        "{[j]: 0<=j<n}", "<> s = sum(j, w[j] - pow(a[j], 2)) \n y[j] = s - pow(a[j], 2)"
    )
    assert_same(
        interpret(pf.reuse_values(kept, "j", "j_1"), a=A, w=WIDE),
        interpret(kept, a=A, w=WIDE),
    )
    distances = pf.make_kernel("{[i,j,k]: 0<=i,j,k<4}", "d[i,j] = sum(k, abs(w[i,k] - a[k,j]))")
    arguments = {"w": np.resize(WIDE, (4, 4)), "a": np.resize(A, (4, 4))}
    tiled = pf.tile_contraction(distances, "i,j,k", (2, 4), (4, 4, 4))
    assert_same(interpret(tiled, **arguments), interpret(distances, **arguments))


@pytest.mark.parametrize("case", ["wraps in a subscript", "a negative term", "a supplied output"])
def test_what_loopy_was_not_told_is_checked_when_the_kernel_comes_back(case):
    text, narrow = INLINED[case]
    kernel, table = kernel_of(text), {"lut": TABLE} if "lut" in text else {}
    back = as_kernel(pf.assignment_to_subst(kernel, "t").to_loopy())
    wide = {name: np.int64(value) for name, value in narrow.items() if name != "t"} | table
    assert_same(interpret(back, **wide), interpret(kernel, **wide))
    with pytest.raises(pf.ArgumentError, match=r"The step to_loopy\(\)"):
        interpret(back, **narrow, **table)


def test_fixed_parameters_keep_their_types():
    kernel = kernel_of("<> t = a[i] + n + 100 \n y[i] = lut[t] + c*b[i]")
    arrays = {"a": A, "b": np.full(4, 64, np.int8), "lut": TABLE}
    fixed = pf.fix_parameters(pf.assignment_to_subst(kernel, "t"), n=4, c=-2)
    assert_same(interpret(fixed, **arrays), interpret(kernel, c=-2, **arrays))


def test_fixing_a_parameter_checks_what_was_assumed_of_it():
    stored = pf.precompute(kernel_of("f(k) := c + c*a[k] \n y[i] = lut[f(i)]"), "f")
    with pytest.raises(pf.ArgumentError, match="'c' is uint8"):
        pf.fix_parameters(stored, c=np.uint8(200))


def test_a_rule_from_loopy_keeps_the_meaning_of_its_place():
    kernel = kernel_of("y[i] = lut[a[i] + b[i]] + (a[i] + b[i])")
    extracted = pf.checked(lp.extract_subst)(kernel, "f", "a[k] + b[k]", "k")
    found = interpret(extracted, a=A, b=B, lut=TABLE)["y"]
    np.testing.assert_array_equal(found, TABLE[np.int64(A) + B] + (A + B))


@pytest.mark.parametrize("case", ["wraps in a subscript", "a supplied output"])
def test_a_script_of_loopy_keeps_the_marks(case):
    text, arguments = INLINED[case]
    kernel, table = kernel_of(text), {"lut": TABLE} if "lut" in text else {}
    split = pf.checked(lp.split_iname)(pf.assignment_to_subst(kernel, "t"), "i", 2)
    assert_same(interpret(split, **arguments, **table), interpret(kernel, **arguments, **table))


def test_a_value_that_passed_through_a_boolean_array_stays_a_truth():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "z[i] = a[i] + 1 \n y[i] = 3*z[i]")
    for start in (kernel, pf.add_dtypes(kernel, {"z": bool, "a": int})):
        run = pf.compile(pf.assignment_to_subst(start, "z"))
        assert run(a=np.array([-1, 0, 5]), z=np.zeros(3, bool)).y.tolist() == [0, 3, 3]
