"""The record of the transforms that made a kernel, and its file format."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import islpy as isl
import numpy as np
from pytools.tag import Tag

from polyfuse.adapter import AddressSpace, NumpyType, auto
from polyfuse.adapter.syntax import MatchExpressionBase
from polyfuse.adapter.tags import InameImplementationTag
from polyfuse.errors import StepsError
from polyfuse.ir.documents import read_json, require_format, write_whole
from polyfuse.ir.dtypes import as_dtype, is_bfloat16

FORMAT = "polyfuse-steps"
FORMAT_VERSION = 1
EVIDENCE = ("proved", "tested", "asserted")
"""From strongest to weakest."""


@dataclass(frozen=True)
class Step:
    """One call of a transform, and the evidence that it kept the result."""

    transform: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    evidence: str = "proved"
    premise: str = ""
    """What the evidence takes on trust. It follows from the kernel, so it is not saved."""

    @property
    def call(self) -> str:
        named = (f"{name}={_display(value)}" for name, value in self.kwargs.items())
        return f"{self.transform}({', '.join([*map(_display, self.args), *named])})"

    def __str__(self) -> str:
        return f"{self.call}  # {', '.join(filter(None, (self.evidence, self.premise)))}"

    def __hash__(self) -> int:
        return hash(str(self))


def _display(value: Any) -> str:
    """The same text in every process, and for a value that was saved and loaded."""
    if isinstance(value, np.generic | MatchExpressionBase | InameImplementationTag):
        return _display(value.item() if isinstance(value, np.generic) else _spelling(value))
    if isinstance(value, set | frozenset) and value:
        return "{" + ", ".join(sorted(map(_display, value))) + "}"
    if isinstance(value, AddressSpace):
        return f"lp.AddressSpace.{value.name}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_display(k)}: {_display(v)}" for k, v in value.items()) + "}"
    if _is_dtype(value):
        return '"bfloat16"' if is_bfloat16(np.dtype(value)) else f"np.{np.dtype(value).name}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _spelling(value: Any) -> str:
    """A tag or a match as the text that loopy reads, which is not always what it prints."""
    text = re.sub(r"\binkernel:", "in_kernel:", str(value))
    return re.sub(r"(?<![^ (])all(?![^ )])", "id:*", re.sub(r"\btagged:", "tag:", text))


def _is_dtype(value: Any) -> bool:
    return isinstance(value, np.dtype) or (
        isinstance(value, type) and issubclass(value, np.generic | int | float | complex)
    )


class Steps(tuple[Step, ...]):
    """The steps that made a kernel, oldest first."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Steps(item) if isinstance(index, slice) else item

    def __str__(self) -> str:
        return "\n".join(map(str, self))

    def to_json(self) -> str:
        records = []
        for number, step in enumerate(self, 1):
            try:
                record = {
                    "transform": step.transform,
                    "args": [_encode(value) for value in step.args],
                    "kwargs": {name: _encode(value) for name, value in step.kwargs.items()},
                    "evidence": step.evidence,
                }
            except TypeError as error:
                raise StepsError(f"Step {number}, {step.call}, can't be saved: {error}") from None
            records.append(f"    {json.dumps(record, ensure_ascii=False)}")
        header = f'{{\n  "format": "{FORMAT}",\n  "version": {FORMAT_VERSION},\n  "steps": [\n'
        return header + ",\n".join(records) + "\n  ]\n}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps as JSON. An existing file is replaced whole or not at all."""
        write_whole(path, self.to_json(), StepsError)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Steps:
        """Read saved steps. The file holds data only: nothing that it names is run or imported."""
        return read_json(path, Steps.from_document, "steps", StepsError)

    @staticmethod
    def from_document(document: Any) -> Steps:
        """The steps in parsed JSON, or a `ValueError` that says what is wrong with it."""
        return Steps(_read_document(document))


def _read_document(document: Any) -> Iterable[Step]:
    require_format(document, FORMAT, FORMAT_VERSION)
    if not isinstance(document.get("steps"), list):
        raise ValueError('it lacks a list of "steps"')
    for number, record in enumerate(document["steps"], 1):
        fields = {"args": [], "kwargs": {}, "evidence": "proved"}
        fields.update(record if isinstance(record, dict) else {})
        for name, kind in (("transform", str), ("args", list), ("kwargs", dict)):
            if not isinstance(fields.get(name), kind):
                raise ValueError(f'step {number} needs "{name}" to be a {kind.__name__}')
        if unknown := fields.keys() - {"transform", "args", "kwargs", "evidence"}:
            raise ValueError(f"step {number} has the unknown field {min(unknown)!r}")
        if fields["evidence"] not in EVIDENCE:
            raise ValueError(
                f"step {number} has the unknown evidence {fields['evidence']!r}, which is not "
                f"one of {', '.join(EVIDENCE)}"
            )
        values: dict[str, Any] = fields
        try:
            args, kwargs = tuple(_decode(values["args"])), _decode(values["kwargs"])
        except ValueError as error:
            raise ValueError(f"in step {number}, {error}") from error
        yield Step(values["transform"], args, kwargs, values["evidence"])


def _encode(value: Any) -> Any:
    """Plain JSON where that loses nothing, and otherwise an object with one `$kind` key."""
    if isinstance(value, AddressSpace):
        return {"$address_space": value.name}
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if value is auto:
        return {"$auto": True}
    if isinstance(value, NumpyType):
        value = value.numpy_dtype
    if _is_dtype(value):
        return {"$dtype": np.dtype(value).name}
    if isinstance(value, list | range):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": _encode(list(value))}
    if isinstance(value, set | frozenset):
        return {"$set": _encode(sorted(value, key=str))}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode(item) for key, item in value.items()}
        return {"$items": [_encode(list(pair)) for pair in value.items()]}
    if isinstance(value, isl.BasicMap | isl.Map):
        return {"$map": str(value)}
    if isinstance(value, isl.BasicSet):
        return {"$constraints": str(value)}
    if isinstance(value, MatchExpressionBase | InameImplementationTag):
        return _spelling(value)
    if isinstance(value, Tag):
        raise TypeError(f"give {value} as a string.")
    raise TypeError(f"a {type(value).__name__} has no form in JSON.")


def _read_map(text: str) -> Any:
    """Loopy's transforms take only convex maps, as `BasicMap`s."""
    relation = isl.Map(text)
    return isl.BasicMap(text) if relation.n_basic_map() <= 1 else relation


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") for key in value):
        return {key: _decode(item) for key, item in value.items()}
    try:
        ((kind, content),) = value.items()
        expected, decode = _DECODERS[kind]
        if not isinstance(content, expected):
            raise TypeError
        return decode(_decode(content))
    except (TypeError, KeyError, ValueError, SyntaxError, isl.Error) as error:
        shown = json.dumps(value, ensure_ascii=False)
        raise ValueError(f"the argument {shown} can't be read") from error


_DECODERS: dict[str, tuple[type, Any]] = {
    "$address_space": (str, lambda name: AddressSpace[name]),
    "$float": (str, float),
    "$auto": (bool, lambda _: auto),
    "$dtype": (str, as_dtype),
    "$tuple": (list, tuple),
    "$set": (list, frozenset),
    "$items": (list, dict),
    "$map": (str, _read_map),
    "$constraints": (str, isl.BasicSet),
}
