"""NumPy's functions in segments. Many share one function, which is then built once."""

import cmath
import math

import numpy as np
import pytest

import polyfuse as pf
from tests.imperative.agreement import check, in_a_segment
from tests.tracing.agreement import values


def creation(x, n):
    return (
        *(np.zeros(n), np.ones((n, 2), np.int32), np.full((2, n), 1.5), np.empty((0, n))),
        *(np.zeros_like(x), np.ones_like(x.T, dtype=bool), np.full_like(x, 7), np.array(x)),
        *(np.arange(n), np.arange(2, n, 3), np.arange(n, -2, -2), np.arange(0.5, n, 0.3)),
        *(np.linspace(-1, x[0, 0], n), np.linspace(0, 1, n, endpoint=False), np.linspace(1, 1, 1)),
        *(np.eye(n), np.eye(n, 3, k=-1, dtype=int), np.identity(2), np.tri(n, k=1)),
        *(np.mgrid[0:n, 1:4], np.mgrid[:n], np.mgrid[0:1:3j, 0:2], *np.ogrid[:n, :2]),
        *(*np.meshgrid(x[0], x[:, 0]), *np.meshgrid(x[0], x[1], indexing="ij"), np.indices((2, n))),
        *(np.array([[1, 2.5], [n, x[0, 1]]]), np.array([x[0], x[1]]), np.asarray([1, n], "f4")),
    )


def views(x, n):
    return (
        *(x[1:-1, ::2], x[::-1, -2:], x[n:], x[-n:, :n], x[n:1:-2], x[..., None, 1], x[-1][::-3]),
        *(x.T, x.reshape(-1), x.T.ravel(), x.reshape(-1, 1, x.shape[1]), x[:, 1:].reshape(-1)),
        *(x.flatten("F"), np.reshape(x.T, x.shape, order="F"), np.moveaxis(x[None], 0, -1)),
        *(np.flip(x), np.flip(x, 1), np.diagonal(x, 1), np.diag(x), np.squeeze(x[None])),
        *(np.expand_dims(x, (0, 2)), np.broadcast_to(x[0], (n, x.shape[1])), *np.split(x, [1, n])),
        np.lib.stride_tricks.sliding_window_view(x, 2, axis=1),
    )


def moves(x, n):
    return (
        *(np.repeat(x, n), np.repeat(x, 2, axis=0), np.tile(x, n), np.tile(x[0], (2, n))),
        *(np.roll(x, 1, 0), np.roll(x, -n), np.roll(x, (n + 20, -1), (0, 1))),
        *(np.pad(x, 1), np.pad(x, ((1, 0), (n, 2)), constant_values=3), np.pad(x, (2, 1), "edge")),
        *(np.pad(x, 2, "wrap"), np.pad(x, (1, 2), "reflect"), np.pad(x, (2, 0), "symmetric")),
        *(np.diff(x), np.diff(x > 0, 2, axis=0), np.tril(x), np.triu(x, 1), np.diag(x[0], -1)),
        *(np.hstack([x, x[:, :1]]), np.vstack((x, x[0])), np.stack([x, -x], -1)),
        *(np.append(x, n), np.column_stack([x[0], x[1]]), np.concatenate([x, x], None)),
    )


def gathers(x, n):
    rows, mask = np.arange(n) % 3 - 1, x > 0
    y, z, w = x.copy(), np.zeros(3), x.copy()
    y[rows, rows + 1] = rows
    y[mask] = 2 * x[mask] + 1
    y[:, [0, 2]] += 1
    w[~mask] = np.arange((~mask).sum())
    w[mask[:, 0]] = 5
    np.add.at(z, rows, np.arange(n))
    np.maximum.at(w, (rows, 1), 0.5)
    return (
        *(x[rows], x[:, rows], x[rows, rows], x[rows[:, None], rows], x[None][0, :, rows]),
        *(x[None][[0], :, rows], x[np.ix_(rows, [0, 1])], np.take(x, rows, 1), y, z, w),
        *(x[mask], x[mask[:, 0]], x[:, mask[0]], x[mask].sum(), (x[mask] ** 2).mean()),
        *(*np.nonzero(mask), *np.where(mask[0]), np.argwhere(mask), np.flatnonzero(mask)),
    )


