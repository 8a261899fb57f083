"""`polyfuse run`, `check` and `emit`: a kernel from a file, with a recipe or saved steps."""

from __future__ import annotations

import argparse
import ast
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

import polyfuse as pf
from polyfuse.analysis.inputs import assumed_dtypes
from polyfuse.analysis.sizes import describe
from polyfuse.cli.loading import Loader, run_user_code
from polyfuse.codegen.interface import Signature
from polyfuse.export.files import as_one_file, exported_files, write_files
from polyfuse.export.interface import program_code, source_of
from polyfuse.export.kernel_code import KernelCode
from polyfuse.export.launch_code import LaunchCode
from polyfuse.export.standalone import target_for
from polyfuse.ir.dtypes import as_dtype
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.runtime.devices import get_device
from polyfuse.target import NAMED_TARGETS
from polyfuse.testing.runners import run_compiled, time_compiled
from polyfuse.testing.trials import Trials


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
    _add_repeated(parser, "--set", _assignment, "NAME=VALUE", "a parameter of the recipe")
    add_call_options(parser, "a size; emit fixes it in the source")


def _add_repeated(
    parser: argparse.ArgumentParser, option: str, kind: Any, form: str, summary: str
) -> None:
    parser.add_argument(option, type=kind, action="append", default=[], metavar=form, help=summary)


def add_shape_option(parser: argparse.ArgumentParser) -> None:
    about_shapes = "of an array that a jitted function or a program takes"
    _add_repeated(parser, "--shape", _shape, "NAME=N,N", about_shapes)


def add_call_options(parser: argparse.ArgumentParser, about_sizes: str) -> None:
    _add_repeated(parser, "--size", _size, "NAME=N", about_sizes)
    about_dtypes = "of these arguments, or of all untyped inputs"
    _add_repeated(parser, "--dtype", _dtype, "[NAMES=]TYPE", about_dtypes)
    parser.add_argument("--device", help="as `polyfuse devices` lists it")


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


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.partition("="))
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _size(text: str) -> tuple[str, int]:
    name, value = _assignment(text)
    if type(value) is float and value.is_integer():
        return name, int(value)
    if type(value) is not int:
        advice = ". Repeat --size for each size" * ("=" in str(value))
        raise argparse.ArgumentTypeError(f"{name} must be an integer, not {value!r}{advice}")
    return name, value


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, value = _assignment(text)
    shape = value if isinstance(value, tuple) else (value,)
    if not all(type(length) is int and length >= 0 for length in shape):
        raise argparse.ArgumentTypeError(f"expected a shape such as {name}=512,64, not {value!r}")
    return name, shape


def natural_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a natural number, not {text!r}")
    return int(text)


def _dtype(text: str) -> tuple[str, np.dtype[Any]]:
    names, _, dtype = text.rpartition("=")
    try:
        return names, as_dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{dtype!r} is not a NumPy type") from None


def _kernels(
    options: argparse.Namespace, target: Any, *, fixes_sizes: bool = False
) -> tuple[pf.Kernel, pf.Kernel]:
    """The kernel as it is written, and as the options transform it."""
    if options.set and not options.recipe:
        options.usage_error("--set needs --recipe")
    loader, dtypes = Loader(), dict(options.dtype)
    default = dtypes.pop("", np.float32)
    written = loader.kernel(options.kernel)
    written = pf.add_dtypes(written, dtypes) if dtypes else written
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
    trials = Trials([kernel], dict(options.size), options.seed)
    sizes = trials.main_sizes()
    arguments, compiled = trials.arguments(sizes), pf.compile(kernel, options.device)
    for name in kernel.nest.outputs:
        if name not in trials.inputs:
            arguments[name][...] = 0
    print(f"{kernel.name} on {compiled.device.name}, {describe(sizes) or 'fixed sizes'}")
    for name, array in run_compiled(compiled, arguments).items():
        values = np.array2string(array.ravel(), precision=4, threshold=6, max_line_width=200)
        print(f"  {name}: {array.dtype}{list(array.shape)} {values}")
    print(f"  time per call: {time_compiled(compiled, arguments, trials.inputs)}")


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


def examples(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `--shape`, `--dtype`, `--size` and `--set` describe."""
    if options.recipe or options.steps:
        options.usage_error("--recipe and --steps are for kernels, and --shape is not")
    dtypes = {name.strip(): dtype for names, dtype in options.dtype for name in names.split(",")}
    default, shapes = dtypes.pop("", np.float32), dict(options.shape)
    for name in dtypes.keys() - shapes.keys():
        options.usage_error(f"--dtype names {name!r}, which has no --shape")
    arrays = {name: np.zeros(shape, dtypes.get(name, default)) for name, shape in shapes.items()}
    return arrays | dict(options.size) | dict(options.set)
