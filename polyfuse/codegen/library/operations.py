"""The bodies of the operations that C lacks, or defines otherwise than NumPy does."""

from polyfuse.codegen.library import complex_math

# Each text serves scalars and vectors alike. $T is the type, $U its unsigned twin (32 bits at
# least for a scalar, which C would promote to int), and $M the type of a comparison's result.
_ANY_KIND = {
    "max": "return a > b ? a : b;",
    "min": "return a < b ? a : b;",
}
_INTEGER = {
    "square": "return $wrap($unsign(a) * $unsign(a));",
    "abs": "return a < $zero ? $wrap(-$unsign(a)) : a;",
    "sign": "return a > $zero ? $one : a == $zero ? $zero : ($T)(-1);",
    "left_shift": "return $unsign(b) < ($U)($bits) ? $wrap($unsign(a) << $unsign(b)) : $zero;",
    "right_shift": "return $unsign(b) < ($U)($bits) ? a >> b : a < $zero ? ($T)(-1) : $zero;",
    "power": """\
if (b < 0) /* Other bases than -1 are refused. */
  return b & 1 ? a : 1;
$U result = 1;
for ($U base = a; b; b >>= 1, base *= base)
  result *= b & 1 ? base : 1;
return result;""",
}
_UNSIGNED = {
    "floor_divide": "return b == $zero ? $zero : a / (b == $zero ? $one : b);",
    "remainder": "return a % (b == $zero ? $one : b);",
    "fmod": "return a % (b == $zero ? $one : b);",
}
# Dividing by 0 traps, and so does dividing the least integer by -1.
_SAFE_DIVISOR = "const $T d = b == $zero || b == -$one ? $one : b;\n"
_SIGNED = {
    "floor_divide": _SAFE_DIVISOR
    + """\
const $T q = a / d - (a % d != $zero && (a ^ d) < $zero ? $one : $zero);
return b == $zero ? $zero : b == -$one ? $wrap(-$unsign(a)) : q;""",
    "remainder": _SAFE_DIVISOR
    + "const $T r = a % d;\nreturn r != $zero && (r ^ d) < $zero ? r + d : r;",
    "fmod": _SAFE_DIVISOR + "return a % d;",
}
_FLOAT = {
    "square": "return $times(a, a);",
    # Of one nested `?:`, clang makes a branch on the data.
    "max": "const $T m = a > b ? a : b;\nreturn a != a ? a : m;",
    "min": "const $T m = a < b ? a : b;\nreturn a != a ? a : m;",
    "fmax": "const $T m = a > b ? a : b;\nreturn b != b ? a : m;",
    "fmin": "const $T m = a < b ? a : b;\nreturn b != b ? a : m;",
    "sign": "return a > $zero ? $one : a < $zero ? -$one : a == $zero ? $zero : a;",
    # As with pow, -0 gives +inf, and -inf gives 0.
    "inverse_root": "return a == -($T)(INFINITY) ? $zero : $one / $sqrt(a + $zero);",
    "isnan": "return a != a;",
    "isinf": "return $fabs(a) == ($T)(INFINITY);",
    "isfinite": "return $fabs(a) < ($T)(INFINITY);",
    "signbit": "return $signed_bits(a) < 0;",
    "remainder": """\
const $T r = $fmod(a, b);
return r == $zero ? $copysign($zero, b) : (r < $zero) != (b < $zero) ? r + b : r;""",
    "floor_divide": """\
const $T r = $fmod(a, b);
const $T q = (a - r) / b - (r != $zero && (r < $zero) != (b < $zero) ? $one : $zero);
const $T whole = $floor(q) + (q - $floor(q) > ($T)(0.5f) ? $one : $zero);
return b == $zero ? a / b : q == $zero ? $copysign($zero, a / b) : whole;""",
}
TEXTS = {
    "i": _ANY_KIND | _INTEGER | _SIGNED,
    "u": _ANY_KIND | _INTEGER | _UNSIGNED,
    "f": _ANY_KIND | _FLOAT,
    "c": complex_math.TEXTS,
}
RESULTS = {
    **dict.fromkeys(("isnan", "isinf", "isfinite", "signbit", "equal"), "$M"),
    "widen": "cdouble_t",
    "narrow": "cfloat_t",
}
