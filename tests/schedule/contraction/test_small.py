import numpy as np
import pytest

import polyfuse as pf
from polyfuse.schedule.cpu.contraction import SmallContraction


@pytest.mark.parametrize(
    ("left", "right"), [((40_001, 3), (3, 3)), ((7_001, 5, 12), (7_001, 12, 5))]
)
def test_many_small_products_of_a_numpy_function(left, right):
    # Small integers add up exactly, in any order.
    a, b = (np.random.default_rng(0).integers(-3, 4, s).astype(np.float32) for s in (left, right))
    product = pf.jit(lambda a, b: np.maximum(a @ b, 0))
    np.testing.assert_array_equal(product(a, b), np.maximum(a @ b, 0), strict=True)
    assert "SmallContraction(block=1024) applied" in pf.explain(product.variants[0].kernel)


@pytest.mark.parametrize(("rows", "columns"), [("m", "n"), ("m", "16"), ("4", "4")])
def test_it_needs_a_small_matrix_and_a_long_loop(rows, columns):
    domain = f"{{[i,j,k]: 0<=i<{rows} and 0<=j<{columns} and 0<=k<4}}"
    kernel = pf.make_kernel(domain, "c[i,j] = sum(k, a[i,k]*b[k,j])")
    rule = SmallContraction()
    assert "SmallContraction declined" in pf.explain(pf.autoschedule(kernel, "cpu", [rule]))
