import itertools

import numpy as np
import pymbolic.primitives as p
import pytest

import polyfuse as pf
from polyfuse.analysis.inputs import random_arguments
from polyfuse.analysis.interpreter import interpret
from polyfuse.ir import regions
from polyfuse.lowering.passes import lower
from polyfuse.schedule.cpu.contraction import MatrixVector

SQUARE = "{[i,k]: 0<=i<m and 0<=k<n}"
PRODUCT = "y[i] = sum(k, a[i,k]*x[k])"


@pytest.mark.parametrize(("order", "launches"), [("C", 1), ("F", 2)])
def test_both_orientations_are_exact_around_the_bundles_and_blocks(order, launches):
    product, random = pf.jit(pf.make_kernel(SQUARE, PRODUCT)), np.random.default_rng(0)
    for lines, length in itertools.product([0, 3, 4, 5, 255, 256, 257], [7, 9, 16383, 16385]):
        a = random.integers(-4, 5, (lines, length)).astype(np.float32)
        a = a if order == "C" else a.T
        x = random.integers(-4, 5, a.shape[1]).astype(np.float32)
        np.testing.assert_array_equal(product(a=a, x=x), a @ x, strict=True)
    variant = product.variant(a=a, x=x)
    assert "MatrixVector(" in pf.explain(variant.kernel)
    assert len(variant.generated.schedule) == launches


KERNELS = {
    "an update in the wrong order": (SQUARE, "for k, i \n y[i] = y[i] + a[i,k]*x[k] \n end"),
    "two matrices": (SQUARE, "y[i] = 2*sum(k, a[i,k]*x[k]) - sum(k, b[i,k]*x[k])"),
    "two matrices by columns": (SQUARE, "y[i] = 2*sum(k, a[k,i]*x[k]) - sum(k, b[k,i]*x[k])"),
    "there and back": (
        SQUARE,
        "for i \n <> t = sum(k, a[i,k]*x[k]) \n for k \n y[k] = y[k] + a[i,k]*t \n end \n end",
    ),
    "both ways at once": (
        SQUARE,
        "for i, k \n <> t = a[i,k] \n y[i] = y[i] + t*x[k] \n z[k] = z[k] + t*w[i] \n end",
    ),
    "batches by columns": (
        "{[q,i,k]: 0<=q<2 and 0<=i<m and 0<=k<n}",
        "y[q,i] = tanh(max(k, x[q,k] + a[q,k,i]))",
    ),
    "a round size": ("{[i,k]: 0<=i<16 and 0<=k<n}", PRODUCT),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kinds_of_product(name):
    kernel = pf.make_kernel(*KERNELS[name])
    scheduled = pf.autoschedule(kernel, "cpu", [MatrixVector(lines=2, block=4, width=4)])
    assert "applied" in scheduled.notes[-1], scheduled.notes
    for sizes in ({"m": 7, "n": 9}, {"m": 1, "n": 1}):
        arguments = random_arguments(kernel, {n: sizes[n] for n in kernel.nest.sizes})
        expected, found = (interpret(each, **arguments) for each in (kernel, scheduled))
        for output, wanted in expected.items():
            np.testing.assert_allclose(found[output], wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("domain", "body", "reason"),
    [
        (SQUARE, "y[i] = sum(k, w[k]*x[i + k])", "no accumulation has a matrix"),
        ("{[i,k]: 0<=k<=i<n}", PRODUCT, "differ in length"),
        ("{[i,k]: 0<=i<m and 0<=k<3}", PRODUCT, "too narrow"),
        (SQUARE, "y[i] = sum(k, a[i,k]*x[k]) + sum(k, a[k,i]*x[k])", "different directions"),
        ("{[i,k]: 0<=i,k<n}", "x[i] = sum(k, a[i,k]*x[k])", "depend on each other"),
    ],
)
def test_it_declines(domain, body, reason):
    kernel = pf.autoschedule(pf.make_kernel(domain, body), "cpu", [MatrixVector])
    assert not kernel.steps and reason in pf.explain(kernel)


@pytest.mark.parametrize(("matrix", "is_padded"), [("w[i//16,k,i%16]", True), ("w[k,i]", False)])
def test_the_last_vector_of_totals_runs_on_only_where_the_matrix_is_padded(matrix, is_padded):
    shape = "(n+15)//16,m,16" if is_padded else "m,n"
    declared = [pf.GlobalArg("w", np.float32, shape), pf.GlobalArg("x,y", np.float32, pf.auto), ...]
    kernel = pf.make_kernel("{[i,k]: 0<=i<n and 0<=k<m}", f"y[i] = sum(k, x[k]*{matrix})", declared)
    kernel = pf.split_iname(kernel, "i", 16, outer_tag="g.0", inner_tag="vec")
    kernel = pf.prioritize_loops(kernel, "k,i_inner")
    function = pf.compile(kernel)
    for n in 3, 16, 27:
        x, w = np.float32([1, -2, 5]), np.arange(3 * n, dtype=np.float32).reshape(3, n)
        padded = np.pad(w, [(0, 0), (0, -n % 16)], constant_values=np.nan)
        given = padded.reshape(3, -1, 16).transpose(1, 0, 2).copy() if is_padded else w
        np.testing.assert_array_equal(function(x=x, w=given, n=n), x @ w)
    (update,) = (s for s in lower(kernel.nest, pf.Target()).nest.statements if "w" in s.reads)
    overruns = update.region.intersect(
        regions.compare(p.Variable("i_inner"), ">=", p.Variable("n"))
    )
    assert overruns.is_empty() != is_padded
