"""The options that several commands share."""

from __future__ import annotations

import argparse
import ast
from typing import Any

import numpy as np

import polyfuse as pf
from polyfuse.cli.loading import Loader
from polyfuse.ir.dtypes import as_dtype


def add_repeated(
    parser: argparse.ArgumentParser, option: str, kind: Any, form: str, summary: str
) -> None:
    parser.add_argument(option, type=kind, action="append", default=[], metavar=form, help=summary)


def add_shape_option(parser: argparse.ArgumentParser) -> None:
    about_shapes = "of an array that a jitted function or a program takes"
    add_repeated(parser, "--shape", _shape, "NAME=N,N", about_shapes)


def add_call_options(parser: argparse.ArgumentParser, about_sizes: str) -> None:
    add_repeated(parser, "--size", _size, "NAME=N", about_sizes)
    about_dtypes = "of these arguments, or of all untyped inputs"
    add_repeated(parser, "--dtype", _dtype, "[NAMES=]TYPE", about_dtypes)
    parser.add_argument("--device", help="as `polyfuse devices` lists it")


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.partition("="))
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _size(text: str) -> tuple[str, int]:
    name, value = assignment(text)
    if type(value) is float and value.is_integer():
        return name, int(value)
    if type(value) is not int:
        advice = ". Repeat --size for each size" * ("=" in str(value))
        raise argparse.ArgumentTypeError(f"{name} must be an integer, not {value!r}{advice}")
    return name, value


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, value = assignment(text)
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


def loaded_kernel(options: argparse.Namespace, loader: Loader) -> tuple[pf.Kernel, Any]:
    """The kernel with the types that `--dtype` names, and the type for its other inputs."""
    kernel, dtypes = loader.kernel(options.kernel), dict(options.dtype)
    default = dtypes.pop("", np.float32)
    return pf.add_dtypes(kernel, dtypes) if dtypes else kernel, default
