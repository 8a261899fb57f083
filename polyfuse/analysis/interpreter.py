"""A plain Python interpreter of kernels: slow, and independent of the code generator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import LinearSubscript, TemporaryVariable
from polyfuse.analysis.arithmetic import (
    Computation,
    ExpressionCompiler,
    IndexEvaluator,
    Kind,
    computed_in,
    constant,
    dtype_of,
    is_weak,
    promote,
)
from polyfuse.analysis.enumeration import Point, integer_function, run_order
from polyfuse.analysis.sizes import describe, evaluate, evaluate_shape, solve_sizes
from polyfuse.analysis.types.inference import Types, infer_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.analysis.types.marks import at_types
from polyfuse.analysis.types.powers import ExponentArguments
from polyfuse.analysis.unset import unset_reads
from polyfuse.errors import ArgumentError, KernelError, unknown_name
from polyfuse.frontend.array_layouts import separate_parts, unpack, with_shifted_arrays
from polyfuse.ir import regions
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr, Index, free_names, indices, name_of, walk
from polyfuse.ir.functions import ARITIES, CONSTANTS
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest, index_names
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import OutputOf, TypedLike
from polyfuse.ir.variables import declared_dtype
from polyfuse.loopy_io.from_loopy import as_kernel

Array = np.ndarray[Any, Any]
Functions = Mapping[str, Callable[..., Any]]
_PYTHON_NUMBERS = (bool, int, float, complex)


def interpret(
    kernel: Any, /, *, functions: Functions | None = None, **arguments: Any
) -> dict[str, Array]:
    """Run a kernel one statement instance at a time, and return its outputs by name.

    The arguments are left as they are. An output that is not given starts as zeros. `functions`
    has a Python version of each function that only the device knows.

    >>> import polyfuse as pf
    >>> interpret(pf.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + 1"), a=np.zeros(4, int))
    {'a': array([0, 1, 2, 3])}
    """
    return Interpreter(as_kernel(kernel), arguments, functions).run()


def can_interpret(nest: Nest) -> bool:
    """False if the kernel calls a function that only the device knows."""
    calls = (node for node in walk(nest.expressions) if isinstance(node, p.Call))
    return all(name_of(node) in ARITIES for node in calls)


class Interpreter:
    """One run of a kernel, or of what `lowered` makes of its nest at the arguments' types."""

    def __init__(
        self,
        kernel: Kernel,
        arguments: Mapping[str, Any],
        functions: Functions | None = None,
        lowered: Callable[[Nest, Types], Nest] = at_types,
    ) -> None:
        self._nest = nest = kernel.nest
        self._functions = functions or {}
        unpack(separate_parts(kernel.entry), arguments := dict(arguments))
        self._require_known(arguments)
        arrays = {n: np.asarray(value) for n, value in arguments.items() if n in nest.arrays}
        scalars = {n: value for n, value in arguments.items() if n not in nest.arrays}
        scalars |= ExponentArguments(nest).as_floats(scalars)
        self._sizes = solve_sizes(nest, {n: a.shape for n, a in arrays.items()}, scalars)
        assumed = regions.to_condition(nest.assumptions)
        if not evaluate(assumed, self._sizes):
            raise ArgumentError(f"The assumption {show(assumed)} fails at {describe(self._sizes)}.")
        given: dict[str, Any] = {name: array.dtype for name, array in arrays.items()}
        for name, value in scalars.items():
            given[name] = type(value) if type(value) in _PYTHON_NUMBERS else np.asarray(value).dtype
        offsets = {n: a.offset for n, a in nest.arrays.items() if evaluate(a.offset, self._sizes)}
        kernel = with_loopy_arithmetic(with_shifted_arrays(kernel, offsets), given)
        self._types = types = infer_types(kernel.nest, given)
        self._nest = nest = lowered(kernel.nest, types)
        if nest.temporaries.keys() != kernel.nest.temporaries.keys():
            self._types = infer_types(nest, given, settled=types)
        self._point: Point = dict(self._sizes)
        self._kinds: dict[str, Kind] = dict.fromkeys(index_names(nest), Index)
        self._scalars: dict[str, Any] = {}
        self._arrays: dict[str, Array] = {}
        self._cells: dict[str, dict[tuple[int, ...], Any]] = {}
        for arg in nest.kernel.args:
            if arg.name in nest.arrays:
                self._add_array(arg, arrays.get(arg.name))
            elif arg.name not in self._kinds:
                self._add_scalar(arg, scalars.get(arg.name, self._sizes.get(arg.name)))
        self._add_temporaries()

    def run(self) -> dict[str, Array]:
        statements = [s for s in self._nest.statements if s.target is not None]
        actions = {statement: self._action(statement) for statement in statements}
        bounds = {
            (name, statement): self._load(statement, p.Variable(name)).compute
            for statement in statements
            for name in self._nest.bound_variables(statement)
        }
        with np.errstate(all="ignore"):
            for statement in run_order(self._nest, self._point, lambda *use: int(bounds[use]())):
                actions[statement]()
        return {name: self._arrays[name] for name in self._nest.outputs}

    def _require_known(self, arguments: Mapping[str, Any]) -> None:
        nest = self._nest
        names = [arg.name for arg in nest.kernel.args]
        for name in sorted(arguments.keys() - set(names)):
            raise ArgumentError(unknown_name("argument", name, names))
        needed = nest.read.intersection(names) - nest.written - nest.sizes
        for name in sorted(needed - arguments.keys()):
            raise ArgumentError(f"The argument {name!r} is missing.")

    def _add_array(self, variable: Any, given: Array | None) -> None:
        name = variable.name
        if given is None and name not in self._nest.written:
            return
        dtype = self._types.storage(name)
        if given is None:
            self._arrays[name] = np.zeros(evaluate_shape(variable.shape, self._sizes), dtype)
        elif given.dtype.newbyteorder("=") != dtype and name not in self._nest.temporaries:
            raise ArgumentError(f"{name!r} is declared as {dtype}, but the array is {given.dtype}.")
        else:
            self._arrays[name] = given.astype(dtype)
        self._kinds[name] = computed_in(dtype)

    def _add_scalar(self, arg: Any, value: Any) -> None:
        if value is not None:
            if declared_dtype(arg) is not None or type(value) not in _PYTHON_NUMBERS:
                dtype = self._types.storage(arg.name)
                value = np.asarray(value).astype(dtype).astype(computed_in(dtype))[()]
            self._scalars[arg.name], self._kinds[arg.name] = value, constant(value).kind

    def _add_temporaries(self) -> None:
        """A temporary stays weak until it is seen to get a value that is not."""
        undecided = []
        for name, variable in self._nest.temporaries.items():
            if variable.initializer is not None:
                self._add_array(variable, variable.initializer)
                continue
            self._cells[name], self._kinds[name] = {}, None
            if declared_dtype(variable) is None and not variable.tags_of_type(OutputOf):
                undecided.append(name)
            else:
                self._kinds[name] = computed_in(self._types.storage(name))
        changed = True
        while changed:
            changed = False
            for name in (name for name in undecided if is_weak(self._kinds[name])):
                kind = self._stored_kind(name)
                changed |= kind is not self._kinds[name]
                self._kinds[name] = kind

    def _stored_kind(self, name: str) -> Kind:
        tags = self._nest.temporaries[name].tags
        kinds = [self._kinds.get(tag.name) for tag in tags if isinstance(tag, TypedLike)]
        kinds += [self._evaluator(s)(s.value).kind for s in self._nest.writers(name)]
        kind = promote([self._kinds[name], *kinds])
        return kind if is_weak(kind) else computed_in(self._types.storage(name))

    def _evaluator(
        self, statement: Statement, own: type[ExpressionCompiler] = ExpressionCompiler
    ) -> ExpressionCompiler:
        return own(lambda node: self._load(statement, node), self._functions, self._result)

    def _result(self, call: Expr) -> Kind:
        type_ = None if name_of(call) in ARITIES else self._types.of(call)
        return None if type_ is None or type_.weak else type_.dtype

    def _action(self, statement: Statement) -> Callable[[], None]:
        evaluator, name = self._evaluator(statement), name_of(statement.target)
        memory: Any = self._arrays[name] if name in self._arrays else self._cells[name]
        locate = self._locator(statement, statement.target)
        guards = [evaluator(guard).compute for guard in statement.guards]
        value, kind = evaluator(statement.value), self._kinds[name]
        if is_half(stored := self._types.storage(name)):
            value = Computation(value.to(stored), stored)
        compute = value.to(kind)

        def act() -> None:
            if all(guard() for guard in guards):
                memory[locate()] = compute()

        return act

    @cached_property
    def _unset_error(self) -> str | None:
        """Why a call would refuse to read an unset element. Else such an element is zero."""
        reads = (read for read in unset_reads(self._nest) if evaluate(read.condition, self._sizes))
        return next((read.message(self._sizes) for read in reads), None)

    def _load(self, statement: Statement, node: Expr) -> Computation:
        name = name_of(node)
        if name in self._arrays:
            array, locate = self._arrays[name], self._locator(statement, node)
            stored = Computation(lambda: array[locate()], array.dtype)
            return Computation(stored.to(self._kinds[name]), self._kinds[name])
        if name in self._cells:
            cells, locate = self._cells[name], self._locator(statement, node)

            def read() -> Any:
                if (key := locate()) in cells:
                    return cells[key]
                if self._unset_error:
                    raise KernelError(f"{self._unset_error}.")
                return constant(False).to(self._kinds[name])()

            return Computation(read, self._kinds[name])
        if name in self._kinds and name not in self._scalars:
            point = self._point
            return Computation(lambda: point[name], Index)
        if name not in self._scalars and name not in CONSTANTS:
            raise KernelError(unknown_name("variable", name, self._kinds))
        return constant(self._scalars.get(name, CONSTANTS.get(name)))

    def _shape(self, name: str) -> tuple[int, ...] | None:
        if name in self._arrays:
            return self._arrays[name].shape
        shape = self._nest.temporaries[name].shape
        is_fixed = isinstance(shape, tuple) and free_names(shape) <= self._sizes.keys()
        return evaluate_shape(shape, self._sizes) if is_fixed else None

    def _locator(self, statement: Statement, node: Expr) -> Callable[[], tuple[int, ...]]:
        """A function that gives the element's checked index, after that of its private copy."""
        name, point = name_of(node), self._point
        variable, shape = self._nest.arrays[name], self._shape(name)
        copy = integer_function(self._nest.private_index(name, statement))
        if not indices(node):
            return lambda: copy(point)
        evaluator = self._evaluator(statement, IndexEvaluator)
        subscripts = [evaluator(index) for index in indices(node)]
        if any(dtype_of(subscript.kind).kind in "fc" for subscript in subscripts):
            raise KernelError(f"`{show(node)}` has an index that is not an integer.")
        computes = [subscript.compute for subscript in subscripts]
        is_flat = isinstance(node, LinearSubscript) and shape is not None
        extents = (int(np.prod(shape or ())),) if is_flat else shape
        order: Any = "F" if getattr(variable, "order", None) in ("F", "f") else "C"

        def locate() -> tuple[int, ...]:
            index = tuple([int(compute()) for compute in computes])
            for value, extent in zip(index, extents or ()):
                if not 0 <= value < extent:
                    is_argument = not isinstance(variable, TemporaryVariable)
                    raise (ArgumentError if is_argument else KernelError)(
                        f"`{show(node)}` is out of bounds{self._at(statement)}: the index is "
                        f"{list(index)}, and {name!r} has shape {shape}."
                    )
            if is_flat:
                index = tuple(map(int, np.unravel_index(index[0], shape or (), order)))
            return copy(point) + index

        return locate

    def _at(self, statement: Statement) -> str:
        where = ", ".join(f"{iname}={self._point.get(iname)}" for iname in statement.loops)
        return f" at {where}" if where else ""
