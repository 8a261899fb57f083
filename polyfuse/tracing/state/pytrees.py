"""Containers and objects: how their items are read and written, and how new ones are built."""

from __future__ import annotations

import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from polyfuse.tracing.state.purity import Purity, purity_of

CELL = vars(types.CellType)["cell_contents"]
MISSING = object()
"""The value of an item that is not there. Writing it deletes the item."""
DICTS = (dict, OrderedDict, defaultdict, Counter)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Accessors(NamedTuple):
    """How to get at the items of one kind of mutable object, without running the user's code."""

    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, Any, Any], None]


def _write_item(container: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        container.pop(key, None)
    else:
        container[key] = value


def _write_member(kind: type, name: str, value: Any) -> None:
    if value is MISSING:
        type.__delattr__(kind, name)
    else:
        type.__setattr__(kind, name, value)


def read_slot(owner: Any, slot: Any) -> Any:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):
        return MISSING


def _write_slot(owner: Any, slot: Any, value: Any) -> None:
    if value is MISSING:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, value)


def refill(container: Any, _: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    else:
        (container.update if type(container) is set else container.extend)(items)


def slots(descriptors: Sequence[Any]) -> Accessors:
    return Accessors(
        lambda owner: {slot: read_slot(owner, slot) for slot in descriptors}, _write_slot
    )


def namespace(names: Collection[str] | None, is_class: bool) -> Accessors:
    """For the variables or attributes with these names, or else for all."""

    def read(owner: Any) -> dict[Any, Any]:
        members = dict(vars(owner) if is_class else owner)
        return members if names is None else {n: x for n, x in members.items() if n in names}

    return Accessors(read, _write_member if is_class else _write_item)


MAPPING = Accessors(dict, _write_item)
SEQUENCE = Accessors(lambda items: dict(enumerate(items)), _write_item)


def slots_of(kind: type) -> list[Any]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    is_slot = types.MemberDescriptorType
    return [each for each in members if type(each) is is_slot and each.__name__[-2:] != "__"]


def attributes_of(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")


def is_record(kind: type, base: type = object) -> bool:
    """Whether an instance has no state but `base`'s, its `__dict__` and its slots."""
    if not issubclass(kind, base):
        return False
    return all(
        each in (object, base, types.SimpleNamespace)
        or each.__module__ in ("abc", "typing", "collections.abc")
        or (
            each.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
            and purity_of(each) is Purity.USER
            and "__del__" not in vars(each)
        )
        for each in kind.__mro__
    )


def is_tuple(value: Any) -> bool:
    kind = type(value)
    return kind is tuple or (is_record(kind, tuple) and not kind.__dictoffset__)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Through plain tuples, lists, dicts and slices."""
    if type(value) in (tuple, list):
        return type(value)([map_leaves(function, item) for item in value])
    if type(value) is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def items_of(container: Any) -> list[Any]:
    """What `refill` takes."""
    return list(container.items() if isinstance(container, dict) else container)


def unpack(value: Any) -> tuple[Callable[[], Any], list[tuple[Any, Any, Any]]] | None:
    """What makes an empty object like it, and the writes that fill that. None if it is unknown."""
    kind = type(value)
    if kind in (list, set, deque, *DICTS):
        options: dict[type, Any] = {deque: ((), getattr(value, "maxlen", None))}
        if kind is defaultdict:
            if not isinstance(value.default_factory, type | None):
                return None
            options[kind] = (value.default_factory,)
        return partial(kind, *options.get(kind, ())), [(refill, None, items_of(value))]
    if not is_record(kind):
        return None
    writes: list[Any] = [(_write_slot, slot, read_slot(value, slot)) for slot in slots_of(kind)]
    if kind.__dictoffset__:
        writes += [(_write_attribute, *item) for item in attributes_of(value).items()]
    base: Any = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
    return partial(base.__new__, kind), [write for write in writes if write[2] is not MISSING]


def _write_attribute(owner: Any, name: str, value: Any) -> None:
    attributes_of(owner)[name] = value
