"""`polyfuse demo`: three kernels scheduled, checked and timed, and one transform refused."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from textwrap import dedent, indent
from typing import Any

import polyfuse as pf
from polyfuse.cli.demo_kernels import EXAMPLES, Example
from polyfuse.errors import DeviceError
from polyfuse.formatting import format_seconds
from polyfuse.runtime.devices import get_device
from polyfuse.testing.timing import time_calls


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("demo", help="schedule, check and time three kernels")
    parser.add_argument("--rows", type=_length, default=4096, help="default: 4096")
    parser.add_argument("--columns", type=_length, default=1024, help="default: 1024")
    parser.add_argument("--device", help="only this one, as `polyfuse devices` lists it")
    parser.set_defaults(command=_demo)


def _length(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _demo(options: argparse.Namespace) -> None:
    devices = {"polyfuse": options.device}
    device = get_device(options.device)
    print(f"Running on {device.name}, with {device.target.cores} compute units.")
    if options.device is None:
        with suppress(DeviceError):  # A machine may have OpenCL only on its GPU.
            print(f'The PyOpenCL column is device="cpu": {get_device("cpu").name}.')
            devices["PyOpenCL"] = "cpu"
    lines = [_show(example, devices, options.rows, options.columns) for example in EXAMPLES]
    _show_refusal()
    print(
        f"\n== Median time per call on {options.rows}x{options.columns} float32, NumPy in and out"
    )
    titles = "".join(f"{title:>10}{'speedup':>10}" for title in devices)
    print("\n".join([f"{'':<12}{'NumPy':>10}{titles}", *lines]))


def _show(example: Example, devices: Mapping[str, str | None], rows: int, columns: int) -> str:
    """Print what is done to an example, and return its line of the table of times."""
    print(f"\n== {example.name}\n{_block(dedent(example.loops).strip())}", flush=True)
    functions = [pf.jit(example.kernel(), device) for device in devices.values()]
    arguments = example.arguments(rows, columns)
    steps = functions[0].variant(**arguments).kernel.steps[len(functions[0].kernel.steps) :]
    print(f"Scheduled automatically:\n{_block(str(steps))}", flush=True)
    for function in functions:
        report = pf.auto_test_vs_ref(
            example.with_numpy, function, parameters={"n": rows, "m": columns}, quiet=True
        )
    print(f"It matches NumPy on random inputs at {len(report.sizes)} sets of sizes.", flush=True)
    own = [time_calls(partial(function, **arguments)).median for function in functions]
    peer = time_calls(partial(example.with_numpy, **arguments)).median
    cells = "".join(f"{format_seconds(seconds):>10}{peer / seconds:>9.1f}x" for seconds in own)
    return f"{example.name:<12}{format_seconds(peer):>10}{cells}"


def _show_refusal() -> None:
    kernel = pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1] + 1")
    print(f"\n== A transform that would change the result is refused\n{_block(str(kernel))}")
    try:
        pf.prioritize_loops(kernel, "j,i")
    except pf.IllegalTransform as error:
        print(f"IllegalTransform: {error}")


def _block(text: str) -> str:
    return indent(text, "    ")
