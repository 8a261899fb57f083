import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device

LINE = "{[i]: 0<=i<n}"
N = {"n": 100}
X_AND_Y = [lp.GlobalArg("x,y", shape="n"), ...]


def line(text, domain=LINE, arguments=X_AND_Y, **options):
    return pf.make_kernel(domain, text, arguments, **options)


def test_a_scheduled_matmul_passes_and_is_timed(capsys):
    knl = pf.make_kernel(
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])"
    )
    tiled = pf.split_iname(knl, "i", 16, outer_tag="g.0", inner_tag="l.0")
    report = pf.auto_test_vs_ref(knl, tiled, parameters={"m": 100, "n": 70, "p": 33})
    assert report.sizes[0] == {"m": 1, "n": 1, "p": 1}
    assert report.sizes[-1] == {"m": 100, "n": 70, "p": 33}
    assert min(len(report.timing.samples), len(report.reference_timing.samples)) >= 3
    assert capsys.readouterr().out == f"{report}\n"


@pytest.mark.parametrize(
    ("ref", "test", "message"),
    [
        ("0*x[i]", "1e-4*x[i]", "should be -?0.0"),
        ("1e-4*x[i]", "0*x[i]", r"y\[0\] is -?0.0"),
        ("abs(x[i])", "x[i]", r"y\[\d+\] is -"),
        ("1.0001*x[i]", "x[i]", "n=1, seed=5"),
        ("x[i] if i < 99 else 0", "x[i]", r"n=100.*\n.*y\[99\].*\n.*1 of 100"),
        ("sqrt(x[i])", "sqrt(abs(x[i]))", "should be nan"),
        ("x[i]/0.0", "x[i]", "should be -?inf"),
        ("x[i]", "y[i] + x[i]", r"y\[0\] is"),
    ],
)
def test_wrong_values_are_caught(ref, test, message):
    with pytest.raises(pf.MismatchError, match=message):
        pf.auto_test_vs_ref(line(f"y[i] = {ref}"), line(f"y[i] = {test}"), N, seed=5)


def test_a_short_output_is_caught():
    short = pf.make_kernel("{[i]: 0<=i<n-1}", "y[i] = x[i]")
    with pytest.raises(pf.MismatchError, match=r"'y' has shape \(0,\), and the reference's has"):
        pf.auto_test_vs_ref(line("y[i] = x[i]"), short, N)


def test_unwritten_and_overwritten_elements_are_caught():
    whole, part = line("y[i] = 0*x[i]"), line("y[i] = 0*x[i]", "{[i]: 1<=i<n}")
    with pytest.raises(pf.MismatchError, match=r"y\[0\] was not written"):
        pf.auto_test_vs_ref(whole, part, N)
    with pytest.raises(pf.MismatchError, match=r"y\[0\] was overwritten"):
        pf.auto_test_vs_ref(part, whole, N)
    pf.auto_test_vs_ref(part, part, N)


def test_a_missing_remainder_is_caught_at_ragged_sizes():
    whole_tiles = line("y[4*t + i] = x[4*t + i]", "{[t,i]: 0<=4t<=n-4 and 0<=i<4}")
    pf.auto_test_vs_ref(line("y[i] = x[i]"), whole_tiles, N, vary_sizes=False)
    with pytest.raises(pf.MismatchError, match="n=1,"):
        pf.auto_test_vs_ref(line("y[i] = x[i]"), whole_tiles, N)


@pytest.mark.parametrize("term", ["x[i]", "x[i]*x[i]"])
def test_long_sums_may_be_reassociated(term):
    total = pf.compile(pf.make_kernel(LINE, f"s = sum(i, {term})"))
    for seed in range(3):
        pf.auto_test_vs_ref(
            lambda x: np.sum(x if term == "x[i]" else x * x), total, {"n": 300_000}, seed=seed
        )
    with pytest.raises(pf.MismatchError):
        pf.auto_test_vs_ref(lambda x: np.sum((x if term == "x[i]" else x * x)[:18]), total, N)


def test_integers_are_exact_and_types_come_from_either_kernel():
    typed = line("y[i] = x[i] + 10**12", arguments=[lp.GlobalArg("x", np.int64, "n"), ...])
    with pytest.raises(pf.MismatchError, match=r"should be \d+\."):
        pf.auto_test_vs_ref(line("y[i] = x[i] + 10**12 + 1"), typed, N)


def test_nans_do_not_pass_for_a_match():
    norm = pf.compile(pf.make_kernel(LINE, "s = sum(i, sqrt(x[i]))"))
    pf.auto_test_vs_ref(lambda x: np.sqrt(x).sum(), norm, N)
    with pytest.raises(pf.MismatchError):
        pf.auto_test_vs_ref(lambda x: 2 * np.sqrt(x).sum(), norm, N, vary_sizes=False)
    with pytest.raises(pf.ArgumentError, match="all NaN"):
        pf.auto_test_vs_ref(lambda x: np.sqrt(x).sum(), norm, {"x": -np.ones(5, np.float32)})


def test_a_numpy_reference_may_update_in_place_and_give_several_outputs():
    knl = pf.compile(line("y[i] = y[i] + s*x[i]\nz[i] = x[i]"))

    def in_place(x, y, z, s):
        y += s * x
        z[:] = x

    pf.auto_test_vs_ref(in_place, knl, {"n": 9, "s": 2.0})
    pf.auto_test_vs_ref(lambda x, y, s: (y + s * x, x), knl, {"n": 9, "s": 2.0})
    with pytest.raises(pf.MismatchError, match=r"z\[0\]"):
        pf.auto_test_vs_ref(lambda x, y: {"y": y + 2 * x, "z": -x}, knl, {"n": 9, "s": 2.0})
    with pytest.raises(pf.ArgumentError, match="must return y, z"):
        pf.auto_test_vs_ref(lambda x: x, knl, {"n": 9, "s": 2.0})


