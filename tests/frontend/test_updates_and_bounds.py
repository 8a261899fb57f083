"""Updates such as `+=`, and loop bounds that a domain reads from arrays."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

CSR = "{[i,j]: 0<=i<n and ptr[i] <= j < ptr[i+1]}"
PTR, COL = np.array([0, 2, 2, 5]), np.array([0, 2, 0, 1, 2])
MATRIX = {"ptr": PTR, "col": COL, "v": np.arange(1.0, 6.0), "x": np.array([1.0, 10, 100])}


@pytest.mark.parametrize("symbol", "+ - * / // % ** & | ^ << >>".split())  # noqa: SIM905
def test_an_update_means_what_it_does_in_python(symbol):
    kernel = pf.make_kernel("{[i]: 0<=i<n}", f"y[i] {symbol}= x[i] - 1 {{id=step}}")
    names = {"y": np.array([12, 30], float if symbol == "/" else int), "x": np.array([3, 4])}
    found = interpret(kernel, **names)["y"]
    exec(f"y {symbol}= x - 1", names)
    assert found.tolist() == names["y"].tolist()


def test_a_sum_by_updates_may_be_reordered():
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<n}", "s[0] += a[i,j]")
    swapped = pf.prioritize_loops(kernel, "j,i")
    assert interpret(swapped, a=np.ones((3, 3)), s=np.ones(1))["s"] == 10


@pytest.mark.parametrize("text", ["<> s += x[i]", "a, b += x[i]", "y[i] += 1, 2"])
def test_what_cannot_be_updated(text):
    with pytest.raises(pf.KernelError, match="updates one variable"):
        pf.make_kernel("{[i]: 0<=i<n}", text)


@pytest.mark.parametrize(
    "text",
    [
        "y[i] = sum(j, v[j]*x[col[j]])",
        "y[i] = 0 \n y[i] += v[j]*x[col[j]]",
        "for i \n <> s = 0.0 \n for j \n s += v[j]*x[col[j]] \n end \n y[i] = s \n end",
    ],
)
def test_a_sparse_product(text):
    kernel = pf.make_kernel(CSR, text)
    assert interpret(kernel, **MATRIX)["y"].tolist() == [201, 0, 543]
    assert pf.jit(kernel)(**MATRIX).tolist() == [201, 0, 543]


def test_a_statement_is_inside_the_loops_that_its_bounds_name():
    kernel = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: 0 <= j < min(4, count[row[i]] + 1)}"], "h[j] += ptr_i"
    )
    given = {"row": np.array([1, 0, 1]), "count": np.array([7, 1]), "h": np.zeros(4), "ptr_i": 1}
    assert pf.compile(kernel)(**given).tolist() == [3, 3, 1, 1]


def test_a_bound_is_read_once_before_its_loop():
    kernel = pf.make_kernel("{[j]: 0<=j<count[0]}", "for j \n count[0] += 1 \n end")
    assert interpret(kernel, count=np.array([3]))["count"].tolist() == [6]


def test_a_condition_around_the_loop_guards_its_bounds():
    text = "y[i] = 0 \n if i < n - 1 \n y[i] = sum(j, 1) \n end"
    assert pf.compile(pf.make_kernel(CSR, text))(ptr=PTR, n=4).tolist() == [2, 0, 3, 0]


@pytest.mark.parametrize(
    ("domain", "text", "advice"),
    [
        (CSR, "s = sum((i,j), v[j])", "inside a block `for i`"),
        ("{[i]: 0<=i<n and x[i] > 0}", "y[i] = 1", "as an `if`"),
    ],
)
def test_bounds_that_cannot_be_read_in_time(domain, text, advice):
    with pytest.raises(pf.KernelError, match=advice):
        pf.make_kernel(domain, text)
