"""Regrouping an accumulation keeps its terms' types, and what it assumes of them is checked."""

import pickle

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.loopy_io.from_loopy import as_kernel

N = 1000
RANDOM = np.random.default_rng(0)
ARRAYS = {
    "a": RANDOM.integers(100, 256, N).astype(np.uint8),
    "b": RANDOM.integers(100, 256, N).astype(np.uint8),
    "c": RANDOM.integers(-128, -100, N).astype(np.int8),
    "u": np.full(N, 3, np.uint32),
    "x": np.full(N, 2.0),
}
a, b, c, u, x = ARRAYS.values()
TOTALS = {
    "s[0] = s[0] + (x[i] > 0) + (x[i] > 1)": 2 * N,
    "s[1] = s[1] + a[i] - b[i]": np.int64(a).sum() - np.int64(b).sum(),
    "s[2] = s[2] + (a[i] + b[i]) + c[i] + c[i]": np.int64(a + b).sum() + 2 * np.int64(c).sum(),
    "s[3] = a[i] + b[i] + s[3] - c[i]": np.int64(a + b).sum() - np.int64(c).sum(),
    "s[4] = -a[i] + s[4]": np.int64(-a).sum(),
    "f[0] = f[0] - u[i]": -3 * N,
    "f[1] = f[1] + a[i] + b[i]": np.int64(a).sum() + np.int64(b).sum(),
    "f[2] = f[2] - (x[i] > 0) - (x[i] > 1)": -2 * N,
    "g[0] = g[0]*(c[i] | 1)*(c[i] | 1)": np.prod(np.int64(c | 1) ** 2),
}
SCHEDULES = {
    "automatic": pf.jit,
    "lanes": lambda k: pf.compile(pf.tag_inames(k, "i:vec")),
    "groups": lambda k: pf.compile(pf.split_iname(k, "i", 64, outer_tag="g.0", inner_tag="l.0")),
    "partial totals": lambda k: pf.compile(pf.partial_totals(pf.split_iname(k, "i", 8), "i_inner")),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_terms_are_converted_before_they_are_regrouped(schedule):
    totals = {"s": np.zeros(5, np.int64), "f": np.zeros(3), "g": np.ones(1, np.int64)}
    SCHEDULES[schedule](pf.make_kernel("{[i]: 0<=i<n}", "\n".join(TOTALS)))(**ARRAYS, **totals)
    assert [int(v) for array in totals.values() for v in array] == list(TOTALS.values())


def test_totals_in_registers_and_in_rows():
    kernel = pf.make_kernel(
        "{[k,i,j]: 0<=k<n and 0<=i<2 and 0<=j<16}", "y[i,j] = y[i,j] + a[k,i] - b[k,j]"
    )
    left, right = np.ones((100, 2), np.uint8), np.full((100, 16), 2, np.uint8)
    tagged = pf.tag_inames(kernel, "i:unr, j:vec")
    for run in (pf.compile(tagged), pf.jit(kernel)):
        y = np.zeros((2, 16), np.int64)
        run(a=left, b=right, y=y)
        np.testing.assert_array_equal(y, -100)


def test_a_reduction_negates_its_term_as_numpy_does():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y = sum(i, -a[i])")
    assert interpret(kernel, a=a)["y"] == pf.jit(kernel)(a=a) == (-a).sum()
    assert interpret(as_kernel(kernel.to_loopy()), a=x)["y"] == -2 * N


FRACTIONS = np.array([[0.5, -1.5], [3.5, 0.5]])


def total(text="s[0] = s[0] + x[i,j]"):
    return pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", text)


def fused(kernel):
    return pf.fuse_kernels([pf.make_kernel("{[k]: 0<=k<1}", "s[k] = s[k] + 0"), kernel])


@pytest.mark.parametrize(
    "later",
    [
        lambda k: k,
        lambda k: pickle.loads(pickle.dumps(k)),
        lambda k: pf.replay(total(), k.steps),
        lambda k: pf.buffer_array(pf.split_iname(k, "i", 2), "s", []),
        lambda k: as_kernel(k.to_loopy()),
        fused,
    ],
)
def test_a_new_order_is_refused_at_types_that_make_it_matter(later):
    kernel = later(pf.prioritize_loops(total(), "j,i"))
    assert interpret(kernel, s=np.zeros(1), x=FRACTIONS)["s"] == 3
    assert interpret(kernel, s=np.zeros(1, int), x=np.ones((2, 2), np.uint8))["s"] == 4
    message = r"'s' is int64, so it is truncated .* prioritize_loops\(\"j,i\"\) .* pf.add_dtypes"
    for run in (lambda **given: interpret(kernel, **given), pf.compile(kernel), pf.jit(kernel)):
        with pytest.raises(pf.ArgumentError, match=message):
            run(s=np.zeros(1, int), x=FRACTIONS)
    with pytest.raises(pf.IllegalTransform, match=message):
        pf.add_dtypes(kernel, {"s": np.int64, "x": np.float64})


def test_an_assumption_is_part_of_the_fingerprint_but_its_step_is_not():
    swapped = pf.prioritize_loops(total(), "j,i")
    assert pf.prioritize_loops(swapped, "i,j") != total()
    assert pf.prioritize_loops(total(), ["j", "i"]) == swapped


def test_a_temporary_that_is_declared_later_is_checked():
    text = "<> t = 0 {id=start} \n for i, j \n t = t + x[i,j] \n end \n y[0] = t"
    swapped = pf.prioritize_loops(total(text), "j,i")
    with pytest.raises(pf.IllegalTransform, match="'t' is int32, so it is truncated"):
        pf.add_dtypes(swapped, {"t": np.int32, "x": np.float32})


@pytest.mark.parametrize(
    ("value", "s", "x"),
    [("max(s[0], x[i,j])", np.int8, np.int64), ("s[0] + x[i,j]", bool, np.int8)],
)
def test_a_store_that_wraps_a_maximum_or_makes_a_bool_keeps_its_order(value, s, x):
    with pytest.raises(pf.IllegalTransform):
        pf.prioritize_loops(pf.add_dtypes(total(f"s[0] = {value}"), {"s": s, "x": x}), "j,i")


def test_a_parallel_total_is_refused_at_types_that_truncate():
    kernel = pf.tag_inames(total(), "i:g.0")
    with pytest.raises(pf.ArgumentError, match=r"'s' is int64, .* The tag g.0 on i"):
        pf.compile(kernel)(s=np.zeros(1, int), x=FRACTIONS)


def test_jit_keeps_the_order_when_a_python_scalar_makes_fractions():
    values = np.random.default_rng(1).integers(-9, 10, (70, 300))
    wanted = 0
    for value in values.flat:
        wanted = int(wanted + 0.75 * value)
    s = np.zeros(1, int)
    pf.jit(total("s[0] = s[0] + c*x[i,j]"))(s=s, c=0.75, x=values)
    assert s[0] == wanted


def test_generated_code_is_refused_at_types_that_make_the_order_matter():
    text = "s[0] = s[0] + c*x[i,j]"
    swapped = pf.prioritize_loops(pf.add_dtypes(total(text), {"s,x": np.int64}), "j,i")
    assert pf.generate_code(pf.add_dtypes(swapped, {"c": np.int32}))
    with pytest.raises(pf.IllegalTransform, match="truncated"):
        pf.generate_code(pf.add_dtypes(swapped, {"c": np.float32}))
    with pytest.raises(pf.ArgumentError, match="truncated"):
        pf.fix_parameters(swapped, c=0.5)


def test_halves_are_added_in_the_type_of_their_total():
    large, s = np.full(N, 60000, np.float16), np.zeros(1)
    pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "s[0] = s[0] + h[i] + h[i]"))(s=s, h=large)
    assert s[0] == 120000 * N


