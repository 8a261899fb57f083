"""Attributes, items and calls of the user's objects, of containers and of libraries."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative import ops
from polyfuse.imperative.ops.builtins import Method, StaticIterator, attribute, class_of, listed
from polyfuse.imperative.ops.kernel_calls import call_kernel
from polyfuse.imperative.ops.shaping import reshape
from polyfuse.imperative.python.draws import draw, is_numpys_generator
from polyfuse.imperative.python.frames import Attribute, Closure, Variables
from polyfuse.imperative.python.inputs import GuardedObject
from polyfuse.imperative.python.joins import Location
from polyfuse.imperative.values.builder import Unsupported
from polyfuse.imperative.values.symbolic import (
    HANDLERS,
    Array,
    Number,
    Symbolic,
    as_index,
    as_number,
    is_number,
    name_of,
)
from polyfuse.program.compiled import CompiledKernel
from polyfuse.tracing.function import TracedFunction
from polyfuse.tracing.state import purity, pytrees
from polyfuse.tracing.state.purity import Purity
from polyfuse.tracing.state.pytrees import MISSING

_CONSUMERS = (len, enumerate, zip, reversed, max, min, sum, any, all, tuple, list)
_CHANGES = ("append", "extend", "insert", "pop", "reverse", "clear", "update", "setdefault")
_VIEWS = ("keys", "values", "items")


@dataclass(frozen=True)
class Bound:
    function: Any
    receiver: Any


def is_constant(value: Any) -> bool:
    """Whether Python itself can compute with it now."""
    if type(value) in (tuple, list):
        return all(map(is_constant, value))
    return isinstance(value, type) or purity.is_immutable(value)


class Objects(Variables):
    def call_definition(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def append(self, owner: GuardedObject, item: Any) -> None:
        raise NotImplementedError

    def _place(self, owner: GuardedObject, key: Any) -> Location:
        if not isinstance(key, Attribute):
            key = self._key(owner, key)
        text = f".{key.name}" if isinstance(key, Attribute) else f"[{key!r}]"
        label = f".{self.inputs.unique_label(owner)}{text}"
        self.members[label] = owner, key
        return self.place_labelled(label)

    def _key(self, container: Any, key: Any) -> Any:
        if isinstance(key, Number):
            key = self.build.static(as_index(key), "an index of a list, a tuple or a dict")
        elif isinstance(key, slice):
            parts = (key.start, key.stop, key.step)
            key = slice(*(self._key(None, part) for part in parts))
        if not purity.is_immutable(key):
            raise Unsupported(f"it uses a {type(key).__name__} as a key")
        if isinstance(container, GuardedObject) and type(container.value) is not dict:
            return range(self.inputs.length(container))[key]
        return key

    def contents(self, value: Any) -> Any:
        """A list or a tuple of Python's, with the items that it has now. A dict gives its keys."""
        if not isinstance(value, GuardedObject):
            return value
        keys = self._keys(value)
        if type(value.value) is dict:
            return keys
        items = [self.read(self._place(value, key)) for key in keys]
        return items if type(value.value) is list else tuple(items)

    def iterated(self, value: Any) -> StaticIterator:
        """The items of a container, each read only when it is asked for."""
        if not isinstance(value, GuardedObject):
            return StaticIterator.of(value)
        if type(value.value) is dict:
            return StaticIterator(len(self._keys(value)), lambda n: self._keys(value)[n])
        return StaticIterator(len(self._keys(value)), partial(self.get_item, value))

    def _keys(self, container: GuardedObject) -> list[Any]:
        self.inputs.length(container)
        keys = self.inputs.keys(container)
        written = (self.members.get(place.label, (None, None)) for place in self.state)
        if any(owner is container and key not in keys for owner, key in written):
            raise Unsupported("it goes through a dict to which it has added")
        return keys

    def get_item(self, container: Any, key: Any) -> Any:
        if isinstance(container, Symbolic):
            return container[self._subscript(key)]
        if handler := HANDLERS.get((type(container), "__getitem__")):
            return handler(container, key)
        if isinstance(container, GuardedObject):
            if type(container.value) is not dict and isinstance(key, slice | Number):
                return self.get_item(self.contents(container), key)
            return self.read(self._place(container, key))
        if isinstance(key, Number) and _is_table(container):
            return self._from_table(container, key)
        if not isinstance(container, tuple | list | dict | str | range | type(np.s_)):
            raise Unsupported(f"it indexes a {type(container).__name__}")
        result = container[self._key(container, key)]
        return self.made(result) if isinstance(key, slice) and type(result) is list else result

    def _from_table(self, items: Any, key: Number) -> Any:
        """Numbers of one type can be looked up at run time."""
        return Number(HANDLERS[np.array](items)[key].expr, class_of(items[0]))

    def _subscript(self, key: Any) -> Any:
        return tuple(map(self.contents, key)) if type(key) is tuple else self.contents(key)

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        if isinstance(container, Array):
            container[self._subscript(key)] = self.contents(value)
        elif isinstance(container, GuardedObject) and type(container.value) in (list, dict):
            if isinstance(key, slice):
                raise Unsupported("it assigns to a slice of a list")
            self.write(self._place(container, key), value)
        elif type(container) in (list, dict) and not isinstance(key, slice):
            self.require_own(container)
            container[self._key(container, key)] = value
        else:
            raise Unsupported(f"it assigns to an item of a {type_of(container).__name__}")

    def has(self, container: Any, key: Any) -> Any:
        if isinstance(container, GuardedObject) and type(container.value) is dict:
            return self.phis.read(self.state, self._place(container, key)) is not MISSING
        if isinstance(container, dict | str):
            return self._key(None, key) in container
        items = listed(self.contents(container))
        if is_constant([key, *items]):
            return key in items
        if not all(map(is_number, [key, *items])):
            raise Unsupported("it looks for what is not a number")
        return HANDLERS[any]([key == item for item in items])

    def get_attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Symbolic):
            return attribute(owner, name)
        if isinstance(owner, GuardedObject):
            return self._attribute_outside(owner, name)
        if type(owner) in (list, dict) and name in (*_CHANGES, *_VIEWS, "get", "copy"):
            return Method(partial(self._call_container, owner, name))
        if isinstance(owner, np.ufunc) and name in ("reduce", "accumulate", "outer", "at"):
            return Method(partial(HANDLERS[np.ufunc], owner, name))
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        is_library = isinstance(owner, types.ModuleType)
        if not is_library and not is_constant(owner):
            raise Unsupported(f"it uses the attribute {name!r} of a {type_of(owner).__name__}")
        value = getattr(owner, name)
        if is_library and is_numpys_generator(getattr(value, "__self__", None)):
            source = f"getattr({self.inputs.constant(owner)}, {self.inputs.constant(name)})"
            return self.inputs.fetch(source, value, name, is_passed=False)
        is_pure = not is_library or purity.purity_of_module(owner.__name__) is Purity.PURE
        is_fixed = callable(value) or is_constant(value) or isinstance(value, types.ModuleType)
        if not (is_pure and is_fixed):
            raise Unsupported(f"it uses {getattr(owner, '__name__', 'a constant')}.{name}")
        return value

    def _call_container(self, container: Any, name: str, *args: Any) -> Any:
        if name in _CHANGES:
            self.require_own(container)
        if name in ("extend", "update"):
            args = (args[0] if type(args[0]) is dict else listed(self.contents(args[0])),)
        elif name != "append" and args:
            args = (self._key(None, args[0]), *args[1:])
        result = getattr(container, name)(*args)
        return (
            StaticIterator.of(result)
            if name in _VIEWS
            else self.made(result)
            if name == "copy"
            else result
        )

    def _attribute_outside(self, owner: GuardedObject, name: str) -> Any:
        value, kind = owner.value, type(owner.value)
        if kind is dict and name in (*_VIEWS, "get"):
            return Method(partial(self._call_dict, owner, name))
        if is_numpys_generator(value) and callable(getattr(value, name)):
            return Method(partial(self._draw, owner, name))
        if kind is list and name == "append":
            return Method(partial(self.append, owner))
        if kind is types.ModuleType or kind is type:
            if isinstance(vars(value).get(name), classmethod) or name not in vars(value):
                raise Unsupported(f"it uses {value.__name__}.{name}")
            return self.inputs.member(owner, name, is_passed=False)
        self._require_record(owner, "__getattribute__", "__getattr__")
        if (member := self.inputs.class_member(owner, name)) is None:
            self._require_data(owner, name)
            return self.read(self._place(owner, Attribute(name)))
        if isinstance(member, property):
            return self.call(member.fget, [owner], {})
        return member.__func__ if isinstance(member, staticmethod) else Bound(member, owner)

    def _draw(self, generator: GuardedObject, name: str, /, *args: Any, **kwargs: Any) -> Any:
        options = {key: self._plain(each) for key, each in kwargs.items()}
        return draw(self.inputs, generator, name, *map(self._plain, args), **options)

    def _require_record(self, owner: GuardedObject, *hooks: str) -> None:
        kind = type(owner.value)
        is_plain = pytrees.is_record(kind) or pytrees.is_tuple(owner.value)
        own = (vars(base) for base in kind.__mro__ if purity.purity_of(base) is Purity.USER)
        if not is_plain or any(hook in members for members in own for hook in hooks):
            raise Unsupported(f"it uses an attribute of a {kind.__name__}")

    def _require_data(self, owner: GuardedObject, name: str) -> None:
        found = next((vars(c)[name] for c in type(owner.value).__mro__ if name in vars(c)), None)
        is_slot = type(found).__name__ in ("member_descriptor", "_tuplegetter")
        if hasattr(type(found), "__get__") and not is_slot:
            raise Unsupported(f"it uses {name!r}, which is a {type(found).__name__}")

    def _call_dict(self, owner: GuardedObject, name: str, *args: Any) -> Any:
        if name == "get":
            key, default = (*args, None)[:2]
            return self.get_item(owner, key) if self.has(owner, key) else default
        keys = self.iterated(owner)
        value = partial(self.get_item, owner)
        part: Any = {
            "keys": lambda key: key,
            "values": value,
            "items": lambda key: (key, value(key)),
        }
        return replace(keys, item=lambda n: part[name](keys.item(n)))

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, Array) and name == "shape":
            if owner.scope != self.build.scope or self.pending_jumps or not owner.is_contiguous:
                raise Unsupported("it changes the shape of an array that it has not just made")
            new = reshape(owner, self.contents(value))
            vars(owner).clear()
            vars(owner).update(vars(new))
            return
        if isinstance(owner, Array) and owner.dtype.kind == "c" and name in ("real", "imag"):
            attribute(owner, name)[...] = value
            return
        if not isinstance(owner, GuardedObject) or pytrees.is_tuple(owner.value):
            raise Unsupported(
                f"it assigns to the attribute {name!r} of a {type_of(owner).__name__}"
            )
        self._require_record(owner, "__getattribute__", "__getattr__", "__setattr__")
        self._require_data(owner, name)
        self.write(self._place(owner, Attribute(name)), value)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Bound):
            return self.call(function.function, [function.receiver, *args], kwargs)
        if isinstance(function, Method):
            return function.function(*args, **kwargs)
        if isinstance(function, GuardedObject):
            return self._call_outside(function, args, kwargs)
        is_own = (getattr(function, "__module__", None) or "").startswith(f"{ops.__name__}.")
        if is_own or isinstance(function, Closure):
            return self.call_definition(function, args, kwargs)
        if function is isinstance:
            return self._is_instance(*args)
        return self._call_library(function, args, kwargs)

    def _is_instance(self, value: Any, kinds: Any) -> bool:
        def real(kind: Any) -> Any:
            if isinstance(kind, GuardedObject):
                self.inputs.require_identity(kind.register, kind.value)
            return tuple(map(real, kind)) if type(kind) is tuple else getattr(kind, "value", kind)

        if isinstance(value, Closure | Method | Bound | StaticIterator):
            raise Unsupported("it asks for the type of a function or an iterator")
        return issubclass(type_of(value), real(kinds))

    def _call_outside(self, function: GuardedObject, args: Any, kwargs: dict[str, Any]) -> Any:
        value, member = function.value, partial(self.inputs.member, function, is_passed=False)
        if isinstance(value, types.FunctionType):
            return self.call_definition(function, args, kwargs)
        if isinstance(value, TracedFunction):
            return self.call(member("__wrapped__"), args, kwargs)
        if isinstance(value, CompiledKernel) and not args:
            self.inputs.require_identity(function.register, value)
            return call_kernel(value, kwargs)
        if is_numpys_generator(getattr(value, "__self__", None)):
            return self._draw(member("__self__"), member("__name__"), *args, **kwargs)
        if isinstance(value, types.MethodType):
            return self.call(member("__func__"), [member("__self__"), *args], kwargs)
        if type(value) is partial:
            named = dict(self._call_dict(member("keywords"), "items"))
            return self.call(member("func"), [*member("args"), *args], named | kwargs)
        if isinstance(value, type) and _is_named_tuple(value):
            self.inputs.require_identity(function.register, value)
            return value(*args, **kwargs)
        if isinstance(value, type) or not pytrees.is_record(type(value)):
            raise Unsupported(f"it calls {name_of(value)}")
        return self.call(self.get_attribute(function, "__call__"), args, kwargs)

    def _call_library(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is len and isinstance(args[0], GuardedObject):
            return (
                len(self._keys(args[0]))
                if type(args[0].value) is dict
                else self.inputs.length(args[0])
            )
        if function in (enumerate, zip, reversed):
            args = [self.iterated(x) if isinstance(x, GuardedObject) else x for x in args]
        else:
            args = [self._plain(each) for each in args]
        kwargs = {name: self._plain(each) for name, each in kwargs.items()}
        handler: Callable[..., Any] | None = HANDLERS.get(function)
        if isinstance(function, np.ufunc):
            handler = partial(HANDLERS[np.ufunc], function, "__call__")
        is_pure = purity.purity_of(function) is Purity.PURE and not purity.is_reflective(function)
        is_eager = function not in _CONSUMERS and (handler is None or _gives_a_scalar(function))
        if is_pure and is_eager and is_constant([args, *kwargs.values()]):
            with np.errstate(all="ignore"):
                if is_constant(result := function(*args, **kwargs)):
                    return result
        if handler is None:
            raise Unsupported(f"it calls {name_of(function)}")
        try:
            result = handler(*args, **kwargs)
        except TypeError as error:
            if "argument" not in str(error):
                raise
            raise Unsupported(
                f"it calls {name_of(function)} with other arguments than usual"
            ) from error
        return self.made(result) if type(result) is list else result

    def _plain(self, value: Any) -> Any:
        """An argument for a handler, which knows nothing of Python's objects."""
        if isinstance(value, GuardedObject) and type(value.value) is dict:
            return self.iterated(value)
        value = self.contents(value)
        return type(value)(map(self._plain, value)) if type(value) in (tuple, list) else value


def _gives_a_scalar(function: Any) -> bool:
    """If its arguments are scalars. Others might make a large array for nothing."""
    is_numpys = (getattr(function, "__module__", None) or "").startswith("numpy")
    return (
        not is_numpys
        or isinstance(function, np.ufunc)
        or (function is not np.ndarray and isinstance(function, type))
    )


def _is_table(items: Any) -> bool:
    if not isinstance(items, tuple | list) or not all(map(is_number, items)):
        return False
    return [len(kinds) for kinds in {as_number(each).kinds for each in items}] == [1]


def _is_named_tuple(kind: type) -> bool:
    """One whose constructor is not the user's own."""
    return kind.__bases__ == (tuple,) and "_fields" in vars(kind)


def type_of(value: Any) -> type:
    return type(value.value) if isinstance(value, GuardedObject) else class_of(value)
