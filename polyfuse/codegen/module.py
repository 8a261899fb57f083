"""A module: the device functions of one kernel, and what they share while they are written."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import auto
from polyfuse.analysis.bounds import Bounds
from polyfuse.analysis.index_inputs import bound_inputs
from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.powers import is_signed_power
from polyfuse.analysis.types.promotion import Type
from polyfuse.codegen.arithmetic import Arithmetic
from polyfuse.codegen.calls import Calls
from polyfuse.codegen.interface import Signature
from polyfuse.codegen.library.helpers import Helpers
from polyfuse.codegen.loop_sums import is_loop_sum
from polyfuse.codegen.memory import DeclaredArray, Memory
from polyfuse.codegen.names import Identifiers
from polyfuse.codegen.targets.renderer import Renderer
from polyfuse.codegen.values import INT, LONG
from polyfuse.codegen.vector.alignment import Alignment
from polyfuse.errors import KernelError
from polyfuse.ir import tags
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr, multiply, name_of, walk
from polyfuse.ir.fp_contract import has_fp_contract
from polyfuse.ir.statements import Statement
from polyfuse.lowering.lowered import LoweredNest
from polyfuse.target import Target


def stride_name(array: str, axis: int) -> str:
    """What index expressions call a stride that is passed at run time. No variable is so named."""
    return f"{array}.stride{axis}"


def c_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(multiply(*shape[axis + 1 :]) for axis in range(len(shape)))


class Module:
    def __init__(
        self,
        lowered: LoweredNest,
        types: Types,
        signature: Signature,
        target: Target,
        renderer: Renderer,
        number: int = 0,
    ) -> None:
        """`number` tells the kernels of one source apart."""
        self.lowered, self.nest, self.types = lowered, lowered.nest, types
        self.signature, self.target, self.renderer = signature, target, renderer
        self.index_dtype = LONG if signature.wide_indices else INT
        self.helpers = Helpers(
            on_cpu=target.kind == "cpu",
            renderer=renderer,
            contracts=has_fp_contract(self.nest.kernel),
        )
        self.ops = Arithmetic(self.helpers, target.has_float64)
        self.calls = Calls(self.ops, types)
        self.memory = Memory(self.ops)
        self.bounds = Bounds(self.nest)
        parts = self.nest.expressions
        called = {name_of(node) for node in walk(parts) if isinstance(node, p.Call)}
        called |= {getattr(f, "name_in_target", None) or "" for f in types.callables.values()}
        tables = (name for name, storage in lowered.storage.items() if storage.space == "constant")
        self.names = Identifiers(
            {*types.variables, *self.nest.arrays}, called, tables, f"_table{number or ''}"
        )
        self.checks: dict[str, int] = {}
        """The number of each run-time check, by its message."""
        self.has_signed_powers = any(map(is_signed_power, walk(parts)))
        self.checks_exponents = False
        self.notes: dict[str, None] = {}
        self.used: set[str] = set()
        """The names that the function being written has used so far."""
        self.alignment = Alignment()
        self._arrays: dict[str, DeclaredArray] = {}
        self._loop_sums: dict[str, bool] = {}

    @cached_property
    def may_leave_early(self) -> bool:
        """Whether a failed check may end its group's work.

        Nothing may wait for a group that has left, nor loop up to a bound that it didn't set.
        """
        storage, has_items = self.lowered.storage, any(map(tags.is_local, self.nest.tags.values()))
        shared = (storage[x].space != "private" for x in bound_inputs(self.nest) if x in storage)
        return self.target.kind == "cpu" and not has_items and not any(shared)

    def allows_dry_run(self) -> bool:
        """Whether the run-time checks are sure to come out the same if no argument is written."""
        return not self.checks or (not self.checks_exponents and self.bounds.allows_dry_run())

    def is_loop_sum(self, statement: Statement) -> bool:
        """The answer for the nest's own statement, of which the writer may hold a changed copy."""
        if statement.id not in self._loop_sums:
            own = (each for each in self.nest.statements if each.id == statement.id)
            self._loop_sums[statement.id] = any(is_loop_sum(self.nest, each) for each in own)
        return self._loop_sums[statement.id]

    def array(self, name: str) -> DeclaredArray:
        self.used.add(name)
        if name not in self._arrays:
            self._arrays[name] = self._describe(name)
        return self._arrays[name]

    def _describe(self, name: str) -> DeclaredArray:
        type_, dtype = self.types.variables[name], self.types.storage(name)
        if not is_half(dtype):
            dtype = self.ops.computed_in(Type(dtype, type_.weak))
        if name in self.nest.temporaries:
            storage = self.lowered.storage[name]
            layout = (storage.space, storage.shape, c_strides(storage.shape))
            return DeclaredArray(
                self.names[name], type_, dtype, *layout, lane_loop=storage.lane_loop
            )
        argument = self.nest.arrays[name]
        shape = argument.shape if isinstance(argument.shape, tuple) else ()
        strides = self._strides(argument, shape)
        return DeclaredArray(
            self.names[name], type_, dtype, "global", shape, strides, is_argument=True
        )

    def _strides(self, argument: Any, shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
        layout = self.signature.layouts.get(argument.name)
        if layout is not None:
            return layout.strides or tuple(
                1 if axis == layout.unit_axis else p.Variable(stride_name(argument.name, axis))
                for axis in range(len(shape))
            )
        if not argument.dim_tags:
            return c_strides(shape)
        for tag in argument.dim_tags:
            if getattr(tag, "stride", auto) is auto:
                raise KernelError(
                    f"An axis of {argument.name!r} is tagged {tag}, and polyfuse needs plain "
                    "strides. Remove the tag: `vec` loops work on ordinary arrays."
                )
        return tuple(tag.stride for tag in argument.dim_tags)
