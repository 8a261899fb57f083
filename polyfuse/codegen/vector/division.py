"""Dividing a vector by a small odd number, as averages do, without the slow divider.

The product with the reciprocal is a little off. A fused multiply-add gives its remainder exactly,
and another one corrects it. That is off by far less than a quotient by a small odd number can come
to the midpoint of two floats, so the result is the division's in every bit, subnormal ones too.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from polyfuse.codegen.library.helpers import Helpers
from polyfuse.codegen.printer import text
from polyfuse.codegen.targets.renderer import DType

_DIVISORS = range(3, 2048, 2)


def constant_divider(helpers: Helpers, divisor: Any, dtype: DType, width: int) -> str | None:
    """The name of a function that divides by this constant, if there is a faster way to."""
    if divisor is None or not float(divisor).is_integer() or int(divisor) not in _DIVISORS:
        return None
    own, fma = helpers.renderer.type_name(dtype, width), helpers.builtin("fma", dtype, width, 3)
    numbers = (dtype.type(divisor), 1 / dtype.type(divisor), np.finfo(dtype).max)
    by, reciprocal, most = (f"({own})({text(helpers.renderer.literal(x, dtype))})" for x in numbers)
    # On a Zen 5, 16 floats go through the divider in a little less time.
    unless = " && !defined(__AVX512F__)" * (dtype == np.float32)
    body = f"""\
#if defined(__clang__) && defined(__AVX2__) && defined(__FMA__){unless}
const {own} q = a * {reciprocal}, excess = {fma}(q, {by}, -a);
/* An infinity has NaN for its excess. */
return {fma}(-(excess < {most} ? excess : {most}), {reciprocal}, q);
#else
return a / {by};
#endif"""
    return helpers.define_on(f"pf_divide_by_{int(divisor)}_{own}", dtype, width, 1, body)