def test_an_output_that_the_reference_lacks_is_reported():
    knl = pf.compile(line("y[i] = x[i]\nz[i] = 7"))
    report = pf.auto_test_vs_ref(lambda x: {"y": x}, knl, N, vary_sizes=False)
    assert report.uncompared == ("z",) and str(report).endswith("the reference lacks them: z")
    with pytest.raises(pf.ArgumentError, match="'z' must be numbers, not None"):
        pf.auto_test_vs_ref(lambda x: (x, None), knl, N)


def test_index_arrays_and_sizes_that_were_left_out_are_made_up():
    report = pf.auto_test_vs_ref(lambda x, ix: x[ix], pf.make_kernel(LINE, "y[i] = x[ix[i]]"))
    assert len(report.sizes) > 5


def test_given_arrays_fix_their_sizes_and_stay_unchanged():
    y = np.arange(6.0)
    knl = pf.make_kernel("{[i,t]: 0<=i<n and 0<=t<m}", "for t\ny[i] = 2*y[i]\nend")
    report = pf.auto_test_vs_ref(lambda y, m: y * 2**m, knl, {"y": y, "m": 3})
    assert {sizes["n"] for sizes in report.sizes} == {6}
    assert len({sizes["m"] for sizes in report.sizes}) > 1
    assert y.tolist() == [0, 1, 2, 3, 4, 5]


def test_loopys_call_with_loopys_kernels(capsys):
    knl = lp.make_kernel(LINE, "y[i] = 2*x[i]", assumptions="n mod 4 = 0", lang_version=(2018, 2))
    split = lp.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0")
    context = get_device("cpu").context
    report = pf.auto_test_vs_ref(
        split, context, [knl, split], op_count=[1], op_label=["GFlop"], parameters={"n": 40_000}
    )
    assert len(report.timings) == 2
    assert all(sizes["n"] % 4 == 0 for sizes in report.sizes)
    assert "GFlop/s" in capsys.readouterr().out
    quickly = {"vary_sizes": False, "print_code": False}
    report = pf.auto_test_vs_ref(knl, context, split, [1], ["MB"], {"n": 8}, **quickly)
    assert report.sizes == ({"n": 8},) and "MB/s" in capsys.readouterr().out
    with pytest.raises(pf.MismatchError):
        pf.auto_test_vs_ref(knl, context, test_prog=line("y[i] = x[i]"), **quickly)


def test_mistakes_in_the_call_are_named():
    knl = line("y[i] = x[i]", assumptions="n >= 4")
    with pytest.raises(pf.ArgumentError, match="no argument 'nn'"):
        pf.auto_test_vs_ref(knl, knl, {"nn": 5})
    with pytest.raises(pf.ArgumentError, match="no argument 'xs'"):
        pf.auto_test_vs_ref(lambda xs: xs, knl, N)
    with pytest.raises(pf.ArgumentError, match="by name"):
        pf.auto_test_vs_ref(np.negative, knl, N)
    with pytest.raises(pf.ArgumentError, match="assumption"):
        pf.auto_test_vs_ref(knl, knl, {"n": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 5}, "no option 'n'"),
        ({"parameters": [5]}, "parameters takes a dict"),
        ({"parameters": {"n": 2**55}, "vary_sizes": False}, "don't fit in memory"),
        ({"seed": None}, "seed must be"),
        ({"rtol": float("nan")}, "rtol must be"),
        ({"atol": "1e-3"}, "atol must be"),
        ({"op_count": 3}, "Give lists"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(pf.ArgumentError, match=message):
        pf.auto_test_vs_ref(line("y[i] = x[i]"), line("y[i] = x[i]"), **options)


@pytest.mark.parametrize(
    ("text", "given", "least"),
    [
        ("y[c[e]] = y[c[e]] + v[e]", {"c": [0, 5, 2]}, 6),
        ("y[c[e]] = y[c[e]] + v[e]", {"c": [0, 5, 2], "y_shape0": 6}, 6),
        ("z[e] = y[2*c[e] + 1]", {"c": [0, 500, 2]}, 1002),
        ("z[e] = y[c[e] % y_shape0]", {"c": [0, 2**30, 2]}, 1),
    ],
)
def test_given_indices_size_the_arrays_that_they_index(text, given, least):
    knl = pf.make_kernel("{[e]: 0<=e<n}", text, [lp.GlobalArg("y", shape="y_shape0"), ...])
    report = pf.auto_test_vs_ref(knl, knl, parameters=given, quiet=True)
    assert min(sizes["y_shape0"] for sizes in report.sizes) == least


def test_given_row_starts_and_columns_size_a_sparse_product():
    knl = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[e]: lo<=e<hi}"],
        "<> lo = starts[i]\n<> hi = starts[i+1]\ny[i] = sum(e, v[e]*x[c[e]])",
    )
    given = {"starts": [0, 40, 90], "c": np.arange(90) * 2}
    report = pf.auto_test_vs_ref(knl, knl, parameters=given, quiet=True)
    assert report.sizes[-1]["x_shape0"] == 179
    report = pf.auto_test_vs_ref(knl, knl, parameters={"starts": [0, 40, 90]}, quiet=True)
    assert report.sizes[-1]["v_shape0"] == 90
