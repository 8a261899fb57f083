"""Resident memory: its peak during a large call, and its growth over many. Linux only."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import polyfuse as pf
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.cli.demo_kernels import EXAMPLES

CALLS = 100_000
SIDE = 2048
MIB = 2**20
# Huge pages round an array up by as much as 2 MiB at each end.
PEAK_ALLOWANCE = 4 * MIB
# Less than the smallest allocation, were one left behind by each call.
GROWTH_ALLOWANCE = 8 * CALLS


def resident_bytes(field: str = "VmRSS") -> int:
    """This process's resident memory, or with "VmHWM" its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def peak_beyond_product(dtype: str) -> tuple[int, int]:
    """In a new process, since a call would reuse the memory of earlier ones."""
    function = pf.jit(pf.make_einsum("ik,kj->ij", "a,b"))
    small, large = (np.ones((side, side), dtype) for side in (SIDE // 8, SIDE))
    function(a=small, b=small)
    before = resident_bytes()
    output = function(a=large, b=large).nbytes
    return resident_bytes("VmHWM") - before - output, 2 * large.nbytes


def peak_beyond_arrays(position: int) -> tuple[int, int]:
    example = EXAMPLES[position]
    function = pf.jit(example.kernel())
    function(**example.arguments(256, 1024))
    # The arrays are large enough to top the compiler's peak.
    arguments = example.arguments(65_536, 1024)
    before = resident_bytes()
    output = function(**arguments).nbytes
    return resident_bytes("VmHWM") - before - output, output + sum(
        a.nbytes for a in arguments.values()
    )


def growth_over_calls() -> int:
    function, arguments = pf.jit(EXAMPLES[1].kernel()), EXAMPLES[1].arguments(4, 64)

    def resident_after(calls: int) -> int:
        for _ in range(calls):
            function(**arguments)
        return resident_bytes()

    before = resident_after(1000)
    return resident_after(CALLS) - before


def rows(options: Options) -> Iterator[Row]:
    for position, example in enumerate(EXAMPLES):
        if not options.wants(example.name):
            continue
        extra, arrays = max(
            in_new_process(peak_beyond_arrays, position) for _ in range(options.rounds)
        )
        yield Row(
            f"{example.name}, peak memory beyond the arrays",
            f"{extra / MIB:.1f} MiB",
            f"{arrays / MIB:.0f} MiB (inputs and output)",
            f"{extra / arrays:.2%} more",
            f"under {PEAK_ALLOWANCE // MIB} MiB",
            extra < PEAK_ALLOWANCE,
        )
    for dtype in ("float32", "float64") if options.wants("matmul") else ():
        extra, operands = in_new_process(peak_beyond_product, dtype)
        yield Row(
            f"matmul of {SIDE}, {dtype}, peak memory beyond the arrays",
            f"{extra / MIB:.1f} MiB",
            f"{operands / MIB:.0f} MiB (operands)",
            f"{extra / operands:.2f} of that",
            "1 or less",
            extra <= operands,
        )
    if not options.wants("growth"):
        return
    growth = max(in_new_process(growth_over_calls) for _ in range(options.rounds))
    yield Row(
        f"growth over {CALLS:,} calls",
        f"{growth / 1024:.0f} KiB",
        "",
        f"{growth / CALLS:.2f} bytes a call",
        f"under {GROWTH_ALLOWANCE // CALLS} bytes a call",
        growth < GROWTH_ALLOWANCE,
    )
