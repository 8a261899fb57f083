"""A CPU's dot products of 4 bytes: x86's VNNI or `vpmaddwd`, and Arm's `sdot` and `udot`."""

from __future__ import annotations

from string import Template

from polyfuse.codegen.module import Module
from polyfuse.ir.expressions import name_of
from polyfuse.transform.hardware.matching import Match

_BODY = Template("""\
typedef uint words __attribute__((vector_size($bytes), aligned(1), may_alias));
typedef uint word __attribute__((aligned(1), may_alias));
typedef $total totals __attribute__((vector_size($total_bytes), aligned(1), may_alias));
typedef int sums __attribute__((vector_size($bytes)));
const words zero = {$zeros}, signs = zero + 0x80808080u;
const words x = $a, y = $b;
words sum = $start;
#if $has_vnni
$vnni
#elif $has_dot
__asm__("${sign}dot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(y));
#elif $has_pairs
$pairs
#else
for (int j = 0; j < $lanes; ++j)
  for (int k = 0; k < 4; ++k)
    sum[j] += a[$a_stride * j + k] * b[$b_stride * j + k];
#endif
$finish""")
_VNNI = '__asm__("{prefix}vpdpbusd %2, %1, %0" : "+{kind}"({0}) : "{kind}"({1}), "{kind}"({2}));'
_PAIRS = {4: "__AVX__", 8: "__AVX2__", 16: "__AVX512BW__"}


def function(module: Module, found: Match) -> str:
    """A function of the three addresses. Without the instruction, it has loops."""
    renderer, lanes = module.renderer, found.instruction.loops["j"]
    c, a, b = (found.operands[name] for name in "cab")
    arrays = {name: module.array(name_of(x.reference)) for name, x in found.operands.items()}
    spaces = {name: renderer.pointee_space(array.space) for name, array in arrays.items()}
    loads = {
        name: f"*({spaces[name]}const words *){name}"
        if found.operands[name].strides[0]
        else f"zero + *({spaces[name]}const word *){name}"
        for name in "ab"
    }
    is_wider, place = c.dtype.itemsize > 4, f"*({spaces['c']}totals *)c"
    is_alike = a.dtype == b.dtype and lanes == 4
    body = _BODY.substitute(
        loads,
        bytes=4 * lanes,
        lanes=lanes,
        zeros=", ".join("0" * lanes),
        total=renderer.type_name(c.dtype),
        total_bytes=c.dtype.itemsize * lanes,
        start="zero" if is_wider else f"(words){place}",
        finish=f"{place} += __builtin_convertvector((sums)sum, totals);"
        if is_wider
        else f"{place} = (totals)sum;",
        has_vnni="defined(__AVX512VNNI__)" if lanes == 16 else "defined(__AVXVNNI__)",
        vnni=_with_vnni(found, lanes),
        has_pairs=f"defined({_PAIRS[lanes]})",
        pairs=_with_pairs(found, lanes),
        has_dot="defined(__ARM_FEATURE_DOTPROD)" if is_alike else "0",
        sign="u" if a.dtype.kind == "u" else "s",
        a_stride=a.strides[0],
        b_stride=b.strides[0],
    )
    parameters = [
        renderer.pointer(arrays[name].space, arrays[name].stored, const=name != "c") + name
        for name in "cab"
    ]
    kinds = (f"{arrays[n].space}_{x.dtype}_{x.strides[0]}" for n, x in found.operands.items())
    return module.helpers.define(f"pf_dot4_x{lanes}_{'_'.join(kinds)}", "void", parameters, body)


def _with_pairs(found: Match, lanes: int) -> str:
    """Even bytes and odd ones as 16-bit numbers, which x86 multiplies and adds in pairs exactly."""
    lines = []
    for name, word in zip("ab", "xy"):
        kind = "ushort" if found.operands[name].dtype.kind == "u" else "short"
        lines += [
            f"typedef {kind} {word}_pairs __attribute__((vector_size({4 * lanes})));",
            f"const {word}_pairs {word}_odd = ({word}_pairs){word} >> 8;",
            f"const {word}_pairs {word}_even = ({word}_pairs)({word} << 8) >> 8;",
        ]
    register = "v" if lanes == 16 else "x"
    for half in ("odd", "even"):
        operands = f'"={register}"({half}) : "{register}"(x_{half}), "{register}"(y_{half})'
        lines += [f"words {half};", f'__asm__("vpmaddwd %2, %1, %0" : {operands});']
    return "\n".join([*lines, "sum += odd + even;"])


def _with_vnni(found: Match, lanes: int) -> str:
    """The instruction takes unsigned bytes and signed ones.

    Other pairs have 128 added to one side, or taken from it. What that adds to the sum depends only
    on the other side, so the compiler computes it once for all the rows of a tile.
    """
    a, b = (found.operands[name] for name in "ab")
    words = {"prefix": "", "kind": "v"} if lanes == 16 else {"prefix": "%{vex%} ", "kind": "x"}
    if a.dtype != b.dtype:
        return _VNNI.format("sum", *("xy" if a.dtype.kind == "u" else "yx"), **words)
    moved, kept = "yx" if a.strides[0] else "xy"
    order = 1 if a.dtype.kind == "i" else -1
    return "\n".join(
        [
            "words excess = zero;",
            _VNNI.format("excess", *("signs", kept)[::order], **words),
            _VNNI.format("sum", *(f"{moved} ^ signs", kept)[::order], **words),
            "sum -= excess;",
        ]
    )
