"""A segment's entry, with its guards, and the whole as a function that Python can call."""

from __future__ import annotations

import _ctypes
import ctypes
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from polyfuse.imperative.ir.expressions import INDEX, Expr, Var, limits
from polyfuse.imperative.ir.statements import Block
from polyfuse.imperative.native.expressions import Printer, libm_name, type_name
from polyfuse.imperative.native.source import SegmentSource
from polyfuse.imperative.python.inputs import Leaf
from polyfuse.ir.dtypes import DType
from polyfuse.runtime import cache, memory
from polyfuse.runtime.background import in_background
from polyfuse.runtime.host import builtins, commands, cpu
from polyfuse.runtime.host.programs import THIS_CPU
from polyfuse.runtime.host.toolchain import compile_shared, load_shared, zig_version

_FLAGS = (
    *("-x", "c", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", *THIS_CPU),
)
_HEADERS = (
    Path(commands.__file__).with_name("segments.h"),
    Path(__file__).with_name("arithmetic.h"),
)
_VECTOR_NAMES = "sin cos tan exp log pow"
"""Those for which the compiler knows glibc's vector routines."""


class NativeCode:
    """`run` takes the leaves. It returns a message with its number last, or None for a miss."""

    def __init__(
        self,
        body: Block,
        leaves: Sequence[Leaf],
        guards: Iterable[Expr],
        apart: Iterable[tuple[Leaf, Leaf]],
        launch: Callable[[list[Any]], bool],
        write: Callable[[Block, Any], SegmentSource] = SegmentSource,
        cores: int | None = None,
    ) -> None:
        parameters = [each for leaf in leaves for each in _parameters(leaf)]
        source = write(body, parameters)
        self.endings = source.endings
        names = (name for each in parameters for _, name in source.declaration(each))
        entry = "\n  ".join(
            [
                *_entry(leaves, guards, apart),
                f"return body({', '.join(['call, message', *names])});",
            ]
        )
        math, wrapped = _math_functions(source.print.functions)
        head = "int pf_segment(Call *call, const Word *arguments, Word *message)"
        self.source = "\n".join([*math, source.text, f"\n{head} {{\n  {entry}\n}}\n"])
        self.library = library = _built(self.source, wrapped)
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
        address = ctypes.cast(library.pf_segment, ctypes.c_void_p).value
        settings = struct.pack(
            "3q", address, cores or cpu.host_target().cores, source.message_words
        )
        kinds = "".join(leaf.variable.dtype.kind if leaf.variable else "a" for leaf in leaves)
        self.run: Callable[[list[Any]], list[Any] | None] = (
            commands.native_launcher().pf_host_bind_segment(
                (settings, kinds.encode(), launch, library),
                np.ndarray,
                _ARRAY_API,
                memory.large_block,
            )
        )


def _parameters(leaf: Leaf) -> list[Any]:
    sizes = [each for each in (*leaf.extents, *leaf.strides) if isinstance(each, Var)]
    return [leaf.variable or leaf.buffer, *sizes]


def _entry(
    leaves: Sequence[Leaf], guards: Iterable[Expr], apart: Iterable[tuple[Leaf, Leaf]]
) -> Iterator[str]:
    conditions: list[str] = []
    for n, leaf in enumerate(leaves):
        word = f"arguments[{2 * n}]"
        if variable := leaf.variable:
            values = {
                "f": f"{word}.real",
                "c": f"__builtin_complex({word}.real, arguments[{2 * n + 1}].real)",
            }
            value = values.get(variable.dtype.kind, f"{word}.integer")
            yield f"{type_name(variable.dtype)} {variable} = {value};"
        elif buffer := leaf.buffer:
            owner, size = f"{buffer.name}_owner", buffer.dtype.itemsize
            yield f"Block *{owner} = {word}.block; void *{buffer.name} = {owner}->data;"
            for field, unit, sizes in (("shape", 1, leaf.extents), ("strides", size, leaf.strides)):
                for axis, each in enumerate(sizes):
                    value = f"{owner}->{field}[{axis}] / {unit}"
                    if isinstance(each, int):
                        conditions.append(f"{value} == {each}")
                    else:
                        yield f"i64 {each} = {value};"
        for each in _parameters(leaf):
            if isinstance(each, Var) and each.dtype == INDEX and each.interval != limits(INDEX):
                conditions.append("{1}LL <= {0} && {0} <= {2}LL".format(each, *each.interval))
    conditions += (f"{Printer(is_wide=True)(guard)} >= 0" for guard in guards)
    for pair in apart:
        arrays = (
            f"{x.buffer.name}_owner, {len(x.extents)}, {x.buffer.dtype.itemsize}"
            for x in pair
            if x.buffer
        )
        conditions.append(f"pf_are_apart({', '.join(arrays)})")
    yield from (f"if (!({condition})) return PF_MISS;" for condition in conditions)


def _has_vector_math() -> bool:
    return cpu.IS_X86 and "avx2" in cpu.features() and builtins.has_routine("_ZGVdN4v_tan")


def _math_functions(used: Iterable[tuple[str, DType, int]]) -> tuple[list[str], list[str]]:
    """Declarations, and the symbols that the linker must send to them.

    Every width ends in one routine, so that a value doesn't depend on the lane that has it.
    """
    lines, wrapped, used = [], [], list(used)
    for name, dtype, arity in used:
        symbol, lane = libm_name(name, dtype), type_name(dtype)
        if (
            dtype.kind != "f"
            or symbol.removesuffix("f") not in _VECTOR_NAMES.split()
            or not _has_vector_math()
        ):
            continue
        width = 32 // dtype.itemsize
        full, half = (f"{lane} __attribute__((ext_vector_type({n})))" for n in (width, width // 2))
        routine, narrow = (
            f"_ZGV{x}N{n}{'v' * arity}_{symbol}" for x, n in (("d", width), ("b", width // 2))
        )
        lines.append(f"typedef {full} full_{symbol}; typedef {half} half_{symbol};")
        lines.append(f"full_{symbol} {routine}({', '.join([f'full_{symbol}'] * arity)});")
        lanes = ", ".join(map(str, [*range(width // 2)] * 2))
        for own, kind, widened, part in (
            (symbol, lane, f"(full_{symbol}){{}}", "x"),
            (narrow, f"half_{symbol}", f"__builtin_shufflevector({{0}}, {{0}}, {lanes})", "lo"),
        ):
            parameters = ", ".join(f"{kind} {x}" for x in "ab"[:arity])
            arguments = ", ".join(map(widened.format, "ab"[:arity]))
            lines.append(
                f"{kind} __wrap_{own}({parameters}) {{ return {routine}({arguments}).{part}; }}"
            )
            wrapped.append(own)
    for suffix, lane in (("", "f64"), ("f", "f32")):
        if {f"sin{suffix}", f"cos{suffix}"} <= set(wrapped):
            body = f"*s = __wrap_sin{suffix}(x), *c = __wrap_cos{suffix}(x);"
            lines.append(f"void __wrap_sincos{suffix}({lane} x, {lane} *s, {lane} *c) {{ {body} }}")
            wrapped.append(f"sincos{suffix}")
    for name, dtype, arity in (each for each in used if each[0].startswith("math.")):
        symbol = libm_name(name[5:], dtype)
        real = f"__real_{symbol}" if symbol in wrapped else symbol
        head = f"f64 libm_{symbol}({', '.join(['f64'] * arity)})"
        lines.append(f'{head} __asm__("{real}") __attribute__((const, nobuiltin));')
    return lines, wrapped


def _built(source: str, wrapped: Sequence[str]) -> ctypes.CDLL:
    text = "".join(path.read_text() for path in _HEADERS) + source
    flags = [*_FLAGS, *["-fveclib=libmvec"] * bool(wrapped)]
    linked = [*builtins.library_paths(), *(f"--wrap={symbol}" for symbol in wrapped)]
    key = (
        cache.key_for("segment", text, cpu.identity(), zig_version())
        if cache.is_enabled()
        else None
    )
    if (binary := cache.load(key) if key else None) is None:
        cache.allow_miss("The loops of a function")
        with in_background(commands.native_launcher):
            binary = compile_shared(text, flags, linked)
        if key:
            cache.store(key, binary)
    commands.native_launcher()
    return load_shared(binary, ctypes.CDLL)
