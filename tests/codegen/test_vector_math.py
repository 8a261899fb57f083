import math
from dataclasses import replace
from functools import cache

import numpy as np
import pyopencl as cl
import pytest

import polyfuse as pf
from polyfuse.codegen.library.vector_math import inline_function
from polyfuse.runtime.devices import get_device

ULP_BOUNDS = {"exp": 3, "log": 3, "tanh": 5, "erf": 16}
CASES = [
    (name, np.dtype(dtype))
    for name in ULP_BOUNDS
    for dtype in (np.float32, np.float64)
    if inline_function(name, dtype, 8)
]
WIDTHS = (1, 2, 4, 8, 16)


@cache
def queue():
    return cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))


@cache
def program(fused):
    """One device function per case, which runs the width that it is told to."""
    source = ""
    for name, dtype in CASES:
        scalar, calls = "float" if dtype == np.float32 else "double", ""
        for width in WIDTHS:
            function, (definition,) = inline_function(name, dtype, width)
            cast = f"(__global {scalar}{width if width > 1 else ''} *)"
            source += definition.replace("CONTRACT ON", f"CONTRACT {'ON' if fused else 'OFF'}")
            source += "\n"
            calls += (
                f"if (width == {width}) for (int i = 0; i < n/{width}; ++i)"
                f" ({cast}y)[i] = {function}(({cast}x)[i]);\n"
            )
        source += (
            f"__kernel void {name}_{dtype}(__global {scalar} *x, __global {scalar} *y,"
            f" int n, int width) {{ {calls} }}\n"
        )
    return {
        each.function_name: each
        for each in cl.Program(queue().context, source).build(["-w"]).all_kernels()
    }


