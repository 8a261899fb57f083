"""The call that is to be made fast: a kernel with all its sizes and dtypes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polyfuse.analysis.inputs import assumed_dtypes, declared_dtypes, size_names
from polyfuse.analysis.sizes import describe, evaluate_shape, solve
from polyfuse.analysis.types.inference import infer_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.errors import ArgumentError, warn
from polyfuse.ir.dtypes import kind_of
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel, unwrapped
from polyfuse.program.steps import LaunchStep
from polyfuse.program.variants import schedule_call
from polyfuse.program.winners.digests import array_dtypes, kernel_digest, undeclared_layouts
from polyfuse.program.winners.records import Hardware, Key
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.device_arrays import on_host
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.requirements import Requirements
from polyfuse.runtime.variants import Scheduler
from polyfuse.target import Strided
from polyfuse.transform import add_dtypes


@dataclass(frozen=True)
class Problem:
    kernel: Kernel
    """Each of its arrays has a dtype."""
    sizes: Mapping[str, int]
    inputs: Mapping[str, Any]
    """The arrays and scalars that should not be random."""
    layouts: Mapping[str, Strided] = field(default_factory=dict)
    """Of the arrays that a launch doesn't get as they are declared."""
    strides: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Of the same arrays."""
    schedule: Scheduler | None = None
    """What schedules a launch in place of the rules."""

    @staticmethod
    def of_launch(step: LaunchStep) -> Problem:
        """It has no inputs yet."""
        launcher, signature = step.launcher, step.launcher.variant.signature
        kernel, schedule = step.variants.kernel, step.variants.schedule
        layouts = undeclared_layouts(kernel, signature)
        strides = {name: launcher.placements[name].strides for name in layouts}
        typed = _typed(kernel, signature.dtypes)
        own = None if schedule is schedule_call else schedule
        return Problem(typed, dict(sorted(launcher.sizes.items())), {}, layouts, strides, own)

    @property
    def dtypes(self) -> Mapping[str, Any]:
        return declared_dtypes(self.kernel.nest)

    def inputs_among(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """An output that already holds the right values would pass a candidate that writes none."""
        declared = Parameters(self.kernel)
        unread = set(declared.outputs) - Requirements.of(self.kernel.nest, declared).updated
        return {name: x for name, x in given.items() if name not in {*self.sizes, *unread}}

    @staticmethod
    def of(kernel: Any, parameters: Any) -> Problem:
        kernel = as_kernel(unwrapped(kernel))
        if not isinstance(parameters, Mapping):
            raise ArgumentError(
                f'parameters takes a dict of sizes and arrays, like {{"n": 1024}}, not a '
                f"{type(parameters).__name__}."
            )
        declared = Parameters(kernel)
        given = {name: on_host(declared.accept(name, value)) for name, value in parameters.items()}
        arrays = {name: given[name] for name in declared.arrays if name in given}
        sizes = _sizes(kernel, declared, given, arrays)
        Requirements.of(kernel.nest, declared).check(sizes)
        for name, array in arrays.items():
            place, strides = (
                Placement.of(array),
                declared.arrays[name].strides_at(array.shape, sizes),
            )
            if not (place.is_empty or place.has_strides(strides)):
                warn(
                    f"{name!r} doesn't have the strides that the kernel declares. A copy that has "
                    "them is tuned, and pf.jit uses the winner only for such arrays. To tune "
                    "another order of the axes, declare it with pf.tag_array_axes."
                )
        dtypes = {name: declared.type_of(name, value) for name, value in given.items()}
        problem = Problem(_typed(kernel, dtypes), sizes, {})
        return replace(problem, inputs=problem.inputs_among(given))

    def key(self, hardware: Hardware, recipe: str, recipe_digest: str) -> Key:
        kernel = self.kernel
        digest = kernel_digest(kernel, self.layouts)
        identity = kernel.name, digest, self.sizes, array_dtypes(kernel)
        return Key(*identity, hardware.device, hardware.driver, recipe, recipe_digest)


def _sizes(
    kernel: Kernel, declared: Parameters, given: Mapping[str, Any], arrays: Mapping[str, Any]
) -> dict[str, int]:
    extents = {name: declared.arrays[name].shape for name in arrays}
    shapes = {name: array.shape for name, array in arrays.items()}
    names = declared.sizes | set(size_names(kernel.nest))
    try:
        sizes = solve(names, extents, shapes, given, declared.default_sizes)
    except ArgumentError as error:
        if arrays or names <= given.keys():
            raise
        example = ", ".join(f'"{name}": {given.get(name, 1024)}' for name in sorted(names))
        raise ArgumentError(
            f"The best schedule depends on the sizes, so give each one: parameters={{{example}}}."
        ) from error
    if any(0 in evaluate_shape(declared.arrays[n].shape, sizes) for n in declared.outputs):
        raise ArgumentError(
            f"At {describe(sizes)} an output is empty, so there is nothing to time."
        )
    return dict(sorted(sizes.items()))


def with_input_dtypes(kernel: Kernel, default: Any) -> Kernel:
    """Scalars stay untyped, as they are when a call passes Python numbers."""
    return _with_dtypes(kernel, assumed_dtypes(kernel.nest, default))


def _with_dtypes(kernel: Kernel, dtypes: Mapping[str, Any]) -> Kernel:
    untyped = kernel.nest.arrays.keys() - declared_dtypes(kernel.nest).keys()
    added = {name: dtype for name, dtype in dtypes.items() if name in untyped}
    return add_dtypes(kernel, added) if added else kernel


def _typed(kernel: Kernel, given: Mapping[str, Any]) -> Kernel:
    """Inputs without a type are like the other floats, or float32. Outputs follow from them."""
    nest, known = kernel.nest, {**declared_dtypes(kernel.nest), **given}
    floats = [known[n] for n in nest.arrays if n in known and kind_of(known[n]) == "f"]
    assumed: dict[str, Any] = assumed_dtypes(nest, np.result_type(*floats or [np.float32]))
    for name in assumed.keys() - nest.arrays.keys():
        assumed[name] = float if kind_of(assumed[name]) == "f" else int
    kernel = with_loopy_arithmetic(kernel, assumed | known)
    types = infer_types(kernel.nest, assumed | known)
    return _with_dtypes(kernel, {name: types.storage(name) for name in Parameters(kernel).arrays})
