"""Every operator and function against NumPy, in scalar and in vector code."""

import re

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

NUMPY = {
    **{name: getattr(np, name) for name in dir(np) if isinstance(getattr(np, name), np.ufunc)},
    **{name: getattr(np, name) for name in ("real", "imag", "int8", "uint8", "int32", "int64")},
    **{"float16": np.float16, "float32": np.float32, "max": np.maximum, "min": np.minimum},
}


def check(expressions, tag, **arguments):
    """An expression is either Python too, or a pair of the kernel's and NumPy's spelling."""
    pairs = [(text, text) if isinstance(text, str) else text for text in expressions]
    arrays = [name for name, value in arguments.items() if np.ndim(value)]
    rules = [f"{name} := {name}_array[i]" for name in arrays]
    lines = [f"y{number}[i] = {text}" for number, (text, _) in enumerate(pairs)]
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "\n".join([*rules, "for i", *lines, "end"]))
    run = pf.compile(pf.tag_inames(kernel, {"i": tag}) if tag else kernel)
    passed = {f"{name}_array" if name in arrays else name: x for name, x in arguments.items()}
    assert run.variant(**passed).generated.notes == ()
    results = run(**passed)
    for number, (text, python) in enumerate(pairs):
        found = getattr(results, f"y{number}")
        with np.errstate(all="ignore"):
            wanted = np.broadcast_to(eval(python, NUMPY | {"np": np}, arguments), found.shape)
        assert found.dtype == wanted.dtype, text
        if wanted.dtype.kind in "fc":
            tolerance = 8 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(found, wanted, rtol=tolerance, err_msg=text)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=text)


def all_pairs(first, second=None):
    a, b = np.meshgrid(first, first if second is None else second)
    return {"a": a.ravel(), "b": b.ravel()}


def integers(dtype):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 33, 64, info.max - 1, info.max]
    return np.array([value for value in values if value >= info.min], dtype)


FLOATS = [-np.inf, -7.5, -3, -0.5, -0.0, 0, 0.375, 1, 2.5, 3, 40, np.inf, np.nan]
both = pytest.mark.parametrize("tag", [None, "vec"])


@both
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_operators(dtype, tag):
    expressions = [
        *(f"a {operator} b" for operator in (*"+-*/%&|^<", "//", "<<", ">>", "==", ">=")),
        *("-a", "~a", "a - 1", "a - 3*b", "a*b // 2", "a + 1 > a", "(a + b) >> 1", "~a // 3"),
        *("a // 4", "a % 4", "a // 3", "a % 3", "a >> 2", "a << 3", "a**2", "a**5", "a**(b & 15)"),
        *("abs(a)", "sign(a)", "max(a, b)", "min(a, 5)", "fmod(a, b)", "floor(a)", "isnan(a)"),
        *("a > -1", "a < 300", "a == 2**40", "a*0.5", "int8(a)", "int64(a)", "float32(a)"),
        ("a if a < b else 3", "np.where(a < b, a, 3)"),
        ("not a", "a == 0"),
        ("a and b or a == 7", "(a != 0) & (b != 0) | (a == 7)"),
    ]
    check(expressions, tag, **all_pairs(integers(dtype)))


