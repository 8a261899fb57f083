"""Packages that only some features need."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from polyfuse.errors import PolyfuseError, first_line


class MissingExtra(PolyfuseError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import a module, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{purpose} needs {module.partition('.')[0]} ({first_line(error)}). Install the "
            f'{extra} extra: pip install ".[{extra}]" in a clone of polyfuse.'
        ) from error
