"""Loads and stores of some lanes of consecutive elements, as single x86 instructions.

The portable form has a branch for each lane. That is slow to build, and slower still to run if
the mask depends on data.
"""

from __future__ import annotations

from polyfuse.codegen.library import macros
from polyfuse.codegen.library.helpers import Helpers, signed
from polyfuse.codegen.targets.renderer import DType
from polyfuse.target import MAX_LANES

_AVX512 = " && ".join(f"defined(__AVX512{part}__)" for part in ("VL", "BW", "DQ"))
_LETTERS = {1: ("b", "qi"), 2: ("w", "hi"), 4: ("d", "si"), 8: ("q", "di")}
"""What the compiler's names of instructions call lanes of each size, in its two spellings."""


def with_instructions(
    helpers: Helpers, action: str, dtype: DType, width: int, portable: str, shortcut: str
) -> str:
    """The body of a function that does a "load" or "store" of `value` at `p + at`, under `mask`.

    `shortcut` returns early if all lanes are on, and `portable` serves any device.
    """
    bits, (letter, pair) = 8 * dtype.itemsize * width, _LETTERS[dtype.itemsize]
    if bits not in (128, 256, 512) or width > MAX_LANES:
        return shortcut + portable
    helpers.require(macros.CONVERT)
    lane, own = helpers.renderer.type_name(signed(dtype)), helpers.renderer.type_name(dtype, width)
    # Each lane of the mask is 0 or -1, so it survives a change of size.
    setup = (
        f"typedef {lane} lanes __attribute__((vector_size({bits // 8})));\n"
        f"const lanes on = __builtin_astype(pf_convert(mask, {lane}{width}), lanes);\n"
        "void *place = (void *)(ulong)(p + at);\n"
    )
    value = "__builtin_astype(value, lanes)"

    def move(function: str, *arguments: str) -> str:
        code = f"__builtin_ia32_{function}({', '.join(('place', *arguments))})"
        return setup + (f"return as_{own}({code});" if action == "load" else f"{code};")

    flags = f"__builtin_ia32_cvt{letter}2mask{bits}(on)"
    others = f"__builtin_astype(({own})(0), lanes)" if action == "load" else value
    lines = [
        f"#if defined(__clang__) && {_AVX512}",
        move(f"{action}dqu{pair}{bits}_mask", others, flags),
    ]
    if dtype.itemsize >= 4 and bits <= 256:
        name = f"mask{action}{letter}{'256' * (bits == 256)}"
        lines += [
            "#elif defined(__clang__) && defined(__AVX2__)",
            shortcut + move(name, "on", *[value] * (action == "store")),
        ]
    return "\n".join([*lines, "#else", shortcut + portable, "#endif"])