@both
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_float_operators(dtype, tag):
    expressions = [
        *(f"a {operator} b" for operator in ("+", "-", "*", "/", "//", "%", "<", "!=", ">=")),
        *(f"{name}(a)" for name in ("exp", "log", "tanh", "sqrt", "sin", "floor", "rint", "abs")),
        *(f"{name}(a)" for name in ("sign", "isnan", "isinf", "isfinite", "float16")),
        *(f"{name}(a, b)" for name in ("max", "min", "fmax", "fmin", "hypot", "copysign")),
        *("-a", "a**2", "a**3", "a**-2", "a**0", "abs(a)**0.5", "abs(a)**b", "2**a", "a - (b - a)"),
        *("a / (b*a)", "a*0.1", "max(a, 0)", "1/(-a)", "(a < b) == (b < 1)", "(a > 0)*b"),
        ("signbit(a) and a == a", "signbit(a) & (a == a)"),
        ("a if a > 0 else 0.5*b", "np.where(a > 0, a, 0.5*b)"),
        ("a*sqrt(2.0)", "a*2**0.5"),
        ("a*M_PI", "a*np.pi"),
    ]
    check(expressions, tag, **all_pairs(np.array(FLOATS, dtype)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_no_lane_changes_what_the_devices_functions_give_in_another(dtype):
    random = np.random.default_rng(0)
    rare = [*FLOATS, 1e-18, -1e-9, 200, 3e9, -1e18]
    kinds = [random.integers(-300, 300, 8000), random.random(8000), random.choice(rare, 2000)]
    a, b = (random.permutation(np.concatenate(kinds)).astype(dtype) for _ in "ab")
    names = "tan asin acos atan sinh cosh asinh acosh atanh cbrt exp2 expm1 log2 log10 log1p"
    pairs = ["atan2(a, b)", "hypot(a, b)", "a**b", "fmod(a, b)", "a % b", "a // 3"]
    check([*(f"{name}(a)" for name in names.split()), *pairs], "vec", a=a, b=b)


@both
@pytest.mark.parametrize(
    ("left", "right"), [("i1", "u1"), ("i8", "u8"), ("i4", "f4"), ("u1", "f4"), ("u4", "i2")]
)
def test_mixed_types(left, right, tag):
    second = np.array(FLOATS, right) if right == "f4" else integers(right)
    operators = ("+", "-", "*", "/", "<", "==", ">=", "!=")
    expressions = [*(f"a {op} b" for op in operators), "b < a", "b - a", "max(a, b)"]
    check(expressions, tag, **all_pairs(integers(left), second))


@both
def test_bools(tag):
    expressions = [
        *("a + b", "a * b", "a & b", "a | b", "a ^ b", "~a", "a + 1", "a*0.5", "a < b", "a == b"),
        *("max(a, b)", "a / b", "int32(a) - b", "a & flag"),
        ("a if b else flag", "np.where(b, a, flag)"),
        ("flag and a", "flag & a"),
        ("not flag or a", "a"),
    ]
    check(expressions, tag, flag=True, **all_pairs(np.array([0, 1, 1, 0, 1, 0, 0], bool)))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_numbers(dtype):
    expressions = [
        *("a + b", "a - b", "a*b", "a/b", "-a", "a == b", "a != b", "2*a", "a*1j", "a**2", "a*z"),
        *("abs(a)", "conj(a)", "a.real", "imag(a)", "sqrt(a)", "exp(a)", "isnan(a)", "x*1j + a"),
        ("a if x > 3 else 0", "np.where(x > 3, a, 0)"),
    ]
    values = np.array([1 + 2j, -0.5 + 0.25j, 3, 2 - 1j], dtype)
    check(expressions, None, z=2 - 1j, x=np.arange(16.0), **all_pairs(values))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_zeros_and_infinities(dtype):
    z = np.array([0, -4, complex(-4, -0.0), 800, complex(1, np.inf)], dtype)
    lines = ["root[i] = sqrt(z[i])", "e[j] = exp(z[j])", "p[j] = z[j]**2.5", "one[j] = z[j]**w"]
    kernel = pf.make_kernel(["{[i]: 0<=i<5}", "{[j]: 0<=j<4}"], lines)
    result = pf.compile(kernel)(z=z, w=0.0)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result.root, np.sqrt(z), rtol=1e-6)
        np.testing.assert_allclose(result.e, np.exp(z[:4]), rtol=1e-6)
        np.testing.assert_allclose(result.p, z[:4] ** 2.5, rtol=1e-5)
    np.testing.assert_array_equal(result.one, np.ones(4))


@both
def test_python_numbers_take_the_precision_around_them(tag):
    expressions = [
        *("x*alpha", "x + k", "small + k", "small*alpha", "x*exact", "x + k // 2", "x + k % 2"),
        ("x*(1.0/n)", "x*(1.0/len(x))"),
        ("x + i", "x + np.arange(len(x), dtype=x.dtype)"),
        ("small + i", "small + np.arange(len(x), dtype=np.int32)"),
        ("(i - 20) // 3", "(np.arange(len(x)) - 20) // 3"),
        ("(i - 20) % k", "(np.arange(len(x)) - 20) % k"),
        ("i*2**31 + 1", "np.arange(len(x))*2**31 + 1"),
        ("i/n", "np.arange(len(x))/len(x)"),
        ("(1 + 1e-10 - 1)*x", "(1 + 1e-10 - 1)*x"),
    ]
    x, small = np.arange(70, dtype=np.float32), np.arange(70, dtype=np.int8)
    check(expressions, tag, x=x, small=small, alpha=0.1, k=-7, exact=np.float64(0.1))


def test_sums_keep_their_association():
    big = np.array([1e8, 3e8], np.float32)
    check(["(a + 1) - a", "1 + (a - a)", "a*(a*1e-30)*1e30"], None, a=big)


def test_a_constant_that_does_not_fit_is_refused():
    run = pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + 300"))
    with pytest.raises(pf.KernelError, match="300 doesn't fit uint8"):
        run(x=np.zeros(3, np.uint8))


@pytest.mark.parametrize("tag", [None, "vec"])
def test_a_subscript_widens_small_integers_and_keeps_a_hash_unsigned(tag):
    indices = ["x[i] % n", "(x[i]*31 + k[i]) % 199", "x[i] >> 57", "x[i] // 2**57", "(k[i]*77) % n"]
    lines = [f"y[{row}, i] = a[{index}]" for row, index in enumerate(indices)]
    kernel = pf.make_kernel("{[i,j]: 0<=i<m and 0<=j<n}", ["for i", *lines, "end", "b[j] = a[j]"])
    kernel = pf.tag_inames(kernel, {"i": tag}) if tag else kernel
    random = np.random.default_rng(0)
    x, k = random.integers(0, 2**64, 37, np.uint64), random.integers(0, 256, 37, np.uint8)
    expected = [x % 200, (x * 31 + k) % 199, x >> 57, x // 2**57, k.astype(int) * 77 % 200]
    arguments = {"a": np.arange(200), "x": x, "k": k, "n": 200}
    y = np.zeros((len(indices), 37), int)
    pf.compile(kernel)(y=y, **arguments)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(interpret(kernel, **arguments)["y"], expected)


def test_long_constants_are_exact_until_no_type_holds_them():
    check(["a * 2**200", "a / (1 << 70)", "a * (-1)**1001"], None, a=np.arange(3.0))
    with pytest.raises(pf.KernelError, match="beyond every type"):
        check(["a / 10**(10**9)"], None, a=np.arange(3.0))


def test_a_python_integer_that_does_not_fit_is_refused():
    run = pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] + k"))
    with pytest.raises(pf.ArgumentError, match="int8"):
        run(x=np.zeros(3, np.int8), k=300)


@pytest.mark.parametrize(
    ("text", "dtype", "message"),
    [
        ("x[i] & 1", "f4", "needs integers"),
        ("x[i] < 1", "c8", "no order"),
        ("erf(x[i])", "c8", "takes no complex"),
        ("x[x[i]]", "f4", "used as an index"),
    ],
)
def test_operands_of_the_wrong_kind_are_refused(text, dtype, message):
    with pytest.raises(pf.KernelError, match=message):
        pf.compile(pf.make_kernel("{[i]: 0<=i<n}", f"y[i] = {text}"))(x=np.zeros(3, dtype), n=3)


@pytest.mark.parametrize("lanes", [1, 4, 8, 16])
def test_float16_conversions_are_exact(lanes):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        widened = halves.astype(np.float32)
        ties = (widened + np.roll(widened, 1)) / 2
        x = np.concatenate([widened, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        x = np.append(x, np.float32([65519.99, 65520, 1e30, 1e-30]))
        rounded = x.astype(np.float16)
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "h[i] = float16(x[i])\ny[i] = float32(z[i])")
    found = pf.compile(pf.split_iname(kernel, "i", lanes, inner_tag="vec"))(x=x, z=rounded)
    np.testing.assert_array_equal(found.h, rounded, strict=True)
    np.testing.assert_array_equal(found.y, rounded.astype(np.float32), strict=True)


@pytest.mark.parametrize("tag", [None, "vec"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_float_wraps_around_in_a_narrow_integer(tag, dtype):
    x = np.resize(np.array([200, 300.5, -200, -1, -0.5, 40000, -40000], dtype), 37)
    narrow = ["int8", "uint8", "int16", "uint16", "uint32"]
    check([(f"{name}(x)", f"x.astype(np.int64).astype(np.{name})") for name in narrow], tag, x=x)
    store = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]")
    y = pf.compile(pf.tag_inames(store, {"i": tag}) if tag else store)(x=x, y=np.zeros(37, "u1"))
    np.testing.assert_array_equal(y, x.astype(np.int64).astype(np.uint8))


@pytest.mark.parametrize("text", ["a + -b", "a + (-b) + 1", "a - 1 + -(b*100)", "a - b", "a - -b"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32])
def test_a_negated_term_wraps_around_in_its_own_type(text, dtype):
    arrays = {"a": np.arange(4), "b": np.array([3, -128, 0, 127]).astype(dtype)}
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = " + re.sub("[ab]", r"\g<0>[i]", text))
    np.testing.assert_array_equal(pf.jit(kernel)(**arrays), eval(text, {}, arrays), strict=True)


def test_a_negated_term_in_a_subscript_is_affine():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[n - 1 + -i]")
    np.testing.assert_array_equal(pf.jit(kernel)(x=np.arange(3)), [2, 1, 0])
