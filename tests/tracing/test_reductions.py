import numpy as np
import pytest

import polyfuse as pf
from tests.tracing.agreement import check, values


@pytest.mark.parametrize(
    ("dtype", "axis"), [("f", -1), ("d", 0), ("b", (0, 2)), ("?", 1), ("f", None), ("e", -1)]
)
def test_reductions(dtype, axis):
    def function(x):
        names = ("sum", "mean", "max", "min", "any", "all")
        plain = [getattr(np, name)(x, axis) for name in names]
        return *plain, x.var(axis, keepdims=True), x.std(axis, ddof=1)

    check(function, values((3, 5, 43), dtype))


def test_options_of_reductions():
    def function(x, out):
        return (
            *(x.sum(1, np.float64), x.max(1, initial=1), x.sum(1, where=x > 0), x.prod(1)),
            *(np.add.reduce(x.T), np.linalg.norm(x, axis=1), x.min(1, out=out)),
            np.count_nonzero(x > 0, axis=1),
        )

    check(function, values((6, 11)), values(6))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_nan_wins_and_so_does_the_first_of_equals(axis):
    x = values((35, 70), "i").astype(np.float32)
    x[3, [40, 9]] = x[20, 69] = np.nan
    x[5] = -np.inf
    check(lambda x: (x.max(axis), x.argmax(axis), x.argmin(axis, keepdims=True)), x.T, ulps=0)


def test_argmax_of_a_computed_value():
    check(lambda x: (x * x + x).argmax(-1), values((9, 50)))


@pytest.mark.parametrize("shape", [(5_000_001,), (2, 2_000_003)])
def test_long_sums_are_as_accurate_as_numpys(shape):
    total = pf.jit(lambda x: x.sum(-1))
    x = np.random.default_rng(0).random(shape, np.float32)
    exact = x.sum(-1, np.float64)
    assert np.all(
        abs(total(x) - exact) <= np.maximum(abs(x.sum(-1) - exact), np.spacing(x.sum(-1)))
    )


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (lambda a, b: np.maximum(a @ b + 1, 0), [(2, 1, 5, 7), (3, 7, 9)], "f"),
        (lambda a, v: (a @ v, v @ a.T, a.dot(v)), [(5, 7), (7,)], "i"),
        (lambda a, b: np.dot(a, b), [(2, 3, 4), (5, 4, 6)], "d"),
        (lambda u, v: (u @ v, np.dot(u, v), np.einsum("i,i", u, v)), [(70,), (70,)], "f"),
        (lambda a, b: (a @ b) @ a, [(4, 5), (5, 4)], "?"),
        (lambda q, k: np.einsum("...qd,...kd->...qk", q, k), [(2, 3, 8), (1, 5, 8)], "f"),
        (lambda a, v: (np.einsum("ii,i->i", a, v), np.einsum("ba,b", a, v)), [(4, 4), (4,)], "d"),
    ],
)
def test_products(function, shapes, dtype):
    check(function, *(values(shape, dtype, seed) for seed, shape in enumerate(shapes)))


def test_norms_and_traces():
    def function(x):
        rows = [np.linalg.norm(x, order, axis=1) for order in (1, 2, np.inf)]
        return sum(rows) * np.linalg.norm(x, "fro"), np.trace(x, 1, dtype=float)

    check(function, values((4, 6)))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: np.linalg.norm(x[None], axis=(0, 1, 2)), ValueError),
        (lambda x: np.matmul(x, x, dtype=int), TypeError),
        (lambda x: np.einsum("ij,ij", x, x, dtype=int), TypeError),
    ],
)
def test_what_numpy_refuses_is_refused(function, error):
    for each in function, pf.jit(function):
        with pytest.raises(error):
            each(values((3, 3)))