def reductions(x, n):
    holes = np.where(x > 0.5, np.nan, x)
    return (
        *(x.sum(), x.sum(0), x.T.prod(1, keepdims=True), x.max(), x.min(-1), (x > 0).sum(1)),
        *(x.mean(0), x.var(), x.std(1, ddof=1), np.ptp(x, 0), (x > 0).any(0), np.all(x > -9)),
        *(x.argmax(), x.argmin(0), holes.argmax(1), holes.max(0), np.count_nonzero(x > 0)),
        *(np.nansum(holes), np.nanprod(holes, 0), np.nanmean(holes, 1), np.nanstd(holes)),
        *(np.nanmax(holes, 0), np.nanmin(holes), np.nanargmax(holes), np.nan_to_num(holes)),
        *(np.linalg.norm(x), np.linalg.norm(x, 1, 0), np.trace(x), x.sum(where=x > 0, initial=n)),
        *(x.cumsum(), np.cumsum(x, 0), np.cumprod(x, 1), np.maximum.accumulate(x[0])),
    )


def products(x, n):
    z = x + 1j * x[::-1]
    return (
        *(x @ x.T, x[0] @ x.T, x @ x[0], x[0].dot(x[1]), x[None] @ x.T, np.outer(x[0], x[:, 0])),
        *(np.einsum("ij,kj->ki", x, x), np.einsum("ij,ij,i->j", x, x, x[:, 0], optimize=True)),
        *(np.tensordot(x, x, (0, 0)), np.inner(x, x), np.vdot(z, z), z @ z.T.conj(), z.sum(0)),
        *(np.cov(x), np.cov(x, rowvar=False), np.cov(x[0], x[1], ddof=0), np.corrcoef(x)),
        *(np.cross(x[:, :3], x[0, :3]), np.add.outer(x[0], x[1]), np.convolve(x[0], x[1, :3])),
        *(np.convolve(x[0], x[1, :2], "same"), np.correlate(z[0], z[1, :2])),
    )


def counts(x, n):
    bins, edges = (abs(x[0]) * 3).astype(int), np.linspace(-1, 1, n)
    return (
        *(np.bincount(bins), np.bincount(bins, x[1], minlength=9), np.searchsorted(edges, x)),
        *(np.searchsorted(edges, edges, side="right"), np.searchsorted(edges, np.nan)),
        *(*np.histogram(x, n), *np.histogram(x, 5, (-1, 1), weights=x), *np.histogram(x, edges)),
        *(*np.histogram(bins, 3, density=True), *np.histogram(x[:0])),
    )


@pytest.mark.parametrize(
    "function", [creation, views, moves, gathers, reductions, products, counts]
)
def test_results_are_numpys(function):
    calls = [(values((5, 7), float), 4), (values((9, 6), float, 1), 3)]
    check(in_a_segment(function), *calls, ulps=256)


