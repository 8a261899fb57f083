"""Complex arithmetic with NumPy's results, which for the functions are those of C99's Annex G.

PyOpenCL's versions go wrong at zeros, infinities and large values. `helpers` fills in these texts:
$T is the complex type and $R the real one, $new makes a complex number, and $times is a product
that is rounded before it is used. $complex_NAME is a text from here. The rest are real functions.
"""

from string import Template

BASICS = {
    "new": ("$Z", "($T real, $T imag)", "$make{real, imag}"),
    "fromreal": ("$Z", "($T real)", "$make{real, 0}"),
    "real": ("$T", "($Z a)", "a.real"),
    "imag": ("$T", "($Z a)", "a.imag"),
    "abs": ("$T", "($Z a)", "hypot(a.real, a.imag)"),
    "neg": ("$Z", "($Z a)", "$make{-a.real, -a.imag}"),
    "conj": ("$Z", "($Z a)", "$make{a.real, -a.imag}"),
    "add": ("$Z", "($Z a, $Z b)", "$make{a.real + b.real, a.imag + b.imag}"),
    "sub": ("$Z", "($Z a, $Z b)", "$make{a.real - b.real, a.imag - b.imag}"),
}
"""What OpenCL gets from PyOpenCL's header. Here $Z is the complex type, and $T the real one."""

_PARTS = "const $R x = a.real, y = a.imag;\n"


def basic_function(name: str, real: str, make: str) -> str:
    """One of `BASICS`, less its qualifiers. `make` goes before the braces around the two parts."""
    result, parameters, value = BASICS[name]
    text = f"{result} c{real}_{name}{parameters} {{ return {value}; }}"
    return Template(text).substitute(T=real, Z=f"c{real}_t", make=make)


def _mirrored(function: str) -> str:
    """With the parts exchanged before and after, sinh is sin, and tanh is tan."""
    return f"const $T w = $complex_{function}($new(a.imag, a.real));\nreturn $new(w.imag, w.real);"


