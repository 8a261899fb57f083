"""The compilers that get a problem's loops: gcc, Polly and Numba, each serial and parallel.

Like polyfuse, they may reassociate, use multiply-adds and fill the widest vectors, and may not
replace a division by a reciprocal. They may also assume finite values, without which they don't
reassociate a `min` or a `max`.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from benchmarks.loops.parallel import PARALLEL_LOOPS
from benchmarks.loops.problem import Problem
from benchmarks.loops.sources import c_source, python_source
from benchmarks.workload import NoParallelLoop

# Python's error model would test each divisor, which stops vectorisation.
NUMBA_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "nnan", "ninf"},
    "error_model": "numpy",
}
_FLAGS = (
    "-O3 -march=native -ffp-contract=fast -fassociative-math -fno-signed-zeros -fno-trapping-math"
    " -fno-math-errno -ffinite-math-only"
) + (" -mprefer-vector-width=512" if platform.machine() == "x86_64" else "")
REFERENCE = "reference"
_COMMANDS = {
    "parallel gcc": f"gcc {_FLAGS} -fopenmp",
    "gcc": f"gcc {_FLAGS}",
    "parallel Polly 14": f"clang-14 {_FLAGS} -mllvm -polly -mllvm -polly-parallel",
    "parallel Polly 19": f"clang-19 {_FLAGS} -mllvm -polly -mllvm -polly-parallel",
    "Polly 14": f"clang-14 {_FLAGS} -mllvm -polly",
    "Polly 19": f"clang-19 {_FLAGS} -mllvm -polly",
    REFERENCE: "gcc -O3 -march=native",
}
C_PEERS = [name for name in _COMMANDS if name != REFERENCE]
PEERS = [*C_PEERS, "parallel Numba", "Numba"]
"""In the order in which they run. Only a faster C peer stops a C peer, as they have a target."""


def prepared(
    peer: str, problem: Problem, arguments: Mapping[str, Any], folder: Path
) -> Callable[[], None]:
    """A call of the peer's build, which is kept in `folder`."""
    sizes = {name: arguments[name] for name in problem.sizes}
    is_annotated = peer in ("parallel gcc", "parallel Numba")
    parallel = PARALLEL_LOOPS[problem.name].split() if is_annotated else []
    if is_annotated and not parallel:
        raise NoParallelLoop
    arrays, scalars = ([arguments[n] for n in names] for names in (problem.shapes, problem.scalars))
    if peer.endswith("Numba"):
        source = python_source(problem, sizes, parallel)
        return _with_numba(source, is_annotated, [*arrays, *scalars], folder)
    library = _library(_COMMANDS[peer], c_source(problem, sizes, parallel), folder)
    if peer.startswith("parallel") and b"GOMP_parallel" not in library.read_bytes():
        raise NoParallelLoop
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
    return partial(ctypes.CDLL(str(library)).loops, *pointers, *map(ctypes.c_double, scalars))


def cached(folder: Path, key: object, suffix: str, write: Callable[[Path], object]) -> Path:
    """The file for a key. If there is none, `write` makes it, and it appears only when whole."""
    path = folder.resolve() / (sha256(repr(key).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{os.getpid()}-{path.name}")
        write(draft)
        draft.replace(path)
    return path


def _library(command: str, source: str, folder: Path) -> Path:
    def compile_to(path: Path) -> None:
        linking = ["-shared", "-fPIC", "-xc", "-", "-o", str(path), "-lm", "-lgomp"]
        subprocess.run([*command.split(), *linking], input=source, text=True, check=True)

    return cached(folder / "c", [command, _macros(command), source], ".so", compile_to)


@cache
def _macros(command: str) -> str:
    """They tell the compiler's version, and the CPU that `native` stands for."""
    arguments = [command.split()[0], "-march=native", "-dM", "-E", "-xc", os.devnull]
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def _with_numba(source: str, parallel: bool, values: list[Any], folder: Path) -> Callable[[], None]:
    """Numba caches only a function that has a file, and doesn't look at its options."""
    import numba

    key = [source, sorted(NUMBA_OPTIONS["fastmath"])]
    text = "from numba import prange\n" + source
    path = cached(folder / "python", key, ".py", lambda draft: draft.write_text(text))
    spec = importlib.util.spec_from_file_location(f"loops_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    signature = tuple(map(numba.typeof, values))
    compiled = numba.njit(signature, parallel=parallel, cache=True, **NUMBA_OPTIONS)(module.loops)
    return partial(compiled, *values)
