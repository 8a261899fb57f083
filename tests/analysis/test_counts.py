import islpy as isl
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis import cardinality as counting
from polyfuse.analysis.counts import Counts, count
from polyfuse.analysis.inputs import input_names
from polyfuse.analysis.types.inference import infer_types

MATMUL = ("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
LINE = "{[i]: 0<=i<n}"


def counts(kernel, dtype=np.float32, **sizes):
    names = set(input_names(kernel.nest)) - kernel.nest.sizes
    dtypes = {name: np.int32 if name in ("ix", "start") else dtype for name in names}
    return count(kernel.nest, sizes, infer_types(kernel.nest, dtypes))


@pytest.mark.parametrize("chunk", [3, 1 << 20])
@pytest.mark.parametrize(
    "text",
    [
        "{[]}",
        "{[i]: 3<=i<3}",
        "{[i,j]: -4<=i<9 and i<=3j<20}",
        "{[i,j,k]: 0<=k<j<i<11}",
        "{[i,j]: 0<=i,j<14 and (i+j) mod 3 = 1}",
        "{[i,j]: 0<=i,j<9 and (i!=j or i<2)}",
        "{[i,j]: 0<=i<9 and j=2i+1}",
        "{[i]: exists a,b: i=5a+7b and 0<=a,b<6}",
        "{[a,b,c,d]: 0<=b,d<4 and 0<=4a+b<4c+d<19}",
    ],
)
def test_cardinality_agrees_with_isl(text, chunk, monkeypatch):
    monkeypatch.setattr(counting, "_CHUNK", chunk)
    points = []
    isl.Set(text).foreach_point(points.append)
    assert counting.cardinality(isl.Set(text)) == len(points)


def test_a_product_has_the_same_counts_however_it_is_tiled():
    kernel, (m, n, p) = pf.make_kernel(*MATMUL), (4001, 3003, 2005)
    expected = Counts(2 * m * n * p, 4 * (m * n + n * p + m * p), np.dtype(np.float32), True)
    assert counts(kernel, m=m, n=n, p=p) == expected
    tiled = pf.add_prefetch(pf.tile(kernel, "i,j", (6, 16), separate=False), "b", "k,j_inner")
    assert counts(tiled, m=m, n=n, p=p) == expected
    assert counts(kernel, m=0, n=5, p=5) == Counts(0, 0, None, True)


def test_a_large_tiled_triangle():
    kernel = pf.make_kernel("{[i,j,k]: 0<=k<j<i<n}", "c[i,j] = c[i,j] + a[i,k]")
    n = 1500
    found = counts(pf.tile(kernel, "i,j,k", 32, separate=False), n=n)
    assert found.flops == n * (n - 1) * (n - 2) // 6


@pytest.mark.parametrize(
    ("statement", "flops", "elements"),
    [
        ("y[i] = x[i]", 0, 200),
        ("y[i] = -x[i] - x[i+1]", 100, 201),
        ("y[i] = (2.0/3)*exp(x[2*i + 1])/s", 300, 200),
        ("y[i] = fma(y[i], x[0], max(y[i], 0))", 300, 201),
        ("y[i] = x[i]\ny[i] = y[i]*y[i]", 100, 200),
        ("y[i+1] = y[i] + 1", 100, 101),
        ("<> t[i] = 2*x[i]\ny[i] = t[i] + (i*i + 1)", 200, 200),
    ],
)
def test_operations_and_elements(statement, flops, elements):
    found = counts(pf.make_kernel(LINE, statement), np.float64, n=100)
    assert (found.flops, found.bytes, found.exact) == (flops, 8 * elements, True)


def test_types_other_than_real_ones():
    kernel = pf.make_kernel(LINE, "y[i] = x[i]*x[i] + x[i]")
    assert counts(kernel, np.complex128, n=10) == Counts(80, 320, np.dtype(np.float64), True)
    assert counts(kernel, np.float16, n=10) == Counts(20, 40, np.dtype(np.float32), True)
    assert counts(kernel, np.int16, n=10) == Counts(0, 40, None, True)


def test_what_depends_on_data_is_a_bound():
    gather = counts(pf.make_kernel(LINE, "y[i] = x[ix[i]]"), n=10, x_shape0=1000)
    assert (gather.bytes, gather.exact) == (120, False)
    choice = counts(pf.make_kernel(LINE, "y[i] = x[i] if x[i] > 0 else 2*x[i] + 1"), n=10)
    assert (choice.flops, choice.exact) == (20, False)
    rows = pf.make_kernel(
        [LINE, "{[j]: lo<=j<hi}"],
        "for i\n<> lo = start[i]\n<> hi = start[i+1]\ny[i] = sum(j, x[j])\nend",
    )
    assert counts(rows, n=10, x_shape0=50) == Counts(None, 4 * (11 + 50 + 10), None, False)
