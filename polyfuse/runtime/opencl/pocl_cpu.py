"""Which x86 CPU PoCL compiles for, and a stand-in where its LLVM doesn't know the real one.

LLVM calls a CPU that is newer than itself "generic", and then refuses to compile for that. So the
PoCL of the wheel, with LLVM 14, can build nothing on a Zen 5. It has no setting for the name,
which is therefore replaced in its record of the device.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Set
from contextlib import suppress
from functools import cache
from typing import Any

from polyfuse.runtime.host import cpu

UNKNOWN = "generic"
_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512cd", "avx512vl", "avx512bw", "avx512dq"}
_STAND_INS = {"skylake-avx512": _AVX512, "haswell": _AVX2, "x86-64": set()}
"""The CPUs that PoCL's libraries of built-in functions are made for, and their Linux flags."""
_WITH_AVX512 = re.compile(
    r"skylake-avx512|(cascade|cooper|cannon|tiger|rocket)lake|icelake-\w+|\w+rapids(-d)?"
    r"|znver[4-9]|x86-64-v4"
)
_NAME_IN_VERSION = re.compile(r"HSTR: \w+-(x86_64-\w+-linux-gnu)-(\S+)")
_RECORD_BYTES = 1024
"""The name is this near the start of the record."""


@cache
def prepare_cpu(device: Any) -> str | None:
    """LLVM's name of the CPU that a device compiles for, or None if it is not PoCL's on x86."""
    found = _NAME_IN_VERSION.search(device.version)
    if found is None:
        return None
    triple, name = found.groups()
    if name == UNKNOWN:
        with suppress(OSError):
            substitute = stand_in(cpu.features())
            if _rename(device.int_ptr, triple, substitute):
                return substitute
    return name


def stand_in(flags: Set[str]) -> str:
    return next(name for name, needed in _STAND_INS.items() if needed <= flags)


def has_avx512(name: str | None) -> bool:
    return _WITH_AVX512.fullmatch(name or "") is not None


def _rename(record: int, triple: str, name: str) -> bool:
    """Replace the pointer to "generic" that follows the one to the triple, if there is one."""
    # Through this file, a word that is no pointer gives an error instead of a crash.
    with open("/proc/self/mem", "rb", buffering=0) as memory:

        def points_to(address: int, text: str) -> bool:
            with suppress(OSError, OverflowError, ValueError):
                memory.seek(address)
                return memory.read(len(text) + 1) == text.encode() + b"\0"
            return False

        memory.seek(record)
        words = [word for (word,) in struct.iter_unpack("P", memory.read(_RECORD_BYTES))]
        for place in range(1, len(words)):
            if points_to(words[place], UNKNOWN) and points_to(words[place - 1], triple):
                # PoCL frees the name, so it must come from malloc.
                copy = ctypes.CDLL(None).strdup
                copy.restype = ctypes.c_void_p
                (ctypes.c_void_p * len(words)).from_address(record)[place] = copy(name.encode())
                return True
    return False
