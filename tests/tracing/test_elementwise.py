import itertools

import numpy as np
import pytest

import polyfuse as pf
from tests.tracing.agreement import assert_same, check, values

UNARY = """negative positive absolute fabs sign sqrt cbrt square reciprocal exp exp2 expm1 log log2
    log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh floor ceil
    trunc rint isnan isinf isfinite signbit deg2rad rad2deg logical_not invert conjugate modf"""
BINARY = """add subtract multiply divide floor_divide remainder fmod divmod maximum minimum fmax
    fmin less less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor left_shift right_shift arctan2 hypot copysign heaviside
    logaddexp logaddexp2"""
FLOATS = [0.0, -0.0, 0.5, -1.0, 2.5, -7.25, 3.0, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -3, 7, 9, -8]


def accepts(ufunc, *dtypes):
    try:
        ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))
    except TypeError:
        return False
    return True


@pytest.mark.parametrize("types", ["ff", "dq", "ii", "bB", "??", "ee"])
def test_every_ufunc(types):
    special = [np.array(FLOATS if t in "efd" else INTEGERS).astype(t) for t in types]
    a, b = (np.array(side, t) for side, t in zip(zip(*itertools.product(*special)), types))
    unary = [getattr(np, name) for name in UNARY.split() if accepts(getattr(np, name), a.dtype)]
    binary = [getattr(np, name) for name in BINARY.split()]
    binary = [ufunc for ufunc in binary if accepts(ufunc, a.dtype, b.dtype)]
    if a.dtype.kind != "f":
        # NumPy's result for 0 is whatever the processor makes of casting an infinity.
        unary.remove(np.reciprocal)
    check(lambda a, b: [*(f(a) for f in unary), *(f(a, b) for f in binary)], a, b, ulps=8)


def test_python_numbers_take_the_precision_of_what_they_meet():
    def function(f, i, u, m):
        return (
            *(f * 2.5, f + np.float64(1), f**2, f**-1, 2**f, i / 2, i * 2.5, i // -2, i**3, m**2),
            *(u - 10, 3 - u, -u, m + 1, m * f, u < 1000, u == -1, i + np.int64(1), f * 1j),
            *(np.where(m, f, 0), np.where(m, u, 0.5), np.where(i, 1, 2), np.add(i, u, dtype="f")),
            *(np.clip(i, -2, 1000), f.clip(min=0), np.clip(u, f, 5), np.round(f, 1), f.round()),
            *(f.astype(bool), (f * 9).astype(np.int16), m.astype("e"), np.nan_to_num(f / i)),
        )

    check(function, *(values(37, dtype) for dtype in ("f", "b", "B", "?")))


def test_complex_numbers():
    def function(z, x):
        return z * x - 1j, z / (z.conj() + 3), abs(z), z.real * z.imag, np.exp(z), z.sum(), z.var()

    check(function, values(19, "F"), values(19))


def test_half_precision_is_rounded_after_each_operation():
    check(lambda x: (x + 1000) - 1000, values(50, "e"), ulps=0)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x + x[:2], ValueError),
        (lambda x: x + 1000, OverflowError),
        (lambda x: x**-1, ValueError),
        (lambda x: (x > 0) - (x > 1), TypeError),
        (lambda x: np.add(x, 0.5, out=x), TypeError),
        (lambda x: np.add(x, 1, out=x[:2]), ValueError),
        (lambda x: x[3], IndexError),
        (lambda x: x[0, 0], IndexError),
        (lambda x: x.reshape(2, -1), ValueError),
        (lambda x: np.split(x, 2), ValueError),
        (lambda x: np.stack([x, x[1:]]), ValueError),
        (lambda x: np.concatenate([x, x[None]]), ValueError),
        (lambda x: x[:0].max(), ValueError),
        (lambda x: x[:0].argmax(), ValueError),
        (lambda x: x.sum(1), np.exceptions.AxisError),
        (lambda x: x @ x[:1], ValueError),
        (lambda x: np.einsum("i,i", x, x[:2]), ValueError),
        (lambda x: np.einsum("ij", x), ValueError),
        (lambda x: np.broadcast_to(x, (2, 3)).fill(0), ValueError),
    ],
)
def test_numpys_errors_stay_errors(function, error):
    for each in (function, pf.jit(function)):
        with pytest.raises(error):
            each(np.arange(3, dtype=np.int8))


def test_a_scalar_argument_must_fit_at_every_call():
    x = np.arange(3, dtype=np.int8)
    function = pf.jit(lambda x, n: (x + n, x**n))
    assert_same(function(x, 2), (x + 2, x**2))
    with pytest.raises(OverflowError):
        function(x, 1000)
    with pytest.raises(ValueError, match="negative"):
        function(x, -1)
