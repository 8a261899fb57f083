"""The specialisation pass: from roles to layouts, for given dtypes and devices.

The first phase collects every query and resolves them all. The second rewrites. Neither changes the
program, so a failure leaves nothing behind.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.program.copy_insertion import ArrayCopy, CopyInsertion, Operation, Situation
from polyfuse.program.encodings import Encoding, Query, resolve
from polyfuse.program.flow import ArrayUse, CallSite, Flow
from polyfuse.program.layouts import Layout


@dataclass(frozen=True)
class Specialization:
    situation: Situation
    dtypes: Mapping[str, Any]
    """Of every array and scalar."""
    operations: Sequence[Operation]
    homes: Mapping[str, ArrayCopy]


def specialize(flow: Flow, roles: Mapping[str, str], situation: Situation) -> Specialization:
    dtypes = _infer_dtypes(flow, situation.dtypes)
    layouts = _resolve_layouts(flow, roles, situation, dtypes)
    copies = CopyInsertion(flow, situation, layouts)
    return Specialization(situation, dtypes, copies.operations, copies.homes)


def argument_types(site: CallSite, dtypes: Mapping[str, Any]) -> dict[str, Any]:
    """By the kernel's own names. Sizes are left out, and so are arrays that have no dtype yet."""
    names = {**{use.argument: use.array for use in site.uses}, **site.scalars}
    found = {argument: dtypes[name] for argument, name in names.items() if name in dtypes}
    found |= {name: getattr(value, "dtype", type(value)) for name, value in site.numbers.items()}
    return {name: kind for name, kind in found.items() if name not in site.callee.parameters.sizes}


def _infer_dtypes(flow: Flow, given: Mapping[str, Any]) -> dict[str, Any]:
    """An array keeps the dtype that it is first written with."""
    dtypes = {name: declared.dtype for name, declared in flow.declared.items()} | dict(given)
    for site in flow.sites:
        with site.blamed():
            known = argument_types(site, dtypes)
            for name, kind in known.items():
                example = np.zeros((), kind) if isinstance(kind, np.dtype) else kind(0)
                site.callee.parameters.type_of(name, example)
            if new := [use for use in site.uses if use.array not in dtypes]:
                outputs = site.callee.output_dtypes(known)
                dtypes.update({use.array: outputs[use.argument] for use in new})
    return dtypes


def _resolve_layouts(
    flow: Flow, roles: Mapping[str, str], situation: Situation, dtypes: Mapping[str, Any]
) -> dict[ArrayUse, Layout]:
    """The layout of each use that has another than the array's plain one."""
    encodings: dict[ArrayUse, Encoding] = {}
    for array, uses in flow.uses.items():
        if array in roles:
            encodings |= _in_role(uses, roles[array])
        elif array in situation.constants:
            encodings |= {} if array in situation.slender else _as_operands(uses)
        elif array not in flow.interface.arrays:
            encodings |= _in_chain(uses)
    queries = {
        use: Query(situation.device_of(use.site), encoding.role, dtypes[use.array])
        for use, encoding in encodings.items()
    }
    answers = resolve({query: use.array for use, query in reversed(queries.items())})
    return {
        use: layout.on(encodings[use].axes)
        for use, query in queries.items()
        if (layout := answers[query]) is not None
    }


def _found(use: ArrayUse) -> Encoding | None:
    return use.site.callee.encodings.get(use.argument) if use.rank > 1 else None


def _in_role(uses: list[ArrayUse], role: str) -> dict[ArrayUse, Encoding]:
    """The matrix is where a product has it in this role, or else in the last two axes."""
    rank = uses[0].rank
    seen = (encoding for encoding in map(_found, uses) if encoding and encoding.role == role)
    encoding = next(seen, Encoding(role, (rank - 2, rank - 1)))
    return {use: encoding for use in uses if use.argument in use.site.callee.relocatable}


def _as_operands(uses: list[ArrayUse]) -> dict[ArrayUse, Encoding]:
    found = {use: use.site.callee.constant_encodings.get(use.argument) for use in uses}
    return {use: encoding for use, encoding in found.items() if encoding and use.rank > 1}


def _in_chain(uses: list[ArrayUse]) -> dict[ArrayUse, Encoding]:
    """What only products write, and only products read, is written as it will be read.

    Any other array is better packed by the rule that reads it, a block at a time.
    """
    if len({use.window for use in uses}) != 1 or not all(map(_found, uses)):
        return {}
    wanted = {encoding for use in uses if not use.writes and (encoding := _found(use))}
    return dict.fromkeys(uses, wanted.pop()) if len(wanted) == 1 else {}
