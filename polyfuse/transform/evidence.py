"""Testing a change that is beyond proof, such as an algebraic rewrite, on the interpreter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyfuse.analysis.checker.check import require_runnable
from polyfuse.analysis.checker.critical_sizes import (
    CriticalCase,
    critical_cases,
    require_same_footprints,
)
from polyfuse.analysis.inputs import (
    declared_dtypes,
    is_small,
    nearest_sizes,
    random_arguments,
    shape_of,
    size_names,
    small_sizes,
    valid_sizes,
)
from polyfuse.analysis.interpreter import interpret
from polyfuse.analysis.sizes import describe
from polyfuse.analysis.violations import Violation, opening, subscripted
from polyfuse.errors import Counterexample, PolyfuseError, first_line
from polyfuse.ir import regions
from polyfuse.ir.dtypes import finfo, is_inexact
from polyfuse.ir.kernel import Kernel
from polyfuse.transform.core import Origins, proved, record_evidence

Sizes = dict[str, int]


def proved_or_tested(before: Kernel, after: Kernel) -> Kernel:
    try:
        return proved(before, after)
    except Violation as violation:
        if violation.kind != "expression":
            raise
        return tested(before, after, {}, violation)


def tested(
    before: Kernel,
    after: Kernel,
    origins: Origins,
    obstacle: Violation,
    functions: Mapping[str, Any] | None = None,
) -> Kernel:
    """`after`, if it has no races and agrees with `before` on random inputs at critical sizes."""
    require_runnable(before.nest, after.nest)
    compared = False
    choices, untested = _sizes(before, after, origins)
    for seed, sizes in enumerate(choices):
        try:
            inputs = _inputs(before, after, sizes, seed, functions)
            expected = interpret(before, functions=functions, **_taken_by(before, inputs))
        except PolyfuseError as error:
            detail = f"{obstacle.detail}\nNor could it be tested: {first_line(error)}"
            raise Violation(detail, proven=False) from error
        try:
            found = interpret(after, functions=functions, **_reshaped(after, inputs, sizes))
        except PolyfuseError as error:
            detail = f"{opening(sizes)}the new kernel fails: {first_line(error)}"
            raise Violation(detail, Counterexample(sizes)) from error
        for name, wanted in expected.items():
            _compare(name, wanted, found[name], sizes)
            compared = compared or bool(np.isfinite(wanted).any())
    require_same_footprints(before.nest, after.nest)
    for case, sizes in untested:
        detail = f"Nor could it be tested: {case.description} only from {describe(sizes)} on."
        raise Violation(f"{obstacle.detail}\n{detail}", proven=False)
    if not compared:
        detail = "Nor could it be tested: no size that is small enough gives a finite result."
        raise Violation(f"{obstacle.detail}\n{detail}", proven=False)
    record_evidence("tested")
    return after


def _sizes(
    before: Kernel, after: Kernel, origins: Origins
) -> tuple[list[Sizes], list[tuple[CriticalCase, Sizes]]]:
    """The sizes to test at, and the critical cases that are too large for the interpreter.

    Besides small sizes, some reach past the first block of the longest constant loop.
    """
    nests = (before.nest, after.nest)
    spans = map(after.nest.span, after.loop_order)
    block = max((len(span) for span in spans if span), default=0)
    names = sorted(set().union(*map(size_names, nests)))
    valid = regions.intersect(map(valid_sizes, nests))
    wishes = [dict.fromkeys(names, 8)]
    wishes += [{n: 2 * block + 3 if n == long else 3 for n in names} for long in names if block]
    choices: list[Sizes] = []

    def offer(sizes: Sizes | None) -> bool:
        fits = sizes is not None and all(is_small(nest, sizes) for nest in nests)
        if sizes is not None and fits and _same_array_sizes(before, after, sizes):
            choices.append(sizes)
        return fits

    for sizes in (*small_sizes(before, after), *(nearest_sizes(valid, wish) for wish in wishes)):
        offer(sizes)
    untested = []
    for case in critical_cases(*nests, origins):
        if any(not case.sizes.is_disjoint(regions.point(sizes)) for sizes in choices):
            continue
        first = nearest_sizes(valid.intersect(case.sizes), dict.fromkeys(names, 2))
        if first is not None and offer(first):
            offer(nearest_sizes(valid, {name: 2 * size - 1 for name, size in first.items()}))
        elif first is not None and not case.is_shared:
            untested.append((case, first))
    return choices, untested


def _same_array_sizes(before: Kernel, after: Kernel, sizes: Mapping[str, int]) -> bool:
    """An argument whose axes were split is compared at the sizes where it gains no padding."""
    old, new = before.entry.arg_dict, after.entry.arg_dict
    return all(
        np.prod(shape_of(old[name], sizes)) == np.prod(shape_of(new[name], sizes))
        for name in old.keys() & new.keys() & before.nest.arrays.keys()
    )


def _inputs(
    before: Kernel, after: Kernel, sizes: Mapping[str, int], seed: int, functions: Any
) -> dict[str, Any]:
    # Positive inputs keep logarithms and roots finite; signed ones catch a lost sign.
    own = {name: value for name, value in sizes.items() if name in before.entry.arg_dict}
    types = declared_dtypes(after.nest)
    inputs = random_arguments(before, own, seed, dtypes=types, signed=seed % 3 != 2)
    # An output that only the new kernel reads starts as it would in a call that supplies it.
    for name in before.nest.outputs:
        if name not in inputs and name in after.nest.read:
            dtype = interpret(before, functions=functions, **inputs)[name].dtype
            inputs[name] = np.full(shape_of(before.entry.arg_dict[name], sizes), 3, dtype)
    return inputs


def _taken_by(kernel: Kernel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name in kernel.entry.arg_dict}


def _reshaped(
    kernel: Kernel, inputs: Mapping[str, Any], sizes: Mapping[str, int]
) -> dict[str, Any]:
    arrays = kernel.nest.arrays
    return {
        name: np.reshape(value, shape_of(arrays[name], sizes)) if name in arrays else value
        for name, value in _taken_by(kernel, {**sizes, **inputs}).items()
    }


def _compare(name: str, wanted: Any, found: Any, sizes: Mapping[str, int]) -> None:
    found = found.reshape(wanted.shape)
    if is_inexact(wanted.dtype):
        tolerance = (1000 if wanted.itemsize > 2 else 4) * float(finfo(wanted.dtype).eps)
        scale = np.abs(wanted[np.isfinite(wanted)]).mean() if np.isfinite(wanted).any() else 0
        agree = np.isclose(found, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    else:
        agree = found == wanted
    if not np.all(agree):
        index = tuple(int(i) for i in np.argwhere(~np.atleast_1d(agree))[0][: wanted.ndim])
        place = subscripted(name, index)
        raise Violation(
            f"{opening(sizes)}{place} would be {found[index]} instead of {wanted[index]}, "
            "on random inputs.",
            Counterexample(sizes, (), name, index),
        )
