"""Everything about a CUDA GPU in one run of under ten minutes, with whatever is installed.

Each case is first checked at a small ragged size, and then built, checked and timed at full size.
Each of those is a process of its own, so that a fault or a hang ends only that one.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks import report
from benchmarks.gpu_cases import CASES, COPY, Case
from benchmarks.harness import Options, Row, in_new_process
from benchmarks.workload import OWN
from polyfuse.errors import first_line
from polyfuse.formatting import format_seconds
from polyfuse.runtime.cuda import device as cuda_device
from polyfuse.runtime.devices import get_device

SIZES, SMALL, EMULATED = (4096, 4008), 203, 40
_CALLS = 10
_MOST_SECONDS, _STAGE_SECONDS = 540, 150


def _open(is_emulated: bool) -> tuple[Any, Any]:
    """CuPy, and PyTorch or None. A dry run has a stand-in for one, and the CPU for the other."""
    if is_emulated:
        from tests.cuda import stand_ins

        sys.modules["cupy"] = stand_ins.make_cupy(stand_ins.Machine())
    get_device("cuda")
    torch = __import__("torch") if find_spec("torch") else None
    if torch is None or not (is_emulated or torch.cuda.is_available()):
        return sys.modules["cupy"], None
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")  # No TF32.
    return sys.modules["cupy"], torch


def card(is_emulated: bool) -> list[str]:
    _, torch = _open(is_emulated)
    return [get_device("cuda").name, f"PyTorch {torch.__version__}" if torch else "no PyTorch"]


def _checked(case: Case, inputs: Any, call: Callable[[], Any]) -> None:
    """A third call is replayed from a graph, if there is one."""
    for _ in range(3):
        result = call()
    if not (error := case.error(inputs, np.asarray(result.get()))) <= case.tolerance:
        raise ValueError(f"wrong, by {error:.2g} of the largest result")


def _peers(case: Case, inputs: Any, cupy: Any, torch: Any, is_emulated: bool) -> dict[str, Any]:
    if torch is None:
        is_product = case.library == "cuBLAS" and not is_emulated
        arrays = map(cupy.asarray, inputs)
        return {"cuBLAS": partial(case.with_torch, *arrays)} if is_product else {}
    # PyTorch takes no array of bfloat16, but it does take its bytes.
    tensors = [
        torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name)) for x in inputs
    ]
    tensors = [x.to("cpu" if is_emulated else "cuda") for x in tensors]
    backend = "eager" if is_emulated else "inductor"
    compiled = torch.compile(case.with_torch, dynamic=False, backend=backend)
    return {
        case.library: partial(case.with_torch, *tensors),
        "torch.compile": partial(compiled, *tensors),
    }


def _seconds(call: Callable[[], Any], rounds: int, calls: int) -> float:
    """By the GPU's events. In a run of calls, Python's time is hidden behind the GPU's."""
    device, run = get_device("cuda"), lambda: [call() is None for _ in range(calls)]
    call()
    return statistics.median(device.seconds_of(run) for _ in range(rounds)) / calls