def on_device(name, x, width=8, fused=True):
    padded = np.resize(x, -(-len(x) // 16) * 16)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffer = cl.Buffer(queue().context, flags, hostbuf=padded)
    scalars = np.int32(len(padded)), np.int32(width)
    program(fused)[f"{name}_{x.dtype}"](queue(), (1,), (1,), buffer, buffer, *scalars)
    cl.enqueue_copy(queue(), padded, buffer)
    return padded[: len(x)]


def exact(name, x):
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)
        if name == "erf":
            return np.fromiter(map(math.erf, wide.tolist()), float, len(x))
        return getattr(np, name)(wide)


def ulp_errors(found, wanted):
    """Infinite where one of the two is NaN or infinite and the other is not the same."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        rounded = wanted.astype(found.dtype)
        exponent = np.where(wanted == 0, info.minexp, np.frexp(wanted)[1] - 1)
        errors = np.ldexp(abs(found - wanted), info.nmant - np.maximum(exponent, info.minexp))
    same = (found == rounded) | np.isnan(found) & np.isnan(rounded)
    return np.where(np.isfinite(found) & np.isfinite(rounded), errors, np.where(same, 0, np.inf))


def sweep(dtype, count):
    """Bit patterns from all over the type, the ranges that matter most, and each range's edges."""
    info, unsigned = np.finfo(dtype), np.dtype(f"u{dtype.itemsize}")
    step = 2**info.bits // count - 1
    patterns = (np.arange(count, dtype=unsigned) * unsigned.type(step)).view(dtype)
    limits = [info.max, info.smallest_normal, info.smallest_subnormal]
    logs = [*map(math.log, limits), math.log(info.smallest_subnormal) - math.log(2)]
    edges = np.array([0, 1, 0.5**0.5, 2**0.5, 15**0.5, np.inf, *limits, *logs], dtype)
    around = edges.view(unsigned)[:, None] + np.arange(-2000, 2000).astype(unsigned)
    spans = [(logs[-1] - 2, logs[0] + 2), (-20, 20), (0, 2)]
    dense = [np.linspace(*span, count // 2).astype(dtype) for span in spans]
    return np.concatenate(
        [patterns, around.ravel().view(dtype), -around.ravel().view(dtype), *dense]
    )


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_stays_within_opencls_bound_at_every_width(name, dtype):
    x = sweep(dtype, 1 << 20)
    wanted = exact(name, x)
    for width, fused in [*((width, True) for width in WIDTHS), (8, False)]:
        errors = ulp_errors(on_device(name, x, width, fused), wanted)
        assert errors.max() <= ULP_BOUNDS[name], (width, fused, x[errors.argmax()])


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize("width", [1, 8])
def test_special_values_are_exact(name, dtype, width):
    inf, nan = np.inf, np.nan
    pairs = {
        "exp": [(0, 1), (-0.0, 1), (inf, inf), (-inf, 0.0), (-1e9, 0.0), (-1e4, 0.0), (1e4, inf)],
        "log": [(1, 0.0), (0, -inf), (-0.0, -inf), (inf, inf), (-1, nan), (-inf, nan)],
    }.get(name, [(0, 0.0), (-0.0, -0.0), (inf, 1), (-inf, -1), (30, 1), (-1e30, -1)])
    x, wanted = np.array([*pairs, (nan, nan)], dtype).T
    found = on_device(name, x, width)
    np.testing.assert_array_equal(found, wanted)
    assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize(("name", "dtype"), [case for case in CASES if case[0] in ("tanh", "erf")])
def test_never_passes_one(name, dtype):
    assert on_device(name, np.linspace(3, 25, 1 << 20).astype(dtype)).max() == 1


def test_leaves_the_rest_to_the_device():
    assert inline_function("tan", np.float32, 8) is None
    assert inline_function("exp", np.complex64, 8) is None
    assert inline_function("exp", np.float32, 3) is None


@pytest.mark.parametrize(
    ("device", "vector_bytes", "dtype"),
    [(None, 32, "f4"), (None, 64, "f8"), (None, 64, "f2"), ("cpu", 32, "f4")],
)
def test_interleaved_vectors_give_the_bits_of_scalars(monkeypatch, device, vector_bytes, dtype):
    target = replace(get_device(device).target, vector_bytes=vector_bytes)
    monkeypatch.setattr(get_device(device), "target", target)
    text = """
    y[i,j] = exp(x[i,j])
    z[i,k] = tanh(x[i,k])/3 if k < i else sqrt(log(x[i,k]))
    s[i] = max(r, exp(x[i,r]))
    """
    kernel = pf.make_kernel("{[i,j,k,r]: 0<=i<n and 0<=j,k,r<m}", text)
    function = pf.compile(pf.tag_inames(kernel, dict.fromkeys("jkr", "vec")), device=device)
    with np.errstate(over="ignore", invalid="ignore"):
        x = sweep(np.dtype("f8" if dtype == "f8" else "f4"), 1 << 16).astype(dtype)
    x = np.resize(x, (len(x) // 237, 237))
    outputs = dict(zip("syz", function(x=x)))
    assert function.variant(x=x).source.count("#if defined(__clang__) && (defined(__x86") > 3
    scalars = dict(zip("syz", pf.compile(kernel, device=device)(x=x)))
    np.testing.assert_equal(outputs, scalars)


def in_vectors(text, **arrays):
    return pf.compile(pf.tag_inames(pf.make_kernel("{[i]: 0<=i<n}", text), "i:vec"))(**arrays)


def require_ulps(found, wanted, bound):
    assert ulp_errors(found, wanted).max() <= bound
    assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sine_and_cosine_over_the_whole_range(dtype):
    """Next to the multiples of pi/2, all depends on the reduction."""
    multiples = np.arange(0, 700_000) * np.arccos(np.longdouble(0))
    x = np.concatenate([sweep(np.dtype(dtype), 1 << 16), multiples.astype(dtype)])
    sines, cosines = in_vectors("s[i] = sin(x[i])\nt[i] = cos(x[i])", x=x)[:2]
    for name, found in ("sin", sines), ("cos", cosines):
        require_ulps(found, exact(name, x), 4)
        assert np.nanmax(abs(found)) == 1


def test_powers_and_their_special_cases():
    special = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-45, 1e38, np.inf, -np.inf, np.nan]
    x = sweep(np.dtype(np.float32), 1 << 16)
    y = np.random.default_rng(0).normal(0, 3, len(x)).astype(np.float32)
    y[::2] **= 7
    pairs = np.meshgrid(*np.float32([special, special]))
    x, y = (np.append(first, rest) for first, rest in zip(pairs, (x, y)))
    with np.errstate(all="ignore"):
        powers, roots = in_vectors("p[i] = x[i]**y[i]\nq[i] = x[i]**-0.5", x=x, y=y)
        require_ulps(powers, np.float64(x) ** y, 16)
        require_ulps(roots, np.float64(x) ** np.full(len(x), -0.5), 16)


def test_powers_of_doubles():
    special = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 5e-324, 1e308, np.inf, -np.inf, np.nan]
    x, random = sweep(np.dtype(np.float64), 1 << 16), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        # The largest results magnify the logarithm's error most.
        y = random.uniform(-760, 760, len(x)) / np.log(abs(x))
        y[::3] = random.normal(0, 3, len(y[::3]))
        x, y = (np.append(a, b) for a, b in zip(np.meshgrid(special, special), (x, y)))
        require_ulps(in_vectors("p[i] = x[i]**y[i]", x=x, y=y), np.longdouble(x) ** y, 2)
    whole = [(a, b, a**b) for a in range(1, 200) for b in range(53) if a**b < 2**53]
    x, y, wanted = np.array(whole, np.float64).T.copy()
    np.testing.assert_array_equal(in_vectors("p[i] = x[i]**y[i]", x=x, y=y), wanted)
