"""Giving memory back after its last use. In a loop, an allocation reuses its own."""

from __future__ import annotations

from polyfuse.imperative.ir.blocks import allocated_in, pointers_in, serial_statements, walk
from polyfuse.imperative.ir.statements import Block, Release


def add_releases(body: Block) -> None:
    owned = allocated_in(serial_statements(body)) | pointers_in(serial_statements(body))
    for position in reversed(range(len(body))):
        used = {each.root for statement in walk([body[position]]) for each in statement.buffers}
        dying = sorted(used & owned, key=lambda buffer: buffer.number)
        body[position + 1 : position + 1] = map(Release, dying)
        owned -= used
