"""Giving memory back after its last use. In a loop, an allocation reuses its own."""

from __future__ import annotations

from polyfuse.imperative.ir.statements import Allocate, Block, Release, serial_statements, walk


def add_releases(body: Block) -> None:
    owned = {x.buffer for x in serial_statements(body) if isinstance(x, Allocate)}
    owned |= {pointer for x in serial_statements(body) for pointer in getattr(x, "pointers", ())}
    for position in reversed(range(len(body))):
        used = {each.root for statement in walk([body[position]]) for each in statement.buffers}
        dying = sorted(used & owned, key=lambda buffer: buffer.number)
        body[position + 1 : position + 1] = map(Release, dying)
        owned -= used