def stage(name: str, size: int, is_emulated: bool, with_peers: bool, rounds: int) -> dict[str, Any]:
    """Check a case, or with `rounds` time it. A failure is a result like any other."""
    case, seconds, failures = CASES[name], {}, {}
    try:
        cupy, torch = _open(is_emulated)
        inputs = case.inputs(size)
        calls = {OWN: partial(case.compiled(), *map(cupy.asarray, inputs))}
        if rounds and case.yardstick == COPY:
            moved = sum(x.nbytes for x in inputs) + calls[OWN]().get().nbytes
            calls[COPY] = _copy(cupy, moved // 2)
        elif not rounds:
            _checked(case, inputs, calls[OWN])
        calls |= _peers(case, inputs, cupy, torch, is_emulated) if with_peers else {}
    except Exception as error:
        return {"seconds": {}, "failures": {OWN: first_line(error)}}
    for each, call in calls.items():
        try:
            if rounds:
                seconds[each] = _seconds(call, rounds, 1 if is_emulated else _CALLS)
            elif each != OWN:
                call()
        except Exception as error:
            failures[each] = first_line(error)
    return {"seconds": seconds, "failures": failures}


def _copy(cupy: Any, size: int) -> Callable[[], None]:
    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream().ptr
    target, source = cupy.cuda.alloc(size), cupy.cuda.alloc(size)
    kind = runtime.memcpyDeviceToDevice
    return lambda: runtime.memcpyAsync(target.ptr, source.ptr, size, kind, stream)


def row(name: str, case: Case, seconds: Mapping[str, float], failures: Mapping[str, str]) -> Row:
    if OWN in failures:
        return Row(name, "failed", "", failures[OWN], met=False, details={"failed": failures[OWN]})
    if not seconds:
        return Row(name, "right", "", "")
    peers = [f"{format_seconds(time)} ({peer})" for peer, time in seconds.items() if peer != OWN]
    peers += [f"{peer} failed" for peer in failures]
    share = seconds[case.yardstick] / seconds[OWN] if case.yardstick in seconds else None
    return Row(
        name,
        format_seconds(seconds[OWN]),
        ", ".join(peers),
        f"no {case.yardstick}" if share is None else f"{share:.0%} of {case.yardstick}",
        "" if case.target is None else f"{case.target:.0%}",
        case.target is None or (share or 0) >= case.target,
        {"gpu_seconds": dict(seconds), "share": share, "failures": dict(failures)},
    )


def _apart(deadline: float, is_emulated: bool, with_peers: bool, rounds: int, job: Any) -> Row:
    name, size = job
    left = min(deadline - time.monotonic(), _STAGE_SECONDS)
    outcome: dict[str, Any] = {"seconds": {}, "failures": {OWN: "time ran out"}}
    try:
        if left > 0:
            arguments = name, size, is_emulated, with_peers, rounds
            outcome = in_new_process(stage, *arguments, timeout=left)
    except subprocess.CalledProcessError as error:
        outcome["failures"][OWN] = f"its process ended with status {error.returncode}"
    except subprocess.TimeoutExpired:
        pass
    return row(f"{name}, {size}", CASES[name], **outcome)


def _rows(options: Options, is_emulated: bool, seconds: float = _MOST_SECONDS) -> Iterator[Row]:
    run = partial(_apart, time.monotonic() + seconds, is_emulated)
    names = list(filter(options.wants, CASES))
    sizes = (EMULATED,) if is_emulated else SIZES[-1:] if options.quick else SIZES
    yield Row("card", *in_new_process(card, is_emulated), "dry run" * is_emulated)
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) * 3 // 4, 1)) as pool:
        small = [(name, EMULATED + 1 if is_emulated else SMALL) for name in names]
        yield from pool.map(partial(run, False, 0), small)
        for size in sizes:
            # Building takes most of the time, and needs no quiet GPU.
            jobs = [(name, size) for name in names]
            checks = list(pool.map(partial(run, True, 0), jobs))
            yield from (check for check in checks if not check.met)
            for job in (job for job, check in zip(jobs, checks) if check.met):
                yield run(True, 2 * options.rounds + 1, job)


def rows(options: Options) -> Iterator[Row]:
    try:
        cuda_device.count_gpus()
    except pf.DeviceError as error:
        print(f"The GPU suite is skipped. {error}", file=sys.stderr)
        return
    yield from _rows(options, is_emulated=False)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("build/gpu-benchmarks"), metavar="DIR")
    add("--filter", default="", metavar="REGEX", help="only the cases whose names match")
    add("--rounds", type=int, default=Options.rounds, help="of each measurement")
    add("--seconds", type=float, default=_MOST_SECONDS, help="after which nothing more is started")
    add("--emulate", action="store_true", help="a dry run on the CPU; the times mean nothing")
    arguments = parser.parse_args(argv)
    try:
        if not arguments.emulate:
            cuda_device.count_gpus()
    except pf.DeviceError as missing:
        sys.exit(f"The GPU benchmarks can't run here. {missing}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    options, done = Options(arguments.rounds, filter=arguments.filter), list[Row]()
    with open(arguments.output / "rows.jsonl", "w") as log:
        for each in _rows(options, arguments.emulate, arguments.seconds):
            done.append(each)
            print(json.dumps(asdict(each)), file=log, flush=True)
            print(f"{each.name}: {each.measured} {each.result}", file=sys.stderr, flush=True)
            (arguments.output / "table.md").write_text(f"{report.table(done)}\n")
    print(report.table(done))
    return int(any("failed" in each.details for each in done))


if __name__ == "__main__":
    # The processes that it starts find their functions by this module's name.
    sys.exit(__import__("benchmarks.gpu").gpu.main())
