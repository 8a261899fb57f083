"""Running a function on tracers, and working out what its kernels must store."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from inspect import currentframe
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import TraceError
from polyfuse.program.constants import constant, snapshot_of
from polyfuse.runtime.tensors import is_tensor, tracks_gradient
from polyfuse.tracing.arrays import Tracer, as_operand
from polyfuse.tracing.calls import CallArguments, is_scalar
from polyfuse.tracing.dynamic import DynamicSizes
from polyfuse.tracing.graph import InputNode, Node, Store
from polyfuse.tracing.ops import creation
from polyfuse.tracing.origins import identifier
from polyfuse.tracing.scalars import Scalar
from polyfuse.tracing.state.bytecode import breakpoints
from polyfuse.tracing.state.effects import State, Templates
from polyfuse.tracing.state.guards import Guards, Register
from polyfuse.tracing.state.purity import Purity
from polyfuse.tracing.tensors import TensorTracer
from polyfuse.tracing.trace import ACTIVE, NeedsPython, Trace, TracedStorage, line_of
from polyfuse.tracing.views import View


class ArrayResult(NamedTuple):
    buffer: int
    """The number of its node."""
    view: View | None
    """None for the buffer's own array."""
    argument: int | None = None
    is_scalar: bool = False
    is_tensor: bool = False
    lacks_gradient: bool = False
    """PyTorch would have given it one."""


class Recording:
    """One run of a function. It leaves the state that the function reaches as it was.

    `same_as` has, for each array, the first that has the same elements.
    """

    def __init__(
        self,
        guards: Guards,
        call: CallArguments,
        same_as: Sequence[int],
        dynamic: DynamicSizes | None = None,
    ) -> None:
        sizes, views = (dynamic.sizes, dynamic.views) if dynamic else ({}, {})
        self._guards, self._values = guards, call.registers
        values, self._tracks_gradient = call.registers, any(map(tracks_gradient, call.given))
        self.trace = trace = Trace(dynamic.arguments if dynamic else call.scalars, as_operand)
        self.names: dict[Any, str] = {}
        self.outputs: dict[Node, View] = {}
        """The buffers that become new arrays, and their layouts."""
        self.stores: list[Store] = []
        storages = [trace.input(array, views.get(n)) for n, array in enumerate(call.arrays)]
        self.views = views
        """Of the arrays whose shapes are symbolic."""
        self.inputs = [storage.input for storage in storages]
        self._leaves: dict[Register, Any] = {}
        for slot, leaf in enumerate(x for x in guards.leaves if is_scalar(values[x.number])):
            self._leaves[leaf] = Scalar(trace, slot, sizes.get(slot))
            self.names[slot] = _name(leaf, "scalar")
        self.arrays = [leaf for leaf in guards.leaves if leaf not in self._leaves]
        for n, leaf in enumerate(self.arrays):
            storage = storages[same_as[n]]
            tracer: Any = Tracer(storage, storage.whole, is_writable=_is_writable(call.arrays[n]))
            tracer = TensorTracer(tracer) if is_tensor(call.given[n]) else tracer
            twin = self.arrays[call.twins[n]] if call.twins else leaf
            self._leaves[leaf] = self._leaves.get(twin, tracer)
            self.names[self.inputs[n]] = _name(leaf, "array")
        if dynamic:
            own = creation.stand_ins(trace)
            self._leaves |= {
                x: own[id(y)] for x, y in zip(guards.registers, values) if id(y) in own
            }

    def run(self) -> None:
        """The caller holds `LOCK`."""
        trace = self.trace
        state = State(self._guards, self._values, self._leaves, trace)
        templates = Templates(trace, state.registers)
        ACTIVE.append(trace)
        try:
            trace.graph.origins.top = currentframe()
            with state.substituted():
                returned = self._call(*map(state.seen, self._guards.registers[:3]))
            changes: list[Any] = [(0, partial(_check, f), None, held()) for f, held in trace.checks]
            self.effects = [templates.effect(*change) for change in changes + state.changes]
            self.result = templates.of(returned)
            self.results = self._array_results(templates.arrays)
        finally:
            ACTIVE.pop()
            trace.graph.origins.top = None
            trace.is_finished = True
        self.is_one_array = not self.effects and any(x is returned for x in templates.arrays)
        for storage in trace.written.values():
            self.stores += storage.finish_argument()
        self.names.update(dict.fromkeys(self.outputs, "result"))
        if not trace.varies:
            # Later calls use these very arrays, so they are worth packing.
            trace.arrays[len(self.inputs) :] = map(constant, trace.arrays[len(self.inputs) :])

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        trace = self.trace
        if None in self._guards.unguarded:
            self._reach(None, None)
        try:
            with breakpoints(self._guards.places, self._reach):
                returned = function(*args, **kwargs)
        except Exception as error:
            # NumPy wraps what goes wrong in `plain[0] = traced`.
            is_wrapped = isinstance(error, ValueError) and isinstance(error.__cause__, TraceError)
            if cause := trace.stopped_by or (is_wrapped and error.__cause__):
                raise cause from None
            raise
        if trace.stopped_by or trace.refusal:
            raise trace.stopped_by or NeedsPython(trace.refusal)
        if trace.written and self._tracks_gradient:
            raise NeedsPython("it writes an argument while autograd records. Use torch.no_grad().")
        return returned

    def _reach(self, name: str | None, frame: FrameType | None) -> None:
        """The function is about to use what no guard can watch."""
        purity, what = self._guards.unguarded[name]
        where = line_of(frame)
        if purity is not Purity.VOLATILE:
            raise self.trace.stop(NeedsPython(f"{where}it uses {what}"))
        self.trace.differs(f"{where}it uses {what}")

    def name_of(self, buffer: Node) -> str:
        return self.names.get(buffer, "captured" if isinstance(buffer, InputNode) else "stored")

    def key(self) -> tuple[Any, ...]:
        """Recordings with equal keys run the same launches."""
        stores = tuple((s.buffer.number, s.view, s.value.number) for s in self.stores)
        outputs = tuple((node.number, view) for node, view in self.outputs.items())
        captured = tuple(
            (x.shape, x.strides, not snapshot_of(x)) for x in self.trace.arrays[len(self.inputs) :]
        )
        return self.trace.graph.key(), stores, outputs, captured

    def _array_results(self, tracers: Sequence[Any]) -> list[ArrayResult]:
        arrays = [as_operand(self.trace, tracer) for tracer in tracers]
        views: dict[TracedStorage, dict[View, Tracer]] = {}
        for array in arrays:
            views.setdefault(array._storage, {})[array._view] = array
        results = {
            (storage, view): self._array_result(array, is_alone=len(own) == 1)
            for storage, own in views.items()
            for view, array in own.items()
        }
        return [
            results[array._storage, array._view]._replace(
                is_tensor=type(tracer) is TensorTracer, lacks_gradient=self._tracks_gradient
            )
            for tracer, array in zip(tracers, arrays)
        ]

    def _array_result(self, array: Tracer, *, is_alone: bool) -> ArrayResult:
        storage, view = array._storage, array._view
        own = None if view == storage.whole else view
        if storage.input is not None and storage.input.position < len(self.inputs):
            return ArrayResult(storage.input.number, own, storage.input.position)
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


def _check(check: Any, _owner: Any, _key: Any, arrays: Sequence[Any]) -> None:
    """A check in the form of an effect."""
    check(*arrays)


def _is_writable(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable


def _name(leaf: Register, default: str) -> str:
    return default if leaf.label.partition("[")[0] == "args" else identifier(leaf.stem, default)
