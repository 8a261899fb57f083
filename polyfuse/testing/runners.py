"""The ways to run a reference or a test on one set of arguments, which stay as they are."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from polyfuse.adapter import ValueArg, auto
from polyfuse.analysis.inputs import shape_of
from polyfuse.analysis.sizes import evaluate
from polyfuse.errors import ArgumentError, unknown_name
from polyfuse.ir import tags
from polyfuse.ir.dtypes import is_supported
from polyfuse.ir.expressions import free_names, is_integer
from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.memory import Array
from polyfuse.testing.timing import Timing, time_calls

Arguments: TypeAlias = Mapping[str, Any]


def untagged(kernel: Kernel) -> Kernel:
    """The kernel with sequential loops, unless loops share temporaries through their tags."""
    nest, entry = kernel.nest, kernel.entry
    for name, axes in nest.private_axes.items():
        for axis in filter(tags.is_hardware, axes):
            if len({nest.loop_on(user, axis) for user in nest.users[name]}) > 1:
                return kernel
    inames = {name: iname.copy(tags=frozenset()) for name, iname in entry.inames.items()}
    temporaries = {
        name: each.copy(address_space=auto) if each.initializer is None else each
        for name, each in entry.temporary_variables.items()
    }
    return kernel.with_entry(entry.copy(inames=inames, temporary_variables=temporaries))


def own_arguments(kernel: Kernel, arguments: Arguments) -> dict[str, Any]:
    """Copies of the arguments that the kernel has, in the layouts that it declares."""
    sizes = {name: arguments[name] for name in kernel.nest.sizes if name in arguments}
    own = {}
    for arg in kernel.entry.args:
        if arg.name in arguments:
            value = arguments[arg.name]
            own[arg.name] = value if isinstance(arg, ValueArg) else _laid_out(arg, value, sizes)
    return own


def _laid_out(declaration: Any, array: Array, sizes: Mapping[str, int]) -> Array:
    shape = shape_of(declaration, sizes)
    if len(shape) == array.ndim:
        # An inferred shape ends at the last element that this kernel reads.
        array = np.asarray(array[tuple(map(slice, shape))])
    elif len(shape) > array.ndim and array.size:
        places = _places(declaration, shape, array.shape)
        array, whole = np.zeros(shape, array.dtype), array
        array[places >= 0] = whole.ravel()[places[places >= 0]]
    elif len(shape) > array.ndim:
        array = np.zeros(shape, array.dtype)
    strides = tuple(tag.stride for tag in declaration.dim_tags or ())
    if array.shape != shape or not array.size or not strides or free_names(strides) - sizes.keys():
        return array.copy()
    steps = [evaluate(stride, sizes) for stride in strides]
    if min(steps) <= 0:
        return array.copy()
    return with_strides(array, steps)


def with_strides(array: Array, strides: Sequence[int]) -> Array:
    """A copy. The strides count elements."""
    place, size = Placement.tight(array.shape, strides), array.itemsize
    memory, steps = np.zeros(place.span, array.dtype), [stride * size for stride in place.strides]
    result = np.ndarray(array.shape, array.dtype, memory, place.offset * size, steps)
    result[...] = array
    return result


def run_compiled(compiled: Any, arguments: Arguments) -> dict[str, Array]:
    own = own_arguments(compiled.kernel, arguments)
    compiled(**own)
    arrays, outputs = compiled.kernel.nest.arrays, compiled.kernel.nest.outputs
    return {name: _unsplit(arrays[name], own[name], arguments[name]) for name in outputs}


def _places(declaration: Any, shape: tuple[int, ...], unsplit: tuple[int, ...]) -> Array:
    """For an array whose axes were split, each element's flat index before that. Padding has -1."""
    places = np.arange(math.prod(unsplit)).reshape(unsplit)
    for axis in range(len(unsplit)) if len(shape) == len(unsplit) + 1 else ():
        if shape[:axis] + shape[axis + 2 :] != unsplit[:axis] + unsplit[axis + 1 :]:
            continue
        # The count of blocks follows the sizes, and the blocks' length doesn't.
        first, second = (is_integer(extent) for extent in declaration.shape[axis : axis + 2])
        is_f = declaration.order == "F" if first == second else first
        blocks, length = shape[axis : axis + 2][:: -1 if is_f else 1]
        if blocks == -(-unsplit[axis] // length):
            padding = [(0, -n % length if a == axis else 0) for a, n in enumerate(unsplit)]
            places = np.pad(places, padding, constant_values=-1)
            places = places.reshape(*shape[:axis], blocks, length, *shape[axis + 2 :])
            return places.swapaxes(axis, axis + 1) if is_f else places
    # As in loopy, the elements keep their order.
    flat = np.arange(math.prod(shape))
    return np.where(flat < places.size, flat, -1).reshape(shape)


def _unsplit(declaration: Any, array: Array, before: Array) -> Array:
    if array.ndim <= before.ndim:
        return array
    places, result = _places(declaration, array.shape, before.shape), before.flatten()
    result[places[places >= 0]] = array[places >= 0]
    return result.reshape(before.shape)


def time_compiled(compiled: Any, arguments: Arguments, inputs: Sequence[str]) -> Timing:
    return _time(compiled, own_arguments(compiled.kernel, arguments), compiled.kernel, inputs)


def _time(call: Any, own: dict[str, Any], kernel: Kernel, inputs: Sequence[str]) -> Timing:
    # Updating an array in place again and again would drift to infinities or subnormals.
    saved = {n: own[n].copy() for n in kernel.nest.outputs if n in inputs and n in own}

    def restore() -> None:
        for name, array in saved.items():
            own[name][...] = array

    return time_calls(lambda: call(**own), prepare=restore)


class NumpyReference:
    """A function that takes any of a kernel's arguments by name, and gives its outputs."""

    def __init__(self, function: Callable[..., Any], kernel: Kernel, inputs: Sequence[str]) -> None:
        self._function, self._kernel, self._inputs = function, kernel, inputs
        names = [arg.name for arg in kernel.entry.args]
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = [inspect.Parameter("unnamed", inspect.Parameter.POSITIONAL_ONLY)]
        self._wanted = [each.name for each in parameters if each.name in names]
        for each in parameters:
            if each.kind is each.POSITIONAL_ONLY:
                raise ArgumentError(
                    f"The reference must take arguments by name. Wrap it: lambda "
                    f"{', '.join(name for name in inputs if name not in kernel.nest.sizes)}: ..."
                )
            if each.kind is each.VAR_KEYWORD:
                self._wanted += inputs
            elif (
                each.kind is not each.VAR_POSITIONAL
                and each.default is each.empty
                and each.name not in names
            ):
                raise ArgumentError(
                    f"In the reference: {unknown_name('argument', each.name, names)}"
                )

    def _own(self, arguments: Arguments) -> dict[str, Any]:
        values = {name: arguments[name] for name in self._wanted}
        return {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in values.items()}

    def __call__(self, arguments: Arguments) -> dict[str, Array]:
        outputs, own = self._kernel.nest.outputs, self._own(arguments)
        result = self._function(**own)
        if result is None:
            result = {name: own[name] for name in outputs if name in own}
        elif set(getattr(result, "_fields", ())) == set(outputs):
            result = result._asdict()
        elif not isinstance(result, Mapping):
            values = result if isinstance(result, tuple) else (result,)
            result = dict(zip(outputs, values)) if len(values) == len(outputs) else {}
        if not result:
            raise ArgumentError(
                f"The reference must return {', '.join(outputs)}: in that order, or in a dict."
            )
        arrays = {name: np.asarray(value) for name, value in result.items()}
        for name in (name for name, array in arrays.items() if not is_supported(array.dtype)):
            raise ArgumentError(f"The reference's {name!r} must be numbers, not {result[name]!r}.")
        return arrays

    def time(self, arguments: Arguments) -> Timing:
        return _time(self._function, self._own(arguments), self._kernel, self._inputs)
