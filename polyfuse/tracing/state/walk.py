"""The walk over all that a call can reach, which writes its guards.

It starts at the function and its arguments, and follows the names that the code uses.
"""

from __future__ import annotations

import enum
import sys
import types
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from polyfuse.program.constants import Constant, snapshot_of
from polyfuse.tracing.calls import is_array, is_scalar, is_usable
from polyfuse.tracing.state import bytecode, purity, pytrees
from polyfuse.tracing.state.guards import Guards, GuardWriter, History, Register, names_leading_to
from polyfuse.tracing.state.purity import Purity
from polyfuse.tracing.state.pytrees import MISSING

_MOST_ITEMS = 4096
_MOST_REGISTERS = 20_000
_DEFAULTS = [vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")]
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_DESCRIPTORS = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    cached_property: ("func",),
}


@dataclass
class _Namespace:
    register: Register
    source: str
    members: Any
    has_attributes: bool = False
    """Any attribute name in the code may be looked up in it. Else only `wanted` is."""
    is_library: bool = False
    wanted: set[str] = field(default_factory=set)
    done: set[str] = field(default_factory=set)


def make_guards(
    function: Any, args: Any, kwargs: Any, history: History
) -> tuple[Guards, list[Any], list[Any]]:
    """The guards, and what their check gives for this call."""
    walk = _Walk(history)
    walk.start(function, args, kwargs)
    return walk.finish(), [walk.values[leaf.number] for leaf in walk.leaves], walk.values


