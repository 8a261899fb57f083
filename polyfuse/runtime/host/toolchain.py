"""Source to a loaded shared library, by the clang and lld of the `ziglang` package."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from polyfuse.errors import DeviceError

_Library = TypeVar("_Library", bound=ctypes.CDLL)


class BuildError(DeviceError):
    """Its text is the compiler's or the linker's log."""


@cache
def zig_path() -> Path | None:
    spec = find_spec("ziglang")
    return Path(spec.origin).with_name("zig") if spec and spec.origin else None


@cache
def zig_version() -> str:
    return version("ziglang")


def compile_shared(source: str, flags: Sequence[str], libraries: Sequence[str] = ()) -> bytes:
    with _workspace() as folder:
        unit, library = folder / "unit.o", folder / "unit.so"
        _zig("clang", "-O2", *flags, "-fPIC", "-w", "-c", "-", "-o", unit, source=source)
        # Without -Bsymbolic, a call of a preamble's function could go to libc's of that name.
        _zig("ld.lld", "-shared", "-Bsymbolic", "--as-needed", unit, *libraries, "-o", library)
        return library.read_bytes()


def load_shared(binary: bytes, kind: type[_Library], mode: int = ctypes.RTLD_LOCAL) -> _Library:
    # The loader knows a library by its path, so each needs a new one.
    with _workspace() as folder:
        (folder / "unit.so").write_bytes(binary)
        return kind(str(folder / "unit.so"), mode)


def path_of(library: ctypes.CDLL) -> str:
    """Where a loaded library is. Its handle is a `struct link_map`, whose second field says so."""
    name = ctypes.c_char_p.from_address(library._handle + ctypes.sizeof(ctypes.c_void_p))
    return os.fsdecode(name.value or b"")


@contextmanager
def _workspace() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="polyfuse-") as folder:
            yield Path(folder)
    except OSError as error:
        raise BuildError(
            f"The host launcher can't build or load code: {error}. It needs a folder in which it "
            "may write and execute files: name one in TMPDIR."
        ) from error


def _zig(*arguments: object, source: str = "") -> None:
    command = [str(part) for part in (zig_path(), *arguments)]
    result = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise BuildError(result.stderr)