def test_copies_of_flags_leave_the_elements_that_get_no_update():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "h[ix[i]] = h[ix[i]] or w[i]")
    copied = pf.privatize_scatter(pf.chunk_iname(kernel, "i", 2), "i_outer")
    data = {"ix": np.array([0, 2, 2]), "w": np.array([True, False, False])}
    assert interpret(copied, h=np.array([False, True, False]), **data)["h"].tolist() == [1, 1, 0]
    with pytest.raises(pf.ArgumentError, match="even where no update runs"):
        interpret(copied, h=np.array([0, 5, 0]), **data)
    many = {name: np.resize(array, 1 << 17) for name, array in data.items()}
    assert pf.jit(kernel)(h=np.array([0, 5, 0]), **many).tolist() == [1, 5, 0]


def test_a_flag_keeps_its_value_where_data_skips_every_update():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[0] = y[0] or x[i] > 0 {if=m[i] > 0}")
    data = {"x": np.ones(1 << 17), "m": np.zeros(1 << 17)}
    assert pf.jit(kernel)(y=np.array([5.0]), **data) == 5
    in_groups = pf.compile(pf.split_iname(kernel, "i", 64, outer_tag="g.0"))
    assert not in_groups(y=np.array([False]), **data)
    with pytest.raises(pf.ArgumentError, match="even where no update runs"):
        in_groups(y=np.array([5]), **data)
