"""The built-in functions of OpenCL and CUDA that polyfuse leaves to the device."""

from __future__ import annotations

import re

from polyfuse.ir.functions import ADDRESS, ANYWHERE, FLOATING

_SCALAR = r"(u?(?:char|short|int|long|longlong)|float|double)"
_REAL = (
    r"(acos|asin|atan2?|cos|sin|tan)pi|logb|mad|(max|min)mag|powr|remainder|mix|(smooth)?step|dot"
    r"|degrees|radians|(fast_)?(length|distance|normalize)|normcdf(inv)?|erfc?inv|erfcx|rcbrt"
    r"|rhypot|[jy][01]|nearbyint|cyl_bessel_i[01]|r?norm[34]d"
)
_WITH_SUFFIX = "|".join([_REAL, *FLOATING, "pow|floor|ceil|trunc|fmax|fmin|fmod|fdivide|saturate"])
_KINDS = {
    "floating": rf"{_REAL}|(native|half)_(sin|cos|tan|r?sqrt|exp\d*|log\d*|recip|divide|powr)",
    "test": r"is(equal|notequal|(greater|less)(equal)?|lessgreater|normal|ordered|unordered)",
    "same": r"popcount|c[lt]z|m(ul|ad)(_hi|24)|(mad|add|sub)_sat|r?hadd|rotate|clamp|bitselect",
    "scaled": r"ldexp|pown|rootn|scalbn",
    "selected": r"select",
    "widened": r"upsample",
    "unsigned": r"abs_diff",
    "int": r"ilogbf?|__(popc|clz|ffs)(ll)?|__mul(hi|24)|__\w+2int_r[nzud]",
    "uint": r"get_work_dim|__(brev|byte_perm|umul(hi|24)|u?sad)|__\w+2uint_r[nzud]",
    "long": r"get_((global|local)_(id|size)|group_id|num_groups)|ll?(rint|round)f?|__mul64hi",
    "ulong": rf"__brevll|__umul64hi|{ADDRESS}|{ANYWHERE}",
    "float": rf"(__)?({_WITH_SUFFIX})f|__(?!fma_)(f[a-z]+|\w+2float)_r[nzud]",
    "double": r"__(d[a-z]+|fma|\w+2double)_r[nzud]",
}
_CONVERSION = re.compile(rf"(?:as|convert|__[a-z]+_as)_{_SCALAR}(?:_sat)?(?:_rt[ezpn])?")


def result_kind(name: str) -> str | None:
    """The result's C type, or the rule by which it follows from the arguments'. None if unknown."""
    if conversion := _CONVERSION.fullmatch(name):
        return conversion[1]
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, name)), None)
