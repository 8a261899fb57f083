import numpy as np
import pytest

import polyfuse as pf
from tests.tracing.agreement import assert_same, values


def relax(u, f, steps):
    for t in range(steps):  # noqa: B007
        for i in range(1, len(u) - 1):
            u[i] = 0.5 * (u[i - 1] + u[i + 1] - f[i])


def test_a_kernel_has_the_users_loops_and_takes_transforms():
    u, f = values(9, float), values(9, float, 1)
    kernel = pf.from_python(pf.jit(relax), u, f, 10)
    assert kernel.inames == ("t", "i") and kernel.name == "relax"
    assert_same(u, values(9, float))
    skewed = pf.tile(pf.skew(kernel, "i", "t"), {"t": 4, "i": 8})
    with pytest.raises(pf.IllegalTransform):
        pf.tag_inames(kernel, "i:g.0")
    pf.auto_test_vs_ref(kernel, skewed, parameters={"u_shape0": 50, "steps": 7})
    ours, theirs, f = values(31, float), values(31, float), values(31, float, 1)
    pf.compile(skewed)(u=ours, f=f, steps=6), relax(theirs, f, 6)
    assert_same(ours, theirs, ulps=0)


def test_results_are_outputs(launcher):
    def function(a, x, alpha):
        y, count = np.zeros(len(a), a.dtype), 0
        for i in range(len(a) - 1, -1, -1):
            y[i] = (x[i] - a[i, i + 1 :] @ y[i + 1 :]) * alpha
            if y[i] < 0:
                continue
            count += 1
        return y, count, a.T

    kernel = pf.compile(pf.from_python(function, values((6, 6)), values(6), 0.5))
    a, x = values((11, 11)), values(11)
    y, count, transposed = function(a, x, 0.25)
    results = kernel(a=a, x=x, alpha=0.25)
    assert_same((results.y, results.result_2), (y, transposed))
    assert results.result_1 == count


def test_bounds_and_indices_from_data():
    def product(ptr, columns, entries, x, y):
        for i in range(len(y)):
            total = 0.0
            for j in range(ptr[i], ptr[i + 1]):
                total += entries[j] * x[columns[j]]
            y[i] = total

    given = {"ptr": np.array([0, 2, 2, 5]), "columns": np.array([0, -1, 1, 2, 3])}
    given |= {"entries": values(5, float), "x": values(4, float)}
    product(**given, y=(expected := np.zeros(3)))
    kernel = pf.jit(pf.from_python(product, **given, y=np.zeros(3)))
    assert_same(kernel(**given, y=np.zeros(3)), expected)
    with pytest.raises(pf.ArgumentError, match="x"):
        kernel(**given | {"x": np.zeros(3)}, y=np.zeros(3))


def test_what_a_slice_assumed_is_checked_at_each_call():
    def shift(x, k):
        x[k:] = x[k:] + 1

    kernel = pf.compile(pf.from_python(shift, np.zeros(9), 2))
    assert kernel(x=np.zeros(4), k=3).tolist() == [0, 0, 0, 1]
    with pytest.raises(pf.ArgumentError, match="assumes"):
        kernel(x=np.zeros(4), k=-1)


def with_while(x):
    while x[0] > 1:
        x /= 2


def with_break(x):
    for i in range(len(x)):
        if x[i] > 1:
            break
        x[i] = 0


def with_sort(x):
    x[0] = 1
    return np.unique(x)


def with_raise(x):
    if x[0] > 1:
        raise ValueError("large")


@pytest.mark.parametrize(
    ("function", "line", "cause"),
    [
        (with_while, 1, "`while`"),
        (with_break, 3, "leaves a loop early"),
        (with_sort, 2, "numpy.unique"),
        (with_raise, 2, "may raise"),
    ],
)
def test_what_no_kernel_can_do_is_named_with_its_line(function, line, cause):
    with pytest.raises(
        pf.TraceError, match=f"line {function.__code__.co_firstlineno + line}: .*{cause}"
    ):
        pf.from_python(function, np.ones(5))


def test_a_running_maximum_that_starts_as_a_python_float():
    def largest(x):
        m = 0.0
        for i in range(len(x)):
            m = max(m, x[i])
        return m

    assert pf.compile(pf.from_python(largest, np.ones(5)))(x=np.array([1.0, 7, 2])) == 7