def arithmetic(a, b):
    return (
        *(a + b, a - 1, 2 * a * b, a / b, a // b, a % b, -a, abs(a), a**2, np.sign(a), a < b),
        *(np.fmod(a, b), np.maximum(a, b), np.fmin(a, b), np.clip(a, 1, 300), a == 300, +a),
        *(np.where(a > b, a, 2), np.logical_xor(a, b), np.isnan(a), np.floor(a)),
        np.sqrt(a + np.int16(0)),  # That of a byte is a float16, which no segment has.
        *(a[2] + b[1], a[0] // b[3], a[1] * 2, a.astype(bool), *np.divmod(a, b), a.max()),
    )


@pytest.mark.parametrize(
    "dtypes", ["f4 f4", "f8 i4", "i8 i8", "i1 u1", "u1 u1", "u8 i8", "i4 f4", "i2 ?"]
)
def test_arithmetic_is_numpys_at_the_edges(dtypes):
    def edges(dtype):
        if dtype.kind == "f":
            return np.array([0, -0.0, 1, -2.5, 7, np.inf, -np.inf, np.nan], dtype)
        ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.append(np.array([0, 1, -1, 2, -7, 100]).astype(dtype), np.array(ends, dtype))

    a, b = (edges(np.dtype(each)) for each in dtypes.split())
    check(in_a_segment(arithmetic), (np.tile(a, 8), np.repeat(b, 8)), ulps=2)


def test_bits():
    def bits(a, b):
        return a & b, a | 5, a ^ b, ~a, a << b, a >> b, ~(a > 0), (a > 0) + (b > 0), a**3

    shifts = np.array([0, 1, 7, 8, 31, 32, 64, 100])
    check(in_a_segment(bits), *[(values(8, t), shifts.astype(t)) for t in ("i1", "i4", "u8")])


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_numbers(dtype):
    def function(z):
        plain = z * z[::-1] - 2, 1 / z, z**3, z**-2, z**0.3, abs(z), z.real, z.conj(), z == 0
        w = z.copy()
        w.real, w.imag[1:] = 2, z.real[:-1]
        return (
            *plain,
            w,
            z.imag,
            np.exp(z),
            np.sqrt(z),
            np.log(z),
            np.angle(z),
            z[0] * 1j,
            complex(z[1]).imag,
        )

    check(in_a_segment(function), (values(9, dtype),))


def test_equal_arguments_give_equal_results_in_every_lane():
    def function(x):
        return np.exp(x), np.log(x), np.sin(x), np.cos(x), np.tanh(x), x**1.7, np.arctan(x)

    for dtype in ("f4", "f8"):
        jitted = check(in_a_segment(function), (np.linspace(0.1, 9, 39, dtype=dtype),), ulps=8)
        for value in np.linspace(0.1, 9, 50):
            assert all(np.ptp(each) == 0 for each in jitted(np.full(39, value, dtype)))


def test_the_math_module_is_pythons_to_the_bit():
    def function(x, n):
        rounded = math.floor(x), math.ceil(x), round(x), int(x), math.isnan(x), divmod(x, n)
        powers = x**n, n**2, 2**n, math.pow(abs(x), 0.3), math.exp(x), math.log(abs(x), 2)
        return *rounded, *powers, math.sin(x), math.atan2(x, n), math.erf(x), cmath.exp(1j * x).real

    check(in_a_segment(function), (2.5, 3), (-0.3, -2), (7.1, 62), ulps=0)


def test_hypot_is_pythons_and_not_cs():
    def function(x, y):
        return np.array([math.hypot(x[i], y[i]) for i in range(len(x))])

    x, y = np.random.default_rng(0).normal(size=(2, 4000)) * np.logspace(-300, 300, 4000)
    edges = np.meshgrid(*[[0, -0.0, 5e-324, 1, 1.7e308, -np.inf, np.nan]] * 2)
    check(function, (x, y), (x, y[::-1].copy()), tuple(map(np.ravel, edges)), ulps=0)


def test_the_cmath_module_is_pythons_to_the_bit():
    def function(z):
        roots = cmath.sqrt(z), cmath.log(z or 1)
        if abs(z.real) > 711 or abs(z.imag) > 711:
            z = 0j
        circular = cmath.sin(z), cmath.cos(z), cmath.tan(z)
        return *roots, *circular, cmath.exp(z), cmath.sinh(z), cmath.cosh(z), cmath.tanh(z)

    def outcome(function, z):
        try:
            return repr(function(z))
        except OverflowError as error:
            return str(error)

    parts = [0.0, 5e-324, 3e-310, 1e-9, 0.8, 709.9, 710.9, 1e308, *np.linspace(0.1, 9, 20) ** 2]
    parts += [-x for x in parts]
    jitted = pf.jit(in_a_segment(function), strict=True)
    for z in (complex(x, y) for x in parts for y in parts):
        assert outcome(jitted, z) == outcome(function, z), z
    check(in_a_segment(lambda z: cmath.log(z)), (0j,), (-2,), ulps=0)


def test_functions_of_integers():
    def function(n, i):
        near = math.isclose(n, n + 1), math.isclose(i, 0, abs_tol=2), math.isclose(n, math.inf)
        return (
            math.isqrt(n),
            math.gcd(n, i),
            (-n).bit_length(),
            [(-1) ** k * 2.5 for k in (i, n % 3)],
            near,
        )

    squares = [3037000499**2, 94906267**2, 16, 1]
    check(in_a_segment(function), *[(n + d, 2 * d) for n in squares for d in (-1, 0, 1)], (-1, 1))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: math.sqrt(x), -1.0),
        (lambda x: math.log(x), 0.0),
        (lambda x: math.exp(x), 1e3),
        (lambda x: math.acos(x), 2.0),
        (lambda x: 1 / x + 1 % x, 0.0),
        (lambda x: int(x - x), math.inf),
        (lambda x: np.uint8(x), 256.0),
        (lambda x: np.zeros(int(x)), -1.0),
        (lambda x: np.ones(int(x)) + np.ones(3), 2.0),
        (lambda x: np.ones(int(x)).max(), 0.0),
        (lambda x: np.ones(3)[np.array([0, int(x)])], 3.0),
        (lambda x: np.bincount(np.array([int(x)])), -1.0),
    ],
)
def test_errors_are_pythons(function, bad):
    with pytest.raises((ArithmeticError, ValueError, IndexError)):
        function(bad)
    check(in_a_segment(function), (1.0,), (bad,))