TEXTS = {
    "equal": "return a.real == b.real && a.imag == b.imag;",
    "isnan": "return isnan(a.real) || isnan(a.imag);",
    "isinf": "return isinf(a.real) || isinf(a.imag);",
    "isfinite": "return isfinite(a.real) && isfinite(a.imag);",
    "widen": "return cdouble_new(a.real, a.imag);",
    "narrow": "return cfloat_new(a.real, a.imag);",
    "square": "return $complex_multiply(a, a);",
    # NumPy's `*` on arrays has these multiply-adds, and its `power` has none.
    "multiply": """\
return $new($mad(a.real, b.real, -$times(a.imag, b.imag)),
            $mad(a.real, b.imag, $times(a.imag, b.real)));""",
    "product": """\
return $new($times(a.real, b.real) - $times(a.imag, b.imag),
            $times(a.real, b.imag) + $times(a.imag, b.real));""",
    "multiply_add": """\
return $new($mad(-a.imag, b.imag, $mad(a.real, b.real, c.real)),
            $mad(a.imag, b.real, $mad(a.real, b.imag, c.imag)));""",
    # Smith's method, which squares nothing that could overflow.
    "divide": _PARTS
    + """\
if (b.real == 0 && b.imag == 0)
  return $new(x / $fabs(b.real), y / $fabs(b.real));
if ($fabs(b.real) >= $fabs(b.imag)) {
  const $R r = b.imag / b.real, s = 1 / (b.real + $times(b.imag, r));
  return $new($times(x + $times(y, r), s), $times(y - $times(x, r), s));
}
const $R r = b.real / b.imag, s = 1 / (b.imag + $times(b.real, r));
return $new($times($times(x, r) + y, s), $times($times(y, r) - x, s));""",
    "reciprocal": _PARTS
    + """\
const int is_flat = $fabs(y) <= $fabs(x);
const $R r = is_flat ? y / x : x / y, d = is_flat ? x + $times(y, r) : $times(x, r) + y;
return is_flat ? $new(1 / d, -r / d) : $new(r / d, -1 / d);""",
    "sqrt": _PARTS
    + """\
if (isinf(y))
  return $new(INFINITY, y);
if (x == 0 && y == 0)
  return $new(0, y);
/* The scale keeps the sum from overflowing, and from losing a subnormal's bits. */
const $R most = $fmax($fabs(x), $fabs(y)), root = most > 1 ? 0.5f : most < 0x1p-60f ? 0x1p30f : 1;
const $R u = $fabs(x) * (root * root), v = y * (root * root);
const $R large = $sqrt((u + $hypot(u, v)) / 2) / root, small = $fabs(y) / (2 * large);
return x < 0 ? $new(small, $copysign(large, y)) : $new(large, $copysign(small, y));""",
    # a * exp(b.real) * b.imag, where the exponential alone would overflow.
    "grown": """\
const $R h = $exp(b.real / 4), last = h * b.imag;
return $new($times(a.real * h * h * h, last), $times(a.imag * h * h * h, last));""",
    "exp": _PARTS
    + """\
if (y == 0)
  return $new($exp(x), y);
if (isinf(x) && !isfinite(y))
  return x < 0 ? $new(0, $copysign(($R)0, y)) : $new(x, NAN);
const $R e = $exp(x), c = $cos(y), s = $sin(y);
return isinf(e) ? $complex_grown($new(c, s), $new(x, 1)) : $new($times(e, c), $times(e, s));""",
    "log": _PARTS
    + """\
const $R most = $fmax($fabs(x), $fabs(y)), least = $fmin($fabs(x), $fabs(y)), angle = $atan2(y, x);
if (most > 0.5f && most < 2 && angle == angle)
  return $new($log1p($times(most - 1, most + 1) + $times(least, least)) / 2, angle);
const $R scale = most > 0x1p100f ? 0.25f : most < 0x1p-100f ? 0x1p60f : 1;
return $new($log($hypot(x * scale, y * scale)) - $log(scale), angle);""",
    "sinh": _PARTS
    + """\
if (y == 0)
  return $new($sinh(x), y);
if (!isfinite(y) && (x == 0 || isinf(x)))
  return $new(x == 0 ? x : INFINITY, NAN);
const $R h = $cosh(x), c = $cos(y), s = $sin(y);
if (isinf(h))
  return $complex_grown($new(x < 0 ? -c : c, s), $new($fabs(x), 0.5f));
return $new($times($sinh(x), c), $times(h, s));""",
    "cosh": _PARTS
    + """\
if (y == 0)
  return $new($cosh(x), x == x ? y * $copysign(($R)1, x) : y);
if (!isfinite(y) && (x == 0 || isinf(x)))
  return x == 0 ? $new(NAN, 0) : $new(INFINITY, NAN);
const $R h = $cosh(x), c = $cos(y), s = $sin(y);
if (isinf(h))
  return $complex_grown($new(c, x < 0 ? -s : s), $new($fabs(x), 0.5f));
return $new($times(h, c), $times($sinh(x), s));""",
    "tanh": _PARTS
    + """\
if (y == 0)
  return $new($tanh(x), y);
if (!isfinite(y))
  return isinf(x) ? $new($copysign(($R)1, x), $copysign(($R)0, y)) : $new(x == 0 ? x : NAN, NAN);
const $R c = $cos(y), s = $sin(y);
if ($fabs(x) > 20)
  return $new($copysign(($R)1, x), $times(4 * s * c, $exp(-2 * $fabs(x))));
const $R h = $sinh(x), d = $times(h, h) + $times(c, c);
return $new(h * $cosh(x) / d, s * c / d);""",
    "sin": _mirrored("sinh"),
    "tan": _mirrored("tanh"),
    "cos": "return $complex_cosh($new(-a.imag, a.real));",
    # The direction of an infinite number, or a finite one with 0 for a NaN.
    "direction": _PARTS
    + """\
if (isinf(x) || isinf(y))
  return $new($copysign(($R)(isinf(x) != 0), x), $copysign(($R)(isinf(y) != 0), y));
return $new(x == x ? x : 0, y == y ? y : 0);""",
    "pow": """\
if (b.real == 0 && b.imag == 0)
  return $new(1, 0);
if (a.real == 0 && a.imag == 0)
  return b.real > 0 ? $new(0, 0) : $new(NAN, NAN);
if (b.imag == 0 && $fabs(b.real) < 100 && b.real == (int)b.real) {
  if (b.real == 1 || b.real == 2 || b.real == 3) {
    const $T square = $complex_product(a, a);
    return b.real == 1 ? a : b.real == 2 ? square : $complex_product(a, square);
  }
  $T power = $new(1, 0);
  for (int n = (int)$fabs(b.real); n; n >>= 1, a = $complex_product(a, a))
    if (n & 1)
      power = $complex_product(power, a);
  return b.real < 0 ? $complex_divide($new(1, 0), power) : power;
}
const $T l = $complex_log(a);
$T w = $complex_product(b, l);
/* C's product of an infinity is an infinity. */
if (isnan(w.real) && isnan(w.imag)) {
  const $T way = $complex_product($complex_direction(b), $complex_direction(l));
  if ($complex_isinf(b) || $complex_isinf(l) || $complex_isinf(way))
    w = $new(way.real * INFINITY, way.imag * INFINITY);
}
return $complex_exp(w);""",
}
ARITIES = {
    **dict.fromkeys(TEXTS, 1),
    **dict.fromkeys(("equal", "multiply", "product", "divide", "grown", "pow"), 2),
    "multiply_add": 3,
}
