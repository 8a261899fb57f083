"""`from_python`: a Python function as one kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from polyfuse.errors import TraceError
from polyfuse.imperative.driver import Drivers, refusal
from polyfuse.imperative.ir.blocks import all_blocks
from polyfuse.imperative.ir.buffers import Buffer
from polyfuse.imperative.ir.expressions import terms
from polyfuse.imperative.ir.facts import Guarding, Prover
from polyfuse.imperative.ir.statements import ArrayDescriptor, Check, Exit
from polyfuse.imperative.kernels import KernelWriter, equal_sizes
from polyfuse.imperative.launches import Launching
from polyfuse.imperative.passes.dead_code import remove_dead_code
from polyfuse.imperative.passes.dependences import DependenceTest
from polyfuse.imperative.passes.inlining import inline_temporaries
from polyfuse.imperative.python.recording import SegmentRecording
from polyfuse.imperative.values.arrays import as_array, copied
from polyfuse.imperative.values.builder import ACTIVE, Unsupported
from polyfuse.imperative.values.symbolic import Array, is_number
from polyfuse.ir.kernel import Kernel
from polyfuse.program.variants import schedule_call
from polyfuse.tracing.origins import identifier


def from_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Kernel:
    """A kernel that does what the function does to arguments of these types, at any size.

    >>> import numpy as np, polyfuse as pf
    >>> def prefix_sums(x):
    ...     for i in range(1, len(x)):
    ...         x[i] += x[i - 1]
    >>> print(pf.from_python(prefix_sums, np.ones(10)))
    for i in range(1, x_shape0):
        x[i] = x[i] + x[i - 1]

    Its loops and arguments have the function's names, and what the function returns are outputs.
    The examples are not changed.
    """
    function = inspect.unwrap(function, stop=lambda each: not hasattr(each, "_is_jitted"))
    if inspect.ismethod(function):
        args, function = (function.__self__, *args), function.__func__
    driver = Drivers(Launching(schedule_call), True).of(function)
    if isinstance(driver, str):
        raise TraceError(f"No kernel can be made of {function!r}, because {driver}.")
    # Only the shapes matter, and a kernel takes any layout.
    args, kwargs = tuple(map(_dense, args)), {name: _dense(x) for name, x in kwargs.items()}
    recording = driver.record(function, args, kwargs, is_for_kernel=True)
    try:
        if not recording.failure:
            return write_function_kernel(function, recording)[0]
    except Unsupported as failure:
        failure.line, recording.failure = failure.line or recording.build.line, failure
    raise refusal(recording, "A kernel has only `for` loops and conditions. pf.jit takes the rest.")


def _dense(value: Any) -> Any:
    return np.empty(value.shape, value.dtype) if isinstance(value, np.ndarray) else value


def write_function_kernel(
    function: Any, recording: SegmentRecording
) -> tuple[Kernel, KernelWriter, list[Buffer]]:
    """The kernel of a whole function, its writer, and the new arrays that it returns."""
    name = identifier(function.__name__, "kernel")
    body, build = recording.body, recording.build
    if not body or not isinstance(ending := body.pop(), Exit):
        raise Unsupported("it always raises an exception, or returns on several paths")
    if ending.receiver.effects or ending.receiver.cells:
        raise Unsupported("it changes an object of Python's")
    for block in all_blocks(body):
        block[:] = [x for x in block if not (isinstance(x, Check) and x.failure.is_implied)]
    outputs, dependences = _outputs(recording), DependenceTest(build.prover, build.numbers)
    body.append(Exit(None, [], list(map(ArrayDescriptor.of, outputs))))
    remove_dead_code(body)
    inline_temporaries(body, dependences)
    body.pop()
    guards, leaves = build.prover.guards, recording.inputs.leaves
    names = {
        x.variable or x.buffer: x.register.label for x in leaves if x.register.label.isidentifier()
    }
    equal = equal_sizes(guards, are_related=True)
    writer = KernelWriter(name, body, dependences, names=names, equal=equal, outputs=outputs)
    linear = tuple(x for x in guards if all(len(each) < 2 for each in terms(x)))
    needed = [x for x in guards if x in linear or not Prover().proves(linear, Guarding.NONE, x)]
    return writer.kernel([x.variable or x.buffer for x in leaves], needed), writer, outputs


def _outputs(recording: SegmentRecording) -> list[Buffer]:
    """Arguments that the function returns are outputs already, if it writes them."""
    returned, outputs = recording.returned, list[Buffer]()
    values = returned if isinstance(returned, tuple | list) else [returned]
    token = ACTIVE.set(recording.build)
    try:
        for n, value in enumerate(values):
            if value is None or id(value) in recording.inputs.originals:
                continue
            if not isinstance(value, Array) and not is_number(value):
                raise Unsupported("it returns what is neither an array nor a number")
            array = as_array(value)
            is_own = type(array.buffer) is Buffer and array.buffer not in outputs
            if not is_own or array.window != ArrayDescriptor.of(array.buffer):
                array = copied(array, order="C")
            array.buffer.title = array.buffer.title or f"result{f'_{n}' * (len(values) > 1)}"
            outputs.append(array.buffer)
    finally:
        ACTIVE.reset(token)
    return outputs