def test_a_long_sum_of_float32_stays_accurate():
    check(in_a_segment(lambda x: x.sum()), (np.full(1 << 22, 0.1, np.float32),), ulps=4)


def test_constant_powers_and_complex_exponentials_at_the_edges():
    def function(x, z):
        return x**3, x**-1, x**12, x**-1.5, x**2.5, x**0.5, x**-0.5, np.exp(z).real, np.exp(z).imag

    x = np.array([0, -0.0, 0.3, -2.5, 7, 709.9, np.inf, -np.inf, np.nan])
    z = np.stack(np.meshgrid(x, x), -1).view(complex)
    check(in_a_segment(function), (x, z), ulps=8)


def test_correlations_have_no_padding_and_either_may_be_longer():
    def function(a, v):
        modes = ("valid", "same", "full")
        return [each(a, v, mode) for each in (np.convolve, np.correlate) for mode in modes]

    weights = np.array([np.inf, 1, 2, 3])
    calls = [(values(n, float), values(m, float)) for n, m in ((9, 4), (4, 9), (5, 5), (3, 4))]
    check(
        in_a_segment(function), *calls, (np.ones(6), weights), (values(2, "c16"), values(5, "c16"))
    )


def test_less_usual_arguments():
    def function(x, counts, n):
        square, single = np.zeros((3, 3)), x.astype("f4")
        np.fill_diagonal(square, x[0])
        return (
            *(np.repeat(x, counts, axis=0), np.repeat(x.T, counts, 1), np.repeat(counts, counts)),
            *(
                np.diff(x, prepend=0),
                np.diff(x, 2, 0, append=x[:1]),
                x.item(n),
                x.item(1, 2),
                square,
            ),
            *(
                np.mgrid[0:1:0.25, -1 : 1 : n * 1j],
                np.mgrid[0.5:n:0.3],
                np.linspace(single[0, 0], 3, n),
            ),
            *(*np.histogram(single, n), *np.histogram(single, 7, (-0.3, 0.9))),
        )

    calls = [(values((4, 5), float), np.array(x), 5) for x in ([2, 0, 1, 3], [1, -1, 0, 0])]
    check(in_a_segment(function), *calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.add(x, x[None], out=x),
        lambda x: np.take(x, x * 0),
        lambda x: np.add(x, x > 0, casting="no"),
        lambda x: np.sqrt(x, dtype=np.float32, casting="safe"),
        lambda x: np.less(x.astype(np.int8), x.astype(np.int16), casting="equiv"),
    ],
)
def test_what_numpy_refuses_is_not_compiled(function):
    with pytest.raises(pf.TraceError):
        pf.jit(in_a_segment(function), strict=True)(np.ones(3))


