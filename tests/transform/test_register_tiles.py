"""`tile_contraction` and `partial_totals` on the interpreter, with tiles small enough for it."""

import itertools

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.inputs import random_arguments
from polyfuse.analysis.interpreter import interpret

CUBE = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}"
PRODUCT = "c[i,j] = sum(k, a[i,k]*b[k,j])"
UPDATE = "c[i,j] = c[i,j] + a[i,k]*b[k,j]"
IN_PANELS = "c[i,j] = sum(k, a[i,k]*b[j//8, k, j%8])"
SMALL = {"tile": (2, 4), "block": (4, 8, 3)}


def assert_same(before, after, sizes):
    arguments = random_arguments(before, {n: v for n, v in sizes.items() if n in before.nest.sizes})
    expected, found = (interpret(kernel, **arguments) for kernel in (before, after))
    for name, wanted in expected.items():
        assert found[name].dtype == wanted.dtype
        np.testing.assert_allclose(found[name], wanted, rtol=1e-5, atol=1e-6, err_msg=str(sizes))


@pytest.mark.parametrize(
    ("left", "right"),
    [("in place", "across depth"), ("along depth", "along depth"), ("across depth",) * 2],
)
def test_every_size_around_the_tiles_and_blocks(left, right):
    kernel = pf.make_kernel(CUBE, PRODUCT)
    tiled = pf.tile_contraction(kernel, "i,j,k", **SMALL, left=left, right=right)
    assert [step.evidence for step in tiled.steps] == ["proved"]
    for sizes in [*itertools.product((0, 1), repeat=3), (3, 3, 2), (4, 8, 3), (5, 9, 4), (2, 5, 7)]:
        assert_same(kernel, tiled, dict(zip("mnp", sizes)))


@pytest.mark.parametrize("right", ["across depth", "in place"])
def test_narrow_tiles_for_every_number_of_last_columns(right):
    kernel = pf.make_kernel(CUBE, PRODUCT if right != "in place" else IN_PANELS)
    tiled = pf.tile_contraction(kernel, "i,j,k", (2, 8), (4, 16, 3), right=right, edge=2)
    assert "edge_j_lane" in tiled.inames
    for n in (1, 2, 3, 4, 5, 8, 9, 12, 13, 19):
        assert_same(kernel, tiled, {"m": 3, "n": n, "p": 4})
    with pytest.raises(pf.TransformError, match="at most half of the tile's 8"):
        pf.tile_contraction(kernel, "i,j,k", (2, 8), edge=5)


KERNELS = {
    "scaled update": (
        "{[i,j,k,l]: 0<=i<m and 0<=j,l<n and 0<=k<p}",
        "for i \n for l \n c[i,l] = 3*c[i,l] \n end \n"
        "for k \n for j \n c[i,j] = c[i,j] - 2*a[i,k]*b[k,j] \n end \n end \n end",
    ),
    "two products and an epilogue": (
        CUBE,
        "c[i,j] = tanh(sum(k, a[i,k]*b[k,j]) + s[j]) * sum(k, a[i,k]*w[j,k])",
    ),
    "scalars": (
        CUBE,
        "for i \n <> t = s[i] \n <> norm = sum(k, a[i,k]) \n for j \n <> total = 1.0 \n for k \n"
        "<> d = a[i,k] - b[j,k] \n <> e = d*t \n total = total + e*d \n end \n"
        "c[i,j] = total*norm + t \n end \n end",
    ),
    "min-plus": (CUBE, "c[i,j] = min(k, a[i,k] + b[k,j])"),
    "nearest": (CUBE, "c[i] = min(j, sum(k, (a[i,k] - b[j,k])**2))"),
    "triangular result": ("{[i,j,k]: 0<=j<=i<n and 0<=k<p}", UPDATE),
    "triangular left": ("{[i,j,k]: 0<=i<k<m and 0<=j<n}", UPDATE),
    "two triangles": ("{[i,j,k]: 0<=j<=k<=i<n}", PRODUCT),
    "offsets": ("{[i,j,k]: 1<=i<m and 2<=j<n and 1<=k<p}", UPDATE),
    "batches and two depths": (
        "{[q,i,j,k,r]: 0<=q,r<2 and 0<=i<m and 0<=j<n and 0<=k<p}",
        "c[q,i,j] = sum(k, sum(r, a[q,i,k,r]*b[r,k,j]))",
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kinds_of_contraction(name):
    kernel = pf.make_kernel(*KERNELS[name])
    depth = [iname for iname in kernel.inames if iname.startswith("k")]
    tiled = pf.tile_contraction(kernel, f"i,j,{depth[-1]}", **SMALL)
    for sizes in ((9, 10, 4), (1, 3, 1)):
        assert_same(kernel, tiled, dict(zip("mnp", sizes)))


def test_the_trailing_update_of_a_blocked_factorisation_stays_in_its_loop():
    kernel = pf.make_kernel(
        "{[t,i,j,k]: 0<=t and 0<=k<2 and 2t+2<=i,j<n}", "a[i,j] = a[i,j] - a[i,2*t+k]*a[2*t+k,j]"
    )
    assert_same(kernel, pf.tile_contraction(kernel, "i,j,k", **SMALL, outer="t"), {"n": 11})


def test_the_step_is_saved_and_replayed(tmp_path):
    kernel = pf.make_kernel(CUBE, PRODUCT)
    tiled = pf.tile_contraction(kernel, "i,j,k", **SMALL)
    tiled.steps.save(tmp_path / "steps.json")
    assert pf.replay(kernel, tmp_path / "steps.json") == tiled


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("a[i,j] = a[i,j] + a[i,k]*a[k,j]", {}, "changes the result"),
        (PRODUCT, {"right": "in place"}, "out of bounds"),
        ("c[i,j] = sum(k, a[i,j,k]*b[k,j])", {}, "each lack i or j"),
        ("c[i,j] = sum(k, a[ix[i],k] if a[i,k] > b[k,j] else 0)", {}, "condition on data"),
        (PRODUCT, {"tile": (6,)}, "needs 2 sizes"),
        (PRODUCT, {"block": (6, 0, 8)}, "positive integer"),
        (PRODUCT, {"left": "inplace"}, "in place"),
        (PRODUCT, {"outer": "i"}, "Name a row"),
    ],
)
def test_refusals(body, options, message):
    kernel = pf.make_kernel("{[i,j,k]: 0<=i,j,k<n}", body)
    with pytest.raises(pf.TransformError, match=message):
        pf.tile_contraction(kernel, "i,j,k", **options)


def test_partial_totals_let_blocks_of_rows_run_in_parallel():
    kernel = pf.make_kernel("{[i,j]: 0<=i<m and 0<=j<n}", "y[j] = y[j] + a[i,j]")
    blocks = pf.partial_totals(pf.split_iname(kernel, "i", 4), "i_inner")
    blocks = pf.tag_inames(pf.distribute(blocks, "i_outer", at="writes:y"), "i_outer:g.0")
    for m in (0, 4, 9):
        assert_same(kernel, blocks, {"m": m, "n": 3})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[j] = y[j] + a[i,j] \n z[i,j] = y[j]", "changes the result"),
        ("y[i,j] = y[i,j] + a[i,j]", "No matching statement accumulates over i"),
        ("y[j] = y[j] + 0.5*a[i,j]", "each store truncates it"),
    ],
)
def test_partial_totals_refusals(body, message):
    kernel = pf.add_dtypes(pf.make_kernel("{[i,j]: 0<=i,j<n}", body), {"a,y": np.int32})
    with pytest.raises(pf.TransformError, match=message):
        pf.partial_totals(kernel, "i")
