"""`polyfuse run`, `check` and `emit`: a kernel from a file, with a recipe or saved steps."""

from __future__ import annotations

import argparse
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

import polyfuse as pf
from polyfuse.analysis.inputs import assumed_dtypes
from polyfuse.analysis.sizes import describe
from polyfuse.cli.loading import Loader, run_user_code
from polyfuse.cli.options import (
    add_call_options,
    add_repeated,
    add_shape_option,
    assignment,
    examples,
    loaded_kernel,
    natural_number,
)
from polyfuse.codegen.interface import Signature
from polyfuse.export.files import as_one_file, exported_files, write_files
from polyfuse.export.interface import program_code, source_of
from polyfuse.export.kernel_code import KernelCode
from polyfuse.export.launch_code import LaunchCode
from polyfuse.export.standalone import target_for
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.runtime.devices import get_device
from polyfuse.target import NAMED_TARGETS
from polyfuse.testing.inputs import InputGenerator
from polyfuse.testing.runners import run_compiled, time_compiled


def add_commands(commands: Any) -> None:
    for name, command, summary in (
        ("run", _run, "run a kernel on random inputs, and time it"),
        ("check", _check, "check each step, and compare the result with the original kernel's"),
        ("emit", _emit, "print a kernel's source, or export it for use from C"),
    ):
        parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        parser.set_defaults(command=command, usage_error=parser.error)
        _add_options(parser)
        if name == "emit":
            _add_emit_options(parser)
        else:
            parser.add_argument(
                "--seed", type=natural_number, default=0, help="of the random inputs"
            )


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE.py[:kernel]")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--recipe", metavar="FILE[:name]", help="apply this recipe")
    how.add_argument("--steps", metavar="FILE.json", help="replay these saved steps")
    how.add_argument("--auto", action="store_true", help="schedule it automatically")
    add_repeated(parser, "--set", assignment, "NAME=VALUE", "a parameter of the recipe")
    add_call_options(parser, "a size; emit fixes it in the source")


def _add_emit_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="opencl", help="opencl (the default), cuda or c")
    add_shape_option(parser)
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="write the source, a header and a host function there"
    )
    parser.add_argument(
        "--index-bits",
        type=int,
        choices=(32, 64),
        default=64,
        help="32 is faster on a GPU, and limits arrays to 2**28 elements (default: 64)",
    )


def _kernels(
    options: argparse.Namespace, target: Any, *, fixes_sizes: bool = False
) -> tuple[pf.Kernel, pf.Kernel]:
    """The kernel as it is written, and as the options transform it."""
    if options.set and not options.recipe:
        options.usage_error("--set needs --recipe")
    loader = Loader()
    written, default = loaded_kernel(options, loader)
    fixed = dict(options.size) if fixes_sizes else {}
    if options.auto:
        # The rules choose better where they know the sizes.
        return written, pf.autoschedule(_completed(written, default, fixed), target)
    result = written
    if options.steps:
        result = pf.replay(written, options.steps)
    if options.recipe:
        recipe, values = loader.recipe(options.recipe), dict(options.set)
        result = run_user_code(options.recipe, lambda: as_kernel(recipe(written, **values)))
    # Only now, since the recipe may have added types of its own.
    return written, _completed(result, default, fixed)


def _completed(kernel: pf.Kernel, default: Any, fixed: dict[str, int]) -> pf.Kernel:
    """The kernel with a type for every input, and with these sizes fixed."""
    dtypes = assumed_dtypes(kernel.nest, default)
    kernel = pf.add_dtypes(kernel, dtypes) if dtypes else kernel
    return pf.fix_parameters(kernel, **fixed) if fixed else kernel


def _run(options: argparse.Namespace) -> None:
    _, kernel = _kernels(options, get_device(options.device))
    generator = InputGenerator([kernel], dict(options.size), options.seed)
    sizes = generator.main_sizes()
    arguments, compiled = generator.arguments(sizes), pf.compile(kernel, options.device)
    for name in kernel.nest.outputs:
        if name not in generator.inputs:
            arguments[name][...] = 0
    print(f"{kernel.name} on {compiled.device.name}, {describe(sizes) or 'fixed sizes'}")
    for name, array in run_compiled(compiled, arguments).items():
        values = np.array2string(array.ravel(), precision=4, threshold=6, max_line_width=200)
        print(f"  {name}: {array.dtype}{list(array.shape)} {values}")
    print(f"  time per call: {time_compiled(compiled, arguments, generator.inputs)}")


def _check(options: argparse.Namespace) -> None:
    written, kernel = _kernels(options, get_device(options.device))
    print(f"Steps of {kernel.name}:\n{indent(str(kernel.steps) or 'none', '  ')}", flush=True)
    pf.auto_test_vs_ref(
        written, kernel, parameters=dict(options.size), device=options.device, seed=options.seed
    )


def _emit(options: argparse.Namespace) -> None:
    # The GPU that the code is meant for may be in another machine.
    is_typical = options.device in ("gpu", "cuda")
    device = NAMED_TARGETS[options.device] if is_typical else options.device
    target = target_for(options.target, device)
    if options.shape:
        code: LaunchCode = program_code(
            Loader().function(options.kernel), examples(options), target
        )
    else:
        _, kernel = _kernels(options, target, fixes_sizes=True)
        signature = Signature(wide_indices=options.index_bits == 64)
        if options.output is None:
            print(source_of(kernel, signature, target), end="")
            return
        code = KernelCode(kernel, signature, target)
    if options.output is None:
        print(as_one_file(code) if target.language == "c" else code.source, end="")
        return
    files = exported_files(code)
    write_files(Path(options.output), files)
    print(*(Path(options.output, name) for name in files), sep="\n")
