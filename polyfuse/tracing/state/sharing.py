"""Stand-ins that other threads meet.

While a function is traced, stand-ins lie in the user's own objects and globals. To any other
thread a stand-in behaves as the value that it stands for.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from threading import get_ident
from typing import Any

from polyfuse.errors import TraceError
from polyfuse.tracing.state.pytrees import map_leaves


def stand_for(stand_in: Any, original: Any) -> None:
    stand_in.__dict__["_stands_for"] = (original, get_ident())


def original_of(stand_in: Any) -> Any:
    if (found := stand_in.__dict__.get("_stands_for")) is None:
        raise TraceError("jit can't trace a value that was kept from an earlier call.")
    return found[0]


def _unshared(value: Any) -> Any:
    return original_of(value) if hasattr(type(value), "_is_shared") else value


def _forwarding(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = self.__dict__.get("_stands_for")
        if found is None or found[1] == get_ident():
            return method(self, *args, **kwargs)
        args, kwargs = map_leaves(_unshared, (args, kwargs))
        if name == "__array_ufunc__":
            return getattr(args[0], args[1])(*args[2:], **kwargs)
        if name == "__array_function__":
            return args[0](*args[2], **args[3])
        if name == "__getattr__":
            return getattr(found[0], *args)
        own = getattr(found[0], name, None)
        return NotImplemented if own is None else own(*args, **kwargs)

    return forward


def share(kind: Any) -> None:
    """Make the public and special methods of a class of stand-ins forward for other threads."""
    members = {name: x for base in kind.__mro__[-2::-1] for name, x in vars(base).items()}
    for name, member in members.items():
        is_private = name.startswith("_") and not name.endswith("__")
        if type(member) is types.FunctionType and not is_private and name != "__init__":
            setattr(kind, name, _forwarding(name, member))
    kind._is_shared = True
