"""Applying a stored winner's steps, of which nothing is trusted."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from polyfuse.analysis.sizes import evaluate_shape
from polyfuse.errors import StepsError
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import Steps
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.requirements import Requirements
from polyfuse.transform import replay


def replay_winner(kernel: Kernel, document: Any, sizes: Mapping[str, int]) -> Kernel:
    """The kernel after the steps, if it can take the place of `kernel` in a call at these sizes.

    Each step is proved, but a step may still narrow the calls that a kernel takes.
    """
    steps = Steps.from_document(document)
    result = replay(kernel.with_history(Steps(), kernel.notes), steps)
    require_substitutable(kernel, result, sizes)
    return result.with_history(Steps(kernel.steps + result.steps), result.notes)


def require_substitutable(kernel: Kernel, result: Kernel, sizes: Mapping[str, int]) -> None:
    """`result`, with only its own steps, must be able to take the kernel's place here."""
    for step in result.steps:
        if step.transform.endswith("fix_parameters") and not step.kwargs.items() <= sizes.items():
            raise StepsError(f"{step.call} fixes a value that a call may change.")
    declared = Parameters(result)
    for name in sorted(declared.sizes - sizes.keys()):
        raise StepsError(f"The steps need the size {name!r}.")
    before, after = _interface(kernel, sizes), _interface(result, sizes)
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            raise StepsError(f"The steps change the declaration of {name!r}.")
    _requirements(result).check(sizes)


def takes_the_same_sizes(kernel: Kernel, result: Kernel) -> bool:
    """Whether the steps assume nothing of the sizes, and leave the arguments as they are."""
    assumes_no_more = kernel.nest.assumptions.is_subset(result.nest.assumptions)
    return assumes_no_more and kernel.entry.args == result.entry.args


@lru_cache(maxsize=64)
def _requirements(kernel: Kernel) -> Requirements:
    return Requirements.of(kernel.nest, Parameters(kernel))


def _interface(kernel: Kernel, sizes: Mapping[str, int]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, argument in Parameters(kernel).by_name.items():
        if argument.is_array:
            shape = evaluate_shape(argument.shape, sizes)
            strides = argument.strides_at(shape, sizes)
            found[name] = argument.dtype, shape, strides, argument.is_output
        elif name not in sizes:
            found[name] = argument.dtype
    return found
