"""Loopy's calling convention: `event, (out,) = kernel(queue, a=a)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

from polyfuse.errors import ArgumentError
from polyfuse.frontend.records import FieldOf
from polyfuse.loopy_io.from_loopy import as_kernel, with_entrypoint
from polyfuse.program.compiled import CompiledKernel
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.variants import Variants

_MAX_QUEUES = 8


class Executor:
    """Runs a kernel as it is scheduled, and returns an event and the outputs, as loopy does."""

    def __init__(self, kernel: Any, entrypoint: str | None = None) -> None:
        self.t_unit, self.kernel = kernel, as_kernel(with_entrypoint(kernel, entrypoint))
        entry = self.kernel.entry
        whole = {arg.name: tag.whole for arg in entry.args for tag in arg.tags_of_type(FieldOf)}
        outputs = (arg.name for arg in entry.args if arg.is_output)
        self._outputs, self._written = (
            list(dict.fromkeys(whole.get(name, name) for name in names))
            for names in (outputs, Parameters(self.kernel).outputs)
        )
        self._variants: dict[Any, Variants] = {}
        self._compiled: dict[Any, CompiledKernel] = {}
        self._printed: set[str] = set()

    def __call__(
        self,
        queue: Any = None,
        *,
        allocator: Any = None,
        wait_for: Sequence[Any] | None = None,
        out_host: bool | None = None,
        **arguments: Any,
    ) -> tuple[Any, Any]:
        """Without a queue it runs on the default device, and the event is None."""
        if not isinstance(queue, cl.CommandQueue | None):
            raise ArgumentError(
                f"The first argument must be a pyopencl.CommandQueue, not a "
                f"{type(queue).__name__}. Pass the kernel's arguments by name."
            )
        if wait_for:
            cl.wait_for_events(list(wait_for))
        compiled, entry = self._on(queue), self.kernel.entry
        if entry.options.write_code:
            self._write_code(compiled.variant(**arguments).source)
        result = compiled(**arguments)
        values = dict(zip(self._written, [result] if len(self._written) == 1 else result))
        values |= {name: value for name, value in arguments.items() if value is not None}
        outputs = {name: values.get(name) for name in self._outputs}
        if queue is not None:
            out_host = _has_only_host_arrays(arguments) if out_host is None else out_host
            for name, array in outputs.items():
                if out_host and isinstance(array, cl_array.Array):
                    outputs[name] = array.get(queue)
                elif not out_host and array is not arguments.get(name):
                    outputs[name] = _on_device(array, queue, allocator)
        event = None if queue is None else cl.enqueue_marker(queue)
        return event, outputs if entry.options.return_dict else tuple(outputs.values())

    def _on(self, queue: Any) -> CompiledKernel:
        if (compiled := self._compiled.get(queue)) is None:
            if len(self._compiled) >= _MAX_QUEUES:
                self._compiled.clear()
            compiled = CompiledKernel(self.kernel, queue, variants_of=self._variants_of)
            self._compiled[queue] = compiled
        return compiled

    def _variants_of(self, kernel: Any) -> Variants:
        """The queues of one context share their code."""
        return self._variants.setdefault(kernel, Variants(kernel))

    def _write_code(self, source: str) -> None:
        """`write_code` is True, or the path of a file."""
        if source not in self._printed:
            self._printed.add(source)
            if (path := self.kernel.entry.options.write_code) is True:
                print(source)
            else:
                with open(path, "w") as file:
                    file.write(source)


def _has_only_host_arrays(arguments: Mapping[str, Any]) -> bool:
    def arrays(value: Any) -> list[Any]:
        is_packed = isinstance(value, np.ndarray) and value.dtype == object
        return list(value.flat) if is_packed else [value]

    given = [array for value in arguments.values() for array in arrays(value)]
    on_host = any(isinstance(array, np.ndarray) for array in given)
    return on_host and not any(isinstance(array, cl_array.Array) for array in given)


def _on_device(array: Any, queue: Any, allocator: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    dense = array if array.flags.forc else np.ascontiguousarray(array)
    return cl_array.to_device(queue, dense, allocator=allocator)
