"""What a segment reads from Python, and the guards that let another call use the same code.

Each value that is fetched has a register, and lines of Python that fetch and check it.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.buffers import Input, dense_strides
from polyfuse.imperative.ir.expressions import INDEX, LARGEST_SIZE, Expr, Var, fits
from polyfuse.imperative.values.builder import Builder, Unsupported, stem_of
from polyfuse.imperative.values.symbolic import Array, Number, supported
from polyfuse.ir.dtypes import DType
from polyfuse.program.constants import Constant, extremes_of, is_constant
from polyfuse.runtime.layouts import overlaps_itself
from polyfuse.tracing.calls import is_scalar
from polyfuse.tracing.state import purity, pytrees
from polyfuse.tracing.state.guards import GuardWriter, History, Register
from polyfuse.tracing.state.purity import Purity
from polyfuse.tracing.state.pytrees import MISSING

_C_ORDER, _F_ORDER, _ALIGNED, _WRITEABLE = 0x1, 0x2, 0x100, 0x400
_USUAL_SIZE = 1 << 31
_LONGEST_FIXED_AXIS = 4
_MOST_ITEMS = 256
_FEW_ELEMENTS = 1024


@dataclass(eq=False)
class GuardedObject:
    """An object that Python made. Each use of it is guarded."""

    value: Any
    register: Register


@dataclass(eq=False)
class Leaf:
    """An array or a number that is passed to the native code."""

    register: Register
    example: Any
    variable: Var | None = None
    buffer: Input | None = None
    extents: list[Expr] = field(default_factory=list)
    strides: list[Expr] = field(default_factory=list)
    """Empty if it is contiguous."""


def _is_regular(array: Any) -> bool:
    return not any(stride % array.itemsize for stride in array.strides)


class Inputs(GuardWriter):
    def __init__(self, build: Builder, cells: Any, function: Any, history: History) -> None:
        super().__init__()
        self._build, self._history = build, history
        self._fetched: dict[str, Any] = {}
        self._objects: dict[int, GuardedObject] = {}
        self._appends: dict[GuardedObject, bool] = {}
        self.leaves: list[Leaf] = []
        self.originals: dict[int, Register] = {}
        """By the id of the arrays and tuples that stand for objects of Python's."""
        self.has_effects = False
        self.generators: dict[int, None] = {}
        """The registers of those that it draws random numbers from."""
        self._cells = cells
        self.function = self.fetch("function", function, "", is_passed=False)

    def local(self, position: int, name: str) -> Any:
        """MISSING if it is not bound."""
        try:
            value = self._cells[position].cell_contents
        except ValueError:
            source = f"read_slot(args[{position}], {self.constant(pytrees.CELL)})"
            return self.fetch(source, MISSING, name)
        return self.fetch(f"args[{position}].cell_contents", value, name)

    def fetch(self, source: str, value: Any, label: str, *, is_passed: bool = True) -> Any:
        """What the segment sees in place of `value`. `source` has none of the user's text."""
        if source not in self._fetched:
            register = self.new_register(source, label, is_passed)
            self._fetched[source] = self._stand_in(register, value)
        return self._fetched[source]

    def _stand_in(self, register: Register, value: Any) -> Any:
        kind = type(value)
        if is_scalar(value) and (register.is_passed or self._history.varies(register.label, value)):
            self.require_type(register, kind)
            return self._number(register, value)
        if value is MISSING or _is_fixed(value):
            self.require_identity(register, value)
            return value
        if kind is not tuple and purity.is_immutable(value):
            self.require_value(register, value)
            return value
        if known := self._objects.get(id(value)):
            self.require(f"{register} is {known.register}")
            return known
        self.require_type(register, kind)
        if kind in (np.ndarray, Constant, np.memmap):
            made: Any = self._array(register, value)
        elif kind is tuple and len(value) <= _MOST_ITEMS:
            made = tuple(self.items(GuardedObject(value, register)))
        else:
            return self._objects.setdefault(id(value), GuardedObject(value, register))
        self.originals[id(made)] = register
        return made

    def _integer(self, name: str, example: int, low: int, widest: int) -> Var:
        """Most are small, and arithmetic on those can't overflow."""
        is_usual = abs(example) < _USUAL_SIZE and self._build.prover.may_guard
        bound = _USUAL_SIZE if is_usual else widest
        variable = self._build.variable(name, INDEX, (low * bound, bound - 1))
        variable.example = example
        return variable

    def _number(self, register: Register, value: Any) -> Number:
        name, dtype = register.stem, supported(type(value))
        if type(value) is int and not fits((value, value), INDEX):
            self.require(f"not -1 << 63 <= {register} < 1 << 63")
            raise Unsupported(f"{register.label} has more than 64 bits")
        if dtype == INDEX:
            variable = self._integer(name, int(value), -1, 1 << 63)
        else:
            variable = self._build.variable(name, dtype)
            variable.example = int(value) if dtype.kind in "iu" else None
        self.leaves.append(Leaf(register, value, variable))
        return Number(variable, type(value))

    def _array(self, register: Register, array: Any) -> Array:
        flags, name = array.flags.num, register.stem
        order = _C_ORDER if flags & _C_ORDER else _F_ORDER if flags & _F_ORDER else 0
        mask = (order or _C_ORDER | _F_ORDER) | _ALIGNED | _WRITEABLE
        self.require(f"{register}.dtype == {self.constant(array.dtype)}")
        self.require(f"{register}.ndim == {array.ndim}")
        self.require(f"{register}.flags.num & {mask} == {flags & mask}")
        dtype = supported(array.dtype)
        if not flags & _ALIGNED or not (order or self._test(_is_regular, register, array)):
            raise Unsupported(f"{register.label} is not aligned")
        is_writable = bool(flags & _WRITEABLE)
        is_writable &= bool(order) or not self._test(overlaps_itself, register, array)
        leaf = Leaf(register, array)
        self.leaves.append(leaf)
        leaf.extents = [self._extent(leaf, name, axis) for axis in range(array.ndim)]
        step = -1 if order == _F_ORDER else 1
        shape = tuple(leaf.extents[::step])
        if not order:
            leaf.strides = [self._stride(leaf, name, axis, dtype) for axis in range(array.ndim)]
        strides = tuple(leaf.strides) or dense_strides(shape)
        leaf.buffer = Input(stem_of(name), next(self._build.numbers), dtype, shape, strides)
        if type(array) is Constant and is_constant(array):
            leaf.buffer.extremes = partial(self._extremes, leaf)
        result = Array(
            leaf.buffer, tuple(leaf.extents), lambda at: at[::step], is_writable=is_writable
        )
        result.scope = -1
        return result

    def _extremes(self, leaf: Leaf) -> tuple[Expr, Expr]:
        source = f"{self.constant(extremes_of)}({leaf.register})"
        least, most = self.fetch(source, extremes_of(leaf.example), "extremes")
        return least.expr, most.expr

    def _test(self, predicate: Callable[[Any], bool], register: Register, value: Any) -> bool:
        self.require(f"{self.constant(predicate)}({register}) == {predicate(value)}")
        return predicate(value)

    def _extent(self, leaf: Leaf, name: str, axis: int) -> Expr:
        """A short axis of an array with several is compiled in, until it changes."""
        extent, rank = leaf.example.shape[axis], leaf.example.ndim
        is_short = 0 < extent <= _LONGEST_FIXED_AXIS and rank > 1 and self._build.prover.may_guard
        if is_short and not self._history.varies(f"{leaf.register.label}.shape[{axis}]", extent):
            return int(extent)
        return self._integer(f"{name}_shape{axis}", extent, 0, LARGEST_SIZE)

    def _stride(self, leaf: Leaf, name: str, axis: int, dtype: DType) -> Expr:
        stride = leaf.example.strides[axis] // dtype.itemsize
        if stride == 1 and self._build.prover.may_guard:
            return 1
        return self._integer(f"{name}_stride{axis}", stride, -1, LARGEST_SIZE)

    def note_use(self, container: GuardedObject, *, appends: bool) -> None:
        """A list grows only when the segment ends, so the segment mustn't look into it."""
        if self._appends.setdefault(container, appends) != appends:
            raise Unsupported("it both appends to a list and looks into it")
        self.has_effects |= appends

    def length(self, container: GuardedObject) -> int:
        if type(container.value) not in (list, dict) and not pytrees.is_tuple(container.value):
            raise Unsupported(f"it looks into a {type(container.value).__name__}")
        self.note_use(container, appends=False)
        self.require(f"len({container.register}) == {len(container.value)}")
        return len(container.value)

    def keys(self, container: GuardedObject) -> list[Any]:
        if len(container.value) > _MOST_ITEMS:
            self.require(f"len({container.register}) > {_MOST_ITEMS}")
            raise Unsupported(f"it goes through a long {type(container.value).__name__}")
        if type(container.value) is not dict:
            return list(range(self.length(container)))
        keys = tuple(container.value)
        if not purity.is_immutable(keys):
            raise Unsupported("it goes through a dict whose keys may change")
        self.require(f"is_same((*{container.register},), {self.constant(keys)})")
        return list(keys)

    def items(self, container: GuardedObject) -> list[Any]:
        return [self.item(container, key) for key in self.keys(container)]

    def item(self, container: GuardedObject, key: Any) -> Any:
        register, value = container.register, container.value
        if type(value) is dict and key not in value:
            self.require(f"{self.constant(key)} not in {register}")
            return MISSING
        text = repr(key) if type(key) is int else self.constant(key)
        label = f"{register.label}[{key!r}]"
        return self.fetch(f"{register}[{text}]", value[key], label, is_passed=register.is_passed)

    def member(self, owner: GuardedObject, name: str, *, is_passed: bool = True) -> Any:
        """An attribute whose lookup runs no code."""
        source = f"getattr({owner.register}, {self.constant(name)}, MISSING)"
        label, value = f"{owner.register.label}.{name}", getattr(owner.value, name, MISSING)
        return self.fetch(source, value, label, is_passed=is_passed)

    def class_member(self, owner: GuardedObject, name: str) -> Any:
        """The function or the property that an object's class has under this name, if any."""
        kind, text = type(owner.value), self.constant(name)
        found = inspect.getattr_static(kind, name, None)
        if not isinstance(found, types.FunctionType | property | staticmethod):
            return None
        if not isinstance(found, property) and name in getattr(owner.value, "__dict__", ()):
            return None
        if hasattr(owner.value, "__dict__"):
            self.require(f"{text} not in {owner.register}.__dict__")
        source = f"getattr({self.constant(kind)}, {text})"
        if isinstance(found, property):
            return property(self.fetch(f"{source}.fget", found.fget, name))
        function = self.fetch(source, getattr(kind, name), name, is_passed=False)
        return staticmethod(function) if isinstance(found, staticmethod) else function

    def global_name(self, function: GuardedObject, name: str) -> Any:
        text, register = self.constant(name), function.register
        if name not in function.value.__globals__:
            self.require(f"{text} not in {register}.__globals__")
            return function.value.__builtins__.get(name, MISSING)
        value = function.value.__globals__[name]
        return self.fetch(f"{register}.__globals__[{text}]", value, name, is_passed=False)

    def shared_cell(self, function: GuardedObject, name: str) -> int | None:
        """The position among the segment's own variables of one that a closure has too."""
        position = function.value.__code__.co_freevars.index(name)
        cell, source = (
            function.value.__closure__[position],
            f"{function.register}.__closure__[{position}]",
        )
        own = next((n for n, each in enumerate(self._cells) if each is cell), None)
        self.require(
            f"id({source}) not in map(id, args)" if own is None else f"{source} is args[{own}]"
        )
        return own

    def free_name(self, function: GuardedObject, name: str) -> Any:
        position = function.value.__code__.co_freevars.index(name)
        source = f"{function.register}.__closure__[{position}].cell_contents"
        value = function.value.__closure__[position].cell_contents
        return self.fetch(source, value, name, is_passed=False)

    def unique_label(self, owner: GuardedObject) -> str:
        label = owner.register.label
        namesakes = [each for each in self._objects.values() if each.register.label == label]
        return label + "'" * namesakes.index(owner) if owner in namesakes else label

    def guard_code(self, function: GuardedObject) -> None:
        self.require(f"{function.register}.__code__ is {self.constant(function.value.__code__)}")

    def limit_sizes(self) -> None:
        for leaf in (each for each in self.leaves if each.buffer):
            self.require(f"{leaf.register}.size <= {max(4 * leaf.example.size, _FEW_ELEMENTS)}")

    def check(self) -> Callable[..., Any]:
        """From the function and its cells to the values of the leaves and of all registers."""
        if self.has_effects:
            self.require_distinct([each.register for each in self._objects.values()])
        return self.compile([leaf.register for leaf in self.leaves])


def _is_fixed(value: Any) -> bool:
    """A library's module, class or function, which is known by its identity."""
    if isinstance(value, types.ModuleType):
        return purity.purity_of_module(value.__name__) is not Purity.USER
    if isinstance(value, types.FunctionType | type | types.BuiltinFunctionType):
        is_method = not isinstance(getattr(value, "__self__", None), types.ModuleType | None)
        return not is_method and purity.purity_of(value) is not Purity.USER
    return value is None or (type(value).__module__.startswith("numpy") and callable(value))
