"""Running a function on tracers, and working out what its kernels must store."""

from __future__ import annotations

import gc
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.errors import TraceError
from polyfuse.program.constants import snapshot_of
from polyfuse.tracing import elementwise, reductions, shaping  # noqa: F401 (they add handlers)
from polyfuse.tracing.arrays import Tracer, as_operand
from polyfuse.tracing.calls import Call, is_array, is_scalar, map_leaves
from polyfuse.tracing.graph import Node, Store
from polyfuse.tracing.scalars import Scalar
from polyfuse.tracing.surroundings import is_plain_value
from polyfuse.tracing.trace import Storage, Trace
from polyfuse.tracing.views import View

_DEEPEST_SEARCH = 4


@dataclass(frozen=True)
class ArrayResult:
    buffer: int
    """The number of its node."""
    view: View | None
    """None for the buffer's own array."""
    argument: int | None = None
    is_scalar: bool = False


@dataclass(frozen=True)
class ScalarResult:
    slot: int


class Recording:
    """One run of a function. `same_as` has, for each array argument, the first that is it."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Call,
        same_as: Sequence[int],
    ) -> None:
        self.trace = trace = Trace(call.scalars)
        array_names, scalar_names = _argument_names(function, args, kwargs)
        self.names: dict[Any, str] = dict(enumerate(scalar_names))
        storages = [trace.input(array) for array in call.arrays]
        self.inputs = [storage.input for storage in storages]
        self._arguments = [
            Tracer(storage, storage.whole, is_writable=_is_writable(array))
            for storage, array in zip(storages, call.arrays)
        ]
        self.names.update((storage.input, name) for storage, name in zip(storages, array_names))
        replace = call.stand_ins(
            (self._arguments[first] for first in same_as),
            (Scalar(trace, slot) for slot in range(len(call.scalars))),
        )
        self.outputs: dict[Node, View] = {}
        """The buffers that become new arrays, and their layouts."""
        self.stores: list[Store] = []
        self.is_repeatable = True
        """False if the result holds an object that must not be returned twice."""
        try:
            returned = _run(function, *map_leaves(replace, (args, kwargs)))
            self.result = self._describe(returned)
        finally:
            trace.is_finished = True
        for storage in trace.written.values():
            assert storage.input is not None
            self.stores += [Store(storage.input, view, value) for view, value in storage.writes]
        self.names.update(dict.fromkeys(self.outputs, "result"))

    def name_of(self, buffer: Node) -> str:
        return self.names.get(buffer, "captured" if buffer.kind == "input" else "stored")

    def key(self) -> tuple[Any, ...]:
        """Recordings with equal keys run the same launches."""
        stores = tuple((s.buffer.number, s.view, s.value.number) for s in self.stores)
        outputs = tuple((node.number, view) for node, view in self.outputs.items())
        captured = tuple(
            (x.shape, x.strides, not snapshot_of(x)) for x in self.trace.arrays[len(self.inputs) :]
        )
        return self.trace.graph.key(), stores, outputs, captured

    def _describe(self, returned: Any) -> Any:
        views: dict[Storage, set[View]] = {}
        results: dict[tuple[Storage, View], ArrayResult] = {}

        def collect(leaf: Any) -> None:
            if type(leaf) in (Tracer, Scalar):
                as_operand(self.trace, leaf)
            if type(leaf) is Tracer:
                views.setdefault(leaf._storage, set()).add(leaf._view)

        def describe(leaf: Any) -> Any:
            if type(leaf) is Scalar:
                return ScalarResult(leaf._slot)
            if type(leaf) is not Tracer:
                if _holds_traced_values(leaf, self.trace):
                    raise TraceError(
                        f"jit can't trace returning arrays inside a {type(leaf).__name__}. Return "
                        "them in a tuple, a named tuple, a list or a dict."
                    )
                self.is_repeatable &= is_plain_value(leaf)
                return leaf
            key = (leaf._storage, leaf._view)
            if key not in results:
                results[key] = self._array_result(leaf, is_alone=len(views[leaf._storage]) == 1)
            return results[key]

        map_leaves(collect, returned)
        return map_leaves(describe, returned)

    def _array_result(self, array: Tracer, *, is_alone: bool) -> ArrayResult:
        storage, view = array._storage, array._view
        own = None if view == storage.whole else view
        if storage.input is not None and storage.input.detail < len(self._arguments):
            return ArrayResult(storage.input.number, own, storage.input.detail)
        if storage.input is None and (not is_alone or (own is None and storage.is_in_pieces)):
            buffer = storage.in_memory()
            self.outputs[buffer] = storage.whole
            return ArrayResult(buffer.number, own, None, array._is_scalar)
        layout = (
            view if own is None and storage.input is None else View.dense(view.shape, view.order)
        )
        buffer = self.trace.graph.assembled(storage.dtype, view.size, [])
        self.outputs[buffer] = layout
        self.stores.append(Store(buffer, layout, storage.read(view)))
        return ArrayResult(buffer.number, None, None, array._is_scalar)


def _run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except ValueError as error:
        # NumPy wraps what goes wrong in `plain[0] = traced`.
        if isinstance(error.__cause__, TraceError):
            raise error.__cause__ from None
        raise


def _holds_traced_values(value: Any, trace: Trace) -> bool:
    """Whether an object that `map_leaves` can't rebuild would hand stand-ins to the caller."""
    found = [value]
    for _ in range(_DEEPEST_SEARCH):
        holders = (x for x in found if not (callable(x) or inspect.ismodule(x)))
        found = gc.get_referents(*holders)
        if any(type(x) in (Tracer, Scalar) and x._trace is trace for x in found):
            return True
    return False


def _is_writable(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable


def identifier(name: str, default: str) -> str:
    """A name that a kernel can use."""
    return name if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) else default


def _argument_names(function: Any, args: Any, kwargs: Any) -> tuple[list[str], list[str]]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    positional = code.co_varnames[: code.co_argcount] if code else ()
    arrays: list[str] = []
    scalars: list[str] = []
    for name, value in (*zip([*positional, *[""] * len(args)], args), *kwargs.items()):
        leaves: list[Any] = []
        map_leaves(leaves.append, value)
        arrays += [identifier(name, "array")] * sum(map(is_array, leaves))
        scalars += [identifier(name, "scalar")] * sum(map(is_scalar, leaves))
    return arrays, scalars
