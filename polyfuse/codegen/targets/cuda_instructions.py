"""Functions around the PTX instructions that CUDA C++ has no words for."""

from __future__ import annotations

import re

from polyfuse.codegen.targets.renderer import DType

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}
_SHARED = "const uint shared = __cvta_generic_to_shared(place);"


def mma_name(a: DType, b: DType) -> str:
    return f"pf_mma_{_PTX_TYPES[a.name]}_{_PTX_TYPES[b.name]}"


def definition(name: str) -> tuple[str, str] | None:
    """The parameters and the body of a function, if it is one of these."""
    if name == "pf_wait_for_copies":
        return "", 'asm volatile("cp.async.wait_all;" ::: "memory");'
    if name == "pf_copy_async":
        copy = '"cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared), "l"(source) : "memory"'
        return "void *place, const void *source", f"{_SHARED}\nasm volatile({copy});"
    if found := re.fullmatch(r"pf_ldmatrix_x([24])(_trans)?", name):
        return _ldmatrix(int(found[1]), is_transposed=bool(found[2]))
    if found := re.fullmatch(r"pf_mma_(b?f16|[su]8)_(b?f16|[su]8)", name):
        return _mma(found[1], found[2])
    return None


def _places(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"


def _ldmatrix(count: int, *, is_transposed: bool) -> tuple[str, str]:
    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * is_transposed}.shared.b16"
    results = ", ".join(f'"=r"(r{n})' for n in range(count))
    load = f'"{name} {_places(0, count)}, [%{count}];"\n  : {results} : "r"(shared) : "memory"'
    registers = ", ".join(f"uint &r{n}" for n in range(count))
    return f"const void *place, {registers}", f"{_SHARED}\nasm volatile({load});"


def _mma(a: str, b: str) -> tuple[str, str]:
    depth, total, own, kind = (16, "f32", "float", "f") if "f" in a else (32, "s32", "int", "r")
    name = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{a}.{b}.{total}"
    places = ", ".join([_places(0, 4), _places(4, 4), _places(8, 2), _places(0, 4)])
    totals = ", ".join(f'"+{kind}"(c[{n}])' for n in range(4))
    factors = ", ".join(f'"r"({x}[{n}])' for x, count in (("a", 4), ("b", 2)) for n in range(count))
    body = f'asm volatile(\n  "{name} {places};"\n  : {totals}\n  : {factors});'
    return f"{own} (&c)[4], const uint (&a)[4], const uint (&b)[2]", body