def test_short_rows_are_sorted():
    def function(x):
        stable = np.argsort(x, axis=0, kind="stable")
        return np.sort(x), np.sort(x.T, None), stable, np.median(x, 1), np.median(x[1:])

    x = values((5, 6), float).round()
    x[0, 1:4] = np.nan, np.inf, np.nan
    check(in_a_segment(function), (x + 0.0,), (x[:, :5] + 0.0,), ulps=0)
    check(in_a_segment(lambda x: np.median(x)), (np.array([2**62, 1, 2**62 + 5, 2**62]),))
    with pytest.raises(pf.TraceError, match="more than 64"):
        pf.jit(in_a_segment(lambda x: np.sort(x)), strict=True)(np.ones(65))


def test_interpolation():
    def function(x, xp, fp):
        return np.interp(x, xp, fp), np.interp(x[3], xp, fp, left=-1, right=x[0])

    x = np.array([-1, 0, 0.1, 9, 1, 1.5, 2, 2.5, 3, 3.5, 4, np.nan, np.inf, -np.inf])
    grids = ([0, 1, 2, 3, 4.0], [0, 0.05, 2, 2, 3.5], [4, 3, 2, 1, 0.0])
    tables = (values(5, float), np.array([1, np.inf, np.inf, 2, -np.inf]), np.ones(4))
    check(in_a_segment(function), *[(x, np.array(a), b) for a in grids for b in tables], ulps=0)


def test_small_matrices_are_factored():
    def function(a, b):
        return np.linalg.solve(a, b), np.linalg.inv(a[1]), np.linalg.det(a)

    def factor(a):
        return np.linalg.cholesky(a)

    rng = np.random.default_rng(0)
    a, b = rng.random((2, 5, 5)) + 9 * np.eye(5)[[3, 0, 4, 1, 2]], rng.random((5, 6))
    z = (a + 1j * a[::-1, ::-1]).astype(np.complex64)
    check(in_a_segment(function), (a, b), (a * [1, 1, 0, 1, 1], b))
    check(in_a_segment(lambda a, b: np.linalg.solve(a, b)), (z[0], b[:, 0].astype(np.float32)))
    wide = rng.random((37, 37)) + 40 * np.eye(37)[::-1]
    (segment,) = check(in_a_segment(lambda a: np.linalg.inv(a)), (wide,))._segments
    assert not segment.is_exact
    many = rng.random((2, 5, 37)) + 1j * rng.random((2, 5, 37))
    check(in_a_segment(lambda a, b: np.linalg.solve(a, b)), (z.astype(complex), many))
    square = z[0] @ z[0].conj().T
    check(in_a_segment(factor), (square,), (-square,))


@pytest.mark.parametrize("unit", [1, 0.6 + 0.8j])
def test_a_determinant_survives_partial_products_out_of_range(unit):
    jitted = pf.jit(in_a_segment(lambda a: np.linalg.det(a)), strict=True)
    for pivots in ([1e200, -1e200, 1e-300], [1e-200, 1e-200, 1e300], [1e200, 1e200, 0], [2, 3, 4]):
        a = unit * np.diag(np.array(pivots, float))[[1, 0, 2]]
        np.testing.assert_allclose(jitted(a), np.linalg.det(a), rtol=1e-12)


def test_numerical_formulas():
    def function(x, row):
        slopes = *np.gradient(x, 0.5, 2), np.gradient(x, axis=1), np.trapezoid(x, row**2)
        averages = np.average(x, 1, row), np.average(x.T, 0, row), np.average(x, weights=x * x)
        selected = np.select([x < 1, row < 3], [x, row], -1)
        return *slopes, *averages, selected, np.polyval(row, x), np.polyval(row, 0.5)

    x, row = np.arange(30).reshape(5, 6) % 7 - 2, np.arange(6)
    check(in_a_segment(function), (x, row), (x, 0 * row))


def test_an_array_of_a_comprehension_is_filled_by_a_loop():
    def function(x, n):
        rows = np.array([x[i:][:5].sum() * x for i in range(2, n)])
        return rows, np.asarray([(i, each) for i, each in enumerate(x)])

    def halve(x):
        x /= 2
        return x

    def changing(x, n):
        return np.array([halve(x) for _ in range(n)]), np.array([i or 0.5 for i in range(n)])

    check(in_a_segment(function), (values(70, float), 99), (values(5, float), 3))
    check(in_a_segment(changing), (np.ones(5), 3), (np.ones(5), 0))
