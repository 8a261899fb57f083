"""`polyfuse demo`: three kernels scheduled, checked and timed, and one transform refused."""

from __future__ import annotations

import argparse
from textwrap import dedent, indent
from typing import Any

import polyfuse as pf
from polyfuse.cli.demo_kernels import EXAMPLES, Example
from polyfuse.runtime.devices import Device, get_device
from polyfuse.testing.timing import format_seconds, time_calls


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("demo", help="schedule, check and time three kernels")
    parser.add_argument("--rows", type=_length, default=4096, help="default: 4096")
    parser.add_argument("--columns", type=_length, default=1024, help="default: 1024")
    parser.add_argument("--device", help="as `polyfuse devices` lists it")
    parser.set_defaults(command=_demo)


def _length(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _demo(options: argparse.Namespace) -> None:
    device = get_device(options.device)
    print(f"Running on {device.name}, with {device.target.cores} compute units.")
    lines = [_show(example, device, options.rows, options.columns) for example in EXAMPLES]
    _show_refusal()
    print(
        f"\n== Median time per call on {options.rows}x{options.columns} float32, NumPy in and out"
    )
    print("\n".join([f"{'':<12}{'polyfuse':>10}{'NumPy':>10}{'speedup':>10}", *lines]))


def _show(example: Example, device: Device, rows: int, columns: int) -> str:
    """Print what is done to an example, and return its line of the table of times."""
    print(f"\n== {example.name}\n{_block(dedent(example.loops).strip())}", flush=True)
    function, arguments = pf.jit(example.kernel(), device), example.arguments(rows, columns)
    scheduled = function.variant(**arguments).kernel
    steps = scheduled.steps[len(function.kernel.steps) :]
    print(f"Scheduled automatically:\n{_block(str(steps))}", flush=True)
    report = pf.auto_test_vs_ref(
        example.with_numpy, function, parameters={"n": rows, "m": columns}, quiet=True
    )
    print(f"It matches NumPy on random inputs at {len(report.sizes)} sets of sizes.", flush=True)
    own = time_calls(lambda: function(**arguments)).median
    peer = time_calls(lambda: example.with_numpy(**arguments)).median
    return (
        f"{example.name:<12}{format_seconds(own):>10}{format_seconds(peer):>10}{peer / own:>9.1f}x"
    )


def _show_refusal() -> None:
    kernel = pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1] + 1")
    print(f"\n== A transform that would change the result is refused\n{_block(str(kernel))}")
    try:
        pf.prioritize_loops(kernel, "j,i")
    except pf.IllegalTransform as error:
        print(f"IllegalTransform: {error}")


def _block(text: str) -> str:
    return indent(text, "    ")
