"""`fuse_reductions` keeps the results of a maximum and its sums, at special values too."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

DOMAIN = "{[i,j,k,l,e]: 0<=i<n and 0<=j,k,l<m and 0<=e<2}"
TOP = "<> top = max(j, x[i,j])"
TOTAL = "<> total = sum(k, exp(x[i,k] - top))"


def kernel(*lines, domain=DOMAIN):
    return pf.make_kernel(domain, "\n".join(["for i", *lines, "end"]))


def rows():
    x = np.random.default_rng(0).normal(0, 3, (8, 7))
    x[0] = np.arange(7) * 400.0  # without the maximum, exp overflows
    x[1, :4] = x[2] = x[3, 5] = -np.inf
    x[4, 4], x[5, 1], x[6] = np.inf, np.nan, 0
    return x


CHAINS = {
    "log-sum-exp": ("j,k", [TOP, TOTAL, "y[i] = top + log(total)"]),
    "softmax times a matrix": (
        "j,k,l",
        [TOP, TOTAL, "y[i,e] = sum(l, exp(x[i,l] - top)/total*v[l,e])"],
    ),
    "rows between the loops": (
        "j,j_1,k,k_1,l",
        [
            "for j\n <> s[j] = 2*x[i,j]\n end",
            "<> top = max(j, s[j])",
            "for k\n <> p[k] = exp(s[k] - top)\n end",
            "<> inverse = 1/sum(k, p[k])",
            "y[i,e] = sum(l, inverse*p[l]*v[l,e])",
        ],
    ),
    "a factor for each column": (
        "j,k,l",
        [
            TOP,
            TOTAL,
            "for e\n <> w = v[m - 1,e]\n y[i,e] = sum(l, w/total*exp(x[i,l] - top)**2)\n end",
        ],
    ),
    "a guarded maximum": (
        "j,k",
        [TOP, "<> safe = top if top > -inf else 0", "y[i] = sum(k, exp(x[i,k] - safe))"],
    ),
    "a clamped maximum": (
        "j,k",
        [TOP, "<> safe = max(top, -1e30)", "y[i] = sum(k, exp(x[i,k] - safe))"],
    ),
    "a scaled norm": (
        "j,k",
        ["<> top = max(j, abs(x[i,j]))", "y[i] = top*sqrt(sum(k, (x[i,k]/top)**2))"],
    ),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("block", [1, 3])
def test_the_result_stays(name, block):
    inames, lines = CHAINS[name]
    before = kernel(*lines)
    after = pf.fuse_reductions(before, inames, block)
    assert after.steps[-1].evidence == "proved"
    x, v = rows(), np.random.default_rng(1).normal(size=(7, 2))
    if name == "a guarded maximum":
        x[4, 4] = 1
    arguments = {"x": x, "v": v} if "v" in before.entry.arg_dict else {"x": x}
    with np.errstate(all="ignore"):
        expected, found = (interpret(each, **arguments)["y"] for each in (before, after))
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("weight", ["exp(x[i,l] - top)/total", "exp(x[i,l] - top)"])
@pytest.mark.parametrize("size", [3e38, 1e-37])
def test_partial_sums_stay_in_range(weight, size):
    """The first block's weights are 1 until the second has the maximum."""
    before = kernel(TOP, TOTAL, f"y[i,e] = sum(l, {weight}*v[l,e])")
    x, v = np.float32([[0] * 6 + [9]]), np.full((7, 2), size, np.float32)
    fused = pf.fuse_reductions(before, "j,k,l", 4)
    for each in (fused, pf.fuse_reductions(pf.fix_parameters(before, m=7), "j,k,l", 4)):
        found = interpret(each, x=x, v=v)["y"]
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, interpret(before, x=x, v=v)["y"], rtol=1e-6)


def test_a_weighted_sum_in_float16_is_refused():
    before = kernel(TOP, "y[i] = 0", "for k\n y[i] = y[i] + exp(x[i,k] - top)*v[k]\n end")
    arrays = {"x": np.ones((2, 3), np.float16), "v": np.ones(3, np.float16)}
    with pytest.raises(pf.ArgumentError, match="range is too small"):
        pf.compile(pf.fuse_reductions(before, "j,k"))(**arrays)
    with pytest.raises(pf.TransformError, match="range is too small"):
        pf.fuse_reductions(pf.add_dtypes(before, {"y": np.float16}), "j,k")


def test_rows_shrink_to_a_block():
    inames, lines = CHAINS["rows between the loops"]
    temporaries = pf.fuse_reductions(kernel(*lines), inames, 16).nest.temporaries
    assert temporaries["s"].shape == temporaries["p"].shape == (16,)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([TOP, "y[i] = sum(k, exp(2*x[i,k] - top))"], "not as a factor"),
        ([TOP, "y[i] = sum(k, x[i,k] - top)"], "not as a factor"),
        ([TOP, "y[i] = sum(k, 1/exp(x[i,k] - top))"], "not as a factor"),
        ([TOP, "y[i] = sum(k, exp(x[i,k] - top) + 1)"], "not as a factor"),
        ([TOP, "y[i] = sum(k, exp(x[i,k] - top) if x[i,k] > 1 else 0)"], "not as a factor"),
        ([TOP, "y[i] = product(k, exp(x[i,k] - top))"], "not as a factor"),
        ([TOP, "y[i,k] = exp(x[i,k] - top)"], "only after the last block"),
        ([TOP, "y[i] = top + sum(k, x[i,k])"], "No term has the form"),
        ([TOP, "y[i] = 1", "for k\n y[i] = y[i] + exp(x[i,k] - top)\n end"], "start from zero"),
        (
            [
                "<> top = -inf\n for j\n top = max(top, x[i,j])\n end\n top = top + 1",
                "y[i] = sum(k, exp(x[i,k] - top))",
            ],
            "changes a value",
        ),
        (
            [
                "<> top = -inf\n for j\n <> s[j] = x[i,j]\n top = max(top, s[j])\n end",
                "y[i] = sum(k, exp(s[k] - top)*s[m - 1 - k])",
            ],
            "changes the result",
        ),
    ],
)
def test_other_uses_of_the_maximum_are_refused(lines, message):
    with pytest.raises(pf.TransformError, match=message):
        pf.fuse_reductions(kernel(*lines), "j,k", 4)


def test_the_loops_must_be_in_order_and_alike():
    lines = CHAINS["log-sum-exp"][1]
    with pytest.raises(pf.TransformError, match="order in which they run"):
        pf.fuse_reductions(kernel(*lines), "k,j")
    longer = ["{[i]: 0<=i<n}", "{[j]: 1<=j<m}", "{[k]: 0<=k<m}"]
    with pytest.raises(pf.TransformError, match="has values that j lacks"):
        pf.fuse_reductions(kernel(*lines, domain=longer), "j,k")


def test_integers_are_refused_at_the_call():
    fused = pf.fuse_reductions(kernel(*CHAINS["log-sum-exp"][1]), "j,k")
    with pytest.raises(pf.ArgumentError, match="can't be rescaled"):
        pf.compile(fused)(x=np.ones((2, 3), np.int8))
