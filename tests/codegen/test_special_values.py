"""Zeros of both signs, infinities, NaN, and the ends of the range, against NumPy."""

import numpy as np
import pytest

import polyfuse as pf

COMPLEX = """
    a+b; a-b; -a; -a*b; a*b; a/b; 1/a; (1+2j)/a; abs(1/a); 2*a; a/2; a**2; a**3; a**-1; a**-2
    a**0.5; a**7; a**2.5; abs(a); conj(a); sqrt(a); exp(a); log(a); sin(a); cos(a); tan(a); sinh(a)
    cosh(a); tanh(a); a==b; isnan(a); isinf(a); isfinite(a)
"""
REAL = """
    a+b; a-b; -a; a+0; 0-a; a*0; a*b; a/b; a/3; a//b; a%b; a**b; a**2; a**3; a**-1; a**-2; a**0.5
    a**-0.5; a**0; abs(a); sign(a); sqrt(a); cbrt(a); exp(a); exp2(a); expm1(a); log(a); log2(a)
    log10(a); log1p(a); sin(a); cos(a); tan(a); asin(a); acos(a); atan(a); sinh(a); cosh(a); tanh(a)
    asinh(a); acosh(a); atanh(a); rint(a); floor(a); ceil(a); trunc(a); atan2(a,b); hypot(a,b)
    copysign(a,2); nextafter(a,b); fmod(a,b); a<b; a!=b; isnan(a); isinf(a)
"""


def listed(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def specials(dtype, *more):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 0.75, 1, 3, info.max, np.inf, *more]
    return np.array([*sizes, *np.negative(sizes), np.nan], info.dtype)


def complex_grid(parts, dtype):
    grid = np.empty((len(parts), len(parts)), dtype)
    grid.real, grid.imag = parts[:, None], parts
    return grid.ravel()


def differences(found, wanted, ulps):
    """Where they differ. Both parts of a complex number may be off by a share of the larger."""
    if wanted.dtype.kind == "b":
        return found != wanted
    info = np.finfo(wanted.dtype)
    ours, theirs = (np.stack([x.real, x.imag]) for x in (found, wanted))
    scale = np.where(np.isfinite(theirs), abs(theirs), 0).max(0)
    is_near = abs(ours - theirs) <= ulps * (info.eps * scale + info.smallest_subnormal)
    is_same = np.where((ours == 0) & (theirs == 0), np.signbit(ours) == np.signbit(theirs), is_near)
    is_same |= np.isinf(theirs) & (ours == theirs) | np.isnan(ours) & np.isnan(theirs)
    return ~is_same.all(0)


def faults(expressions, values, tag=None, ulps=16):
    """For each expression that is wrong at some pair of values, one such case."""
    a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    lines = [f"y{number}[i] = {text}" for number, text in enumerate(expressions)]
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "\n".join(["a := p[i]", "b := q[i]", *lines]))
    results = pf.compile(pf.tag_inames(kernel, {"i": tag}) if tag else kernel)(p=a, q=b)
    found = {}
    for number, text in enumerate(expressions):
        with np.errstate(all="ignore"):
            wanted = eval(text, dict(vars(np)), {"a": a, "b": b})
            ours = getattr(results, f"y{number}")
            for n in np.flatnonzero(differences(ours, wanted, ulps))[:1]:
                found[text] = (a[n], b[n], ours[n], wanted[n])
    return found


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_functions(dtype):
    assert faults(listed(COMPLEX), complex_grid(specials(dtype), dtype)) == {}


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_powers(dtype):
    # A power's angle has the logarithm's error times the exponent, so extremes have no one value.
    parts = np.array([0.0, -0.0, 0.75, -0.75, 1, -1, 3, -3, np.inf, -np.inf, np.nan])
    assert faults(["a**b", "a"], complex_grid(parts, dtype)) == {}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_real_functions(dtype):
    assert faults(listed(REAL), specials(dtype), "vec") == {}


@pytest.mark.parametrize("tag", ["g.0", "vec"])
def test_a_negative_float_wraps_around_in_uint64(tag):
    x = [-3.5, -0.5, 0.0, 7.5, -(2.0**62), 2.0**63 + 2.0**41] * 8
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = uint64(x[i])\nz[i] = uint64(float32(x[i]))")
    for found in pf.compile(pf.tag_inames(kernel, {"i": tag}))(x=np.array(x)):
        assert found.tolist() == [int(each) % 2**64 for each in x]