class _Walk(GuardWriter):
    def __init__(self, history: History) -> None:
        super().__init__()
        self.history = history
        self.values: list[Any] = []
        self.leaves: list[Register] = []
        self.logs: list[Register] = []
        self.generators: list[Register] = []
        self.seen: dict[int, Register] = {}
        self.distinct: list[Register] = []
        self.namespaces: dict[int, _Namespace] = {}
        self.lists: list[Register] = []
        self.unguarded: list[tuple[Register, Purity]] = []
        self.codes: list[types.CodeType] = []
        self.attributes: set[str] = set()
        self.stored: set[str] = set()
        self.compares_identity = False

    def start(self, function: Any, args: Any, kwargs: Any) -> None:
        root = self.register("function", function, getattr(function, "__name__", "the function"))
        positional = self.register("args", args, "", is_passed=True)
        named = self.register("kwargs", kwargs, "", is_passed=True)
        code = getattr(function, "__code__", None)
        names = [*(code.co_varnames[: code.co_argcount] if code else ()), *[""] * len(args)]
        self.require(f"len({positional}) == {len(args)}")
        positional.rebuild, named.access = tuple, pytrees.MAPPING
        self.require(f"tuple({named}) == {self.constant(tuple(kwargs))}")
        root.is_global = True
        self.visit(root)
        for n, value in enumerate(args):
            self.item(positional, n, f"{positional}[{n}]", value, names[n] or f"args[{n}]")
        for name, value in kwargs.items():
            self.item(named, name, f"{named}[{self.constant(name)}]", value, name)
        # New code brings new names, and they lead to new code.
        while sum(map(self.look_up, list(self.namespaces.values()))) or self.lists:
            if self.lists:
                self.visit_list(self.lists.pop(0))

    def register(self, source: str, value: Any, label: str, is_passed: bool = False) -> Register:
        self.values.append(value)
        return self.new_register(source, label, is_passed)

    def item(
        self,
        owner: Register,
        key: Any,
        source: str,
        value: Any,
        label: str,
        name: str | None = None,
    ) -> Register:
        """Visit what `owner` holds. Its `access` takes `key`."""
        if known := self.seen.get(id(value)):
            self.require(f"{source} is {known}")
        register = known or self.register(source, value, label, owner.is_passed)
        register.users.append((owner, name))
        if key is not MISSING:
            owner.items[key] = register
        if not known:
            register.is_global = owner.is_global
            self.visit(register, name)
        return register

    def part(self, owner: Register, attribute: str, key: Any = MISSING) -> Register:
        value = getattr(self.values[owner.number], attribute)
        return self.item(owner, key, f"{owner}.{attribute}", value, owner.label)

    def visit(self, register: Register, name: str | None = None) -> None:
        value = self.values[register.number]
        kind = type(value)
        if is_scalar(value) and (
            register.is_passed or name in self.stored or self.history.varies(register.label, value)
        ):
            self.require_type(register, kind)
            self.leaves.append(register)
        elif value is None or value is MISSING:
            self.require(f"{register} is {'None' if value is None else 'MISSING'}")
        elif kind is not tuple and purity.is_immutable(value):
            self.require_value(register, value)
            if isinstance(value, enum.Enum) and purity.purity_of(kind) is Purity.USER:
                self.visit_class_of(register)
                self.namespace(register, "attributes_of({})", vars(value)).has_attributes = True
        else:
            self.require_type(register, kind)
            if len(self.values) > _MOST_REGISTERS and not register.is_passed:
                self.unguarded.append((register, Purity.OPAQUE))
            elif is_array(value):
                self.visit_array(register, value)
            elif not self.visit_container(register, value):
                self.seen[id(value)], register.is_passed = register, False
                self.visit_object(register, value)

    def visit_array(self, register: Register, array: Any) -> None:
        is_captured = not register.is_passed
        if is_captured and not is_usable(array):
            self.unguarded.append((register, Purity.OPAQUE))
            self.require(f"not is_usable({register})")
        elif register.is_global and type(array) in (np.ndarray, Constant) and snapshot_of(array):
            # The function sees it as it is, so what NumPy computes from it is a constant too.
            self.require_identity(register, array)
            layout = self.constant(_layout(array))
            self.require(f"{self.constant(_layout)}({register}) == {layout}")
        else:
            self.leaves.append(register)
            if is_captured:
                self.require(f"is_usable({register})")

    def visit_container(self, register: Register, value: Any) -> bool:
        kind = type(value)
        if pytrees.is_tuple(value):
            register.rebuild = partial(tuple.__new__, kind)
            if kind is not tuple:
                self.visit_class_of(register)
            self.visit_items(register, tuple.__getitem__(value, slice(None)))
            return True
        if kind not in (list, deque, set, *pytrees.DICTS):
            return False
        self.seen[id(value)] = register
        self.distinct.append(register)
        if kind in (list, deque):
            self.lists.append(register)
            return True
        keys = tuple(value)
        if not purity.is_immutable(keys) or self.is_too_long(register, keys):
            self.unguarded.append((register, Purity.OPAQUE))
            return True
        same = self.constant(keys)
        is_text = all(type(key) is str for key in keys)
        test = f"tuple({register}) == {same}" if is_text else f"is_same((*{register},), {same})"
        self.require(test if keys else f"not {register}")
        register.access = pytrees.SEQUENCE if kind is set else pytrees.MAPPING
        for key in keys * (kind is not set):
            source, label = f"{register}[{self.constant(key)}]", f"{register.label}[{key!r}]"
            self.item(register, key, source, value[key], label)
        if kind is defaultdict:
            self.part(register, "default_factory")
        return True

    def is_too_long(self, register: Register, items: Any) -> bool:
        return len(items) > _MOST_ITEMS and not register.is_passed

    def visit_list(self, register: Register) -> None:
        items = self.values[register.number]
        appends = not self.attributes.isdisjoint(["append", "extend"])
        if appends and register.pattern not in self.history.read_lists:
            self.logs.append(register)
            return
        register.access = pytrees.SEQUENCE
        if type(items) is deque:
            self.require(f"{register}.maxlen == {items.maxlen}")
        self.visit_items(register, items)

    def visit_items(self, register: Register, items: Any) -> None:
        if self.is_too_long(register, items):
            register.access = register.rebuild = None
            self.unguarded.append((register, Purity.OPAQUE))
            return
        self.require(f"len({register}) == {len(items)}")
        for n, value in enumerate(items):
            self.item(register, n, f"{register}[{n}]", value, f"{register.label}[{n}]")

    def visit_object(self, register: Register, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self.visit_function(register, value)
        elif isinstance(value, type):
            self.visit_class(register, value)
            self.attributes.update(_CONSTRUCTORS * (purity.purity_of(value) is Purity.USER))
        elif kind is types.ModuleType:
            self.visit_module(register, value)
        elif purity.is_generator(value):
            self.generators.append(register)
            self.unguarded.append((register, Purity.VOLATILE))
        elif kind is types.MethodType:
            register.rebuild = lambda parts: types.MethodType(*parts)
            for name in ("__func__", "__self__"):
                self.part(register, name, name)
        elif kind is partial:
            register.rebuild = lambda parts: partial(parts[0], *parts[1], **parts[2])
            for name in ("func", "args", "keywords"):
                self.part(register, name, name)
        elif kind in _DESCRIPTORS:
            for name in _DESCRIPTORS[kind]:
                self.part(register, name)
        elif hasattr(kind, "_is_jitted"):
            self.part(register, "__wrapped__")
            self.namespace(register, "{}.__dict__", vars(value)).has_attributes = True
        elif "_traced_functions" in vars(kind):
            # One of polyfuse's own, such as a pipeline, which traces itself and these.
            self.take_as(register, Purity.PURE)
            self.part(register, "_traced_functions")
        elif pytrees.is_record(kind):
            self.visit_instance(register, value)
        else:
            self.visit_library_object(register, value)

    def visit_library_object(self, register: Register, value: Any) -> None:
        owner = getattr(value, "__self__", None) if type(value) is types.BuiltinMethodType else None
        if owner is not None and not isinstance(owner, types.ModuleType | type):
            # A bound method, such as `log.append`, reaches its object past any stand-in.
            self.require(f"{register}.__name__ == {self.constant(value.__name__)}")
            held = self.part(register, "__self__")
            self.history.read_lists.add(held.pattern)
            if held in self.leaves or held in self.logs:
                self.unguarded.append((register, Purity.OPAQUE))
            return
        is_function = callable(value) and not isinstance(value, np.vectorize)
        found = purity.purity_of(value) if is_function else Purity.OPAQUE
        if type(value).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter"):
            found = Purity.PURE
        self.take_as(register, found)

    def take_as(self, register: Register, found: Purity) -> None:
        value = self.values[register.number]
        if found is not Purity.PURE:
            self.unguarded.append((register, found))
        if found is not Purity.OPAQUE:
            self.require_identity(register, value)
            self.attributes.update(["__dict__"] * purity.is_reflective(value))

    def visit_function(self, register: Register, function: Any) -> None:
        found = purity.purity_of(function)
        if found is Purity.OPAQUE and register.number == 0:
            # Whichever library it comes from, the user has asked for this one to be traced.
            found = Purity.USER
        if found is not Purity.USER:
            self.take_as(register, found)
        if found not in (Purity.USER, Purity.PURE):
            return
        code = function.__code__
        if found is Purity.USER:
            self.distinct.append(register)
            self.require(f"{register}.__code__ is {self.constant(code)}")
            self.visit_code(register, function)
        # A library's decorator may hold a function of the user's.
        for n, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
            held = self.register(f"{register}.__closure__[{n}]", cell, name)
            held.users.append((register, name if found is Purity.USER else None))
            if known := self.seen.get(id(cell)):
                self.require(f"{held} is {known}")
                known.users += held.users
                continue
            self.seen[id(cell)], held.access = held, pytrees.slots([pytrees.CELL])
            held.is_global = register.is_global
            self.distinct.append(held)
            self.visit_slot(held, pytrees.CELL, name, name if found is Purity.USER else None)

    def visit_code(self, register: Register, function: Any) -> None:
        names = bytecode.names_in(function.__code__)
        self.codes.append(function.__code__)
        self.attributes |= names.attributes
        self.stored.update(names.stored if function.__name__ not in _CONSTRUCTORS else ())
        self.compares_identity |= names.compares_identity
        if "type" in names.globals or "__class__" in names.attributes:
            self.attributes.update(_CONSTRUCTORS)
        register.access = pytrees.slots(_DEFAULTS)
        for slot in _DEFAULTS:
            self.part(register, slot.__name__, slot)
        self.namespace(register, "{}.__dict__", vars(function)).has_attributes = True
        scope = self.namespace(register, "{}.__globals__", function.__globals__, "")
        scope.wanted |= names.globals
        if builtin := names.globals - function.__globals__.keys():
            self.namespace(register, "{}.__builtins__", function.__builtins__, "").wanted |= builtin
        if names.modules:
            self.namespace(register, "modules", sys.modules, "").wanted |= names.modules

    def visit_slot(self, owner: Register, slot: Any, label: str, name: str | None) -> None:
        value = pytrees.read_slot(self.values[owner.number], slot)
        self.item(owner, slot, f"read_slot({owner}, {self.constant(slot)})", value, label, name)

    def visit_module(self, register: Register, module: Any) -> None:
        found = purity.purity_of_module(module.__name__)
        self.require_identity(register, module)
        if found is Purity.OPAQUE:
            self.unguarded.append((register, found))
            return
        members = self.namespace(register, "{}.__dict__", vars(module))
        members.has_attributes, members.is_library = True, found is not Purity.USER

    def visit_class_of(self, register: Register) -> None:
        kind = type(self.values[register.number])
        if (known := self.seen.get(id(kind))) is None:
            known = self.seen[id(kind)] = self.register(self.constant(kind), kind, kind.__name__)
            self.visit_class(known, kind)
        known.users.append((register, None))

    def visit_class(self, register: Register, kind: type) -> None:
        if (found := purity.purity_of(kind)) is not Purity.USER:
            self.take_as(register, found)
            return
        self.require_identity(register, kind)
        self.require(f"{register}.__bases__ is {self.constant(kind.__bases__)}")
        members = vars(kind)
        self.namespaces[id(kind)] = _Namespace(register, self.constant(members), members, True)
        for base in (*kind.__bases__, type(kind)):
            if base not in (object, type):
                self.item(register, MISSING, self.constant(base), base, base.__name__)

    def visit_instance(self, register: Register, value: Any) -> None:
        self.distinct.append(register)
        self.visit_class_of(register)
        if type(value).__dictoffset__:
            members = pytrees.attributes_of(value)
            self.namespace(register, "attributes_of({})", members).has_attributes = True
        if found := pytrees.slots_of(type(value)):
            register.access = pytrees.slots(found)
            for slot in found:
                self.visit_slot(register, slot, f"{register.label}.{slot.__name__}", slot.__name__)

    def namespace(
        self, owner: Register, source: str, members: Any, label: str | None = None
    ) -> _Namespace:
        source = source.format(owner)
        if known := self.namespaces.get(id(members)):
            self.require(f"{source} is {known.register}")
        else:
            register = self.register(source, members, owner.label if label is None else label)
            register.is_global = owner.is_global or label == ""
            known = self.namespaces[id(members)] = _Namespace(register, str(register), members)
        known.register.users.append((owner, None))
        return known

    def look_up(self, space: _Namespace) -> bool:
        """Follow the names that are new to a namespace, and return whether there were any."""
        register, members, names = space.register, space.members, set(space.wanted)
        if space.has_attributes:
            names |= self.attributes
        if space.has_attributes and not space.is_library:
            names |= {name for name, member in members.items() if _is_implicit(name, member)}
        if self.is_whole(space):
            self.attributes.update(_CONSTRUCTORS)
            names |= {name for name in members if not name.startswith(("__", "_abc_"))}
        names -= space.done
        space.done |= names
        for name in sorted(names):
            if space.is_library and name in purity.LAZY_IMPURE_MODULES:
                getattr(sys.modules.get(members["__name__"]), name, None)
            if name in members:
                source, label = f"{space.source}[{self.constant(name)}]", register.label
                label = f"{label}.{name}" if label else name
                is_named = name[:2] != "__" or not space.has_attributes
                self.item(register, name, source, members[name], label, name if is_named else None)
        return bool(names)

    def is_whole(self, space: _Namespace) -> bool:
        """Whether the code may use attributes of it that it doesn't name."""
        return "__dict__" in self.attributes and space.has_attributes and not space.is_library

    def close(self, space: _Namespace) -> None:
        """Guard against new names, and say which are watched for effects."""
        register, names = space.register, space.done
        absent, is_class = names - space.members.keys(), type(space.members) is not dict
        if absent and not space.is_library:
            self.require(f"{space.source}.keys().isdisjoint({self.constant(tuple(absent))})")
        if self.is_whole(space):
            self.require(f"tuple({space.source}) == {self.constant(tuple(space.members))}")
        elif is_class:
            # A special method may be added, which no code names.
            self.require(f"len({space.source}) == {len(space.members)}")
        # Imports add names to these, which is no effect of the function's.
        if space.is_library or space.members is sys.modules:
            names = names - absent
        register.access = pytrees.namespace(None if self.is_whole(space) else names, is_class)

    def finish(self) -> Guards:
        for space in self.namespaces.values():
            self.close(space)
        unguarded = self.names_of_unguarded()
        self.require_distinct(self.distinct)
        return Guards(
            self.compile(self.leaves),
            self.registers,
            self.leaves,
            self.logs,
            self.generators,
            unguarded,
            bytecode.places_using(self.codes, unguarded),
            self.compares_identity,
            self.codes,
        )

    def names_of_unguarded(self) -> dict[str | None, tuple[Purity, str]]:
        """The key None stands for what the function can reach without using any name."""
        always = (*purity.IMPURE_ATTRIBUTES, bytecode.RELATIVE_IMPORT, bytecode.TYPE_TEST)
        names: dict[str | None, tuple[Purity, str]] = {n: (Purity.OPAQUE, n) for n in always}
        names |= {
            n: (Purity.OPAQUE, n) for n in self.stored & {"__class__", "__dict__", "__code__"}
        }
        if imports := self.namespaces.get(id(sys.modules)):
            names |= {n: (Purity.OPAQUE, f"import {n}") for n in imports.done - sys.modules.keys()}
        is_reflective = "__dict__" in self.attributes
        seen: set[Register] = set()
        for register, found in sorted(self.unguarded, key=lambda x: x[1] is Purity.VOLATILE):
            kind = type(self.values[register.number]).__name__
            what = register.label + f" (a {kind})" * ("function" not in kind and kind != "type")
            for name in names_leading_to(register, is_reflective, seen):
                names.setdefault(name, (found, what))
        return names


def _is_implicit(name: Any, member: Any) -> bool:
    """Whether Python may call it with no code naming it, as it does `__add__`."""
    is_special = name[:2] == name[-2:] == "__" and name not in _CONSTRUCTORS
    is_run = name not in ("__wrapped__", "__init_subclass__", "__annotate__", "__annotate_func__")
    return is_special and is_run and type(member) in (types.FunctionType, *_DESCRIPTORS)


def _layout(array: Any) -> tuple[Any, ...]:
    # NumPy lets even a read-only array be given another shape or dtype in place.
    return array.dtype, array.shape, array.strides
