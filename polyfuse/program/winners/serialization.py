"""A winner as JSON, which is how both the database and an exported file hold it."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from polyfuse.ir.steps import Steps
from polyfuse.program.winners.records import Key, Winner


def _is_text(value: Any) -> bool:
    # JSON can spell half of a surrogate pair, which SQLite can't hold.
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _is_integer(value: Any) -> bool:
    return type(value) is int


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _maps_to(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(holds, value.values()))


_TEXT = (_is_text, "text")
_TEXTS = (_maps_to(_is_text), "an object of texts")
_TIME_OR_NULL = (lambda value: value is None or _is_time(value), "a positive number or null")
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "kernel": _TEXT,
    "kernel_digest": _TEXT,
    "sizes": (_maps_to(_is_integer), "an object of integers"),
    "dtypes": _TEXTS,
    "device": _TEXT,
    "driver": _TEXT,
    "recipe": _TEXT,
    "recipe_digest": _TEXT,
    "values": _TEXTS,
    "seconds": (_is_time, "a positive number"),
    "default_seconds": _TIME_OR_NULL,
    "automatic_seconds": _TIME_OR_NULL,
    "trials": (lambda value: _is_integer(value) and value > 0, "a positive integer"),
    "exhaustive": (lambda value: isinstance(value, bool), "true or false"),
    "steps": (lambda value: value is None or isinstance(value, dict), "an object or null"),
}


def to_record(winner: Winner) -> dict[str, Any]:
    record = asdict(winner)
    record |= record["key"] | {"values": dict(winner.point)}
    return {name: record[name] for name in _FIELDS}


def from_record(record: Any) -> Winner:
    """The winner, or a `ValueError` that says what is wrong with the record."""
    if not isinstance(record, dict):
        raise ValueError("a winner must be an object")
    if unknown := record.keys() - _FIELDS.keys():
        raise ValueError(f"a winner has the unknown field {min(unknown)!r}")
    # Some tools leave out the fields that are null.
    given, record = record, dict.fromkeys(_FIELDS) | record
    for name, (holds, wording) in _FIELDS.items():
        if not holds(record[name]):
            found = f"not {reprlib.repr(given[name])}" if name in given else "but is missing"
            raise ValueError(f'a winner\'s "{name}" must be {wording}, {found}')
    if record["steps"] is not None:
        try:
            Steps.from_document(record["steps"])
        except ValueError as error:
            raise ValueError(f'in a winner\'s "steps", {error}') from error
    key = Key(**{each.name: record.pop(each.name) for each in fields(Key)})
    return Winner(key, tuple(sorted(record.pop("values").items())), **record)
