"""Kernel text as it is pasted from papers, slides and other systems' editors."""

from __future__ import annotations

import unicodedata

from polyfuse.errors import KernelError

_ASCII = {
    "MINUS SIGN": "-",
    "EN DASH": "-",
    "HYPHEN": "-",
    "NON-BREAKING HYPHEN": "-",
    "MULTIPLICATION SIGN": "*",
    "ASTERISK OPERATOR": "*",
    "LESS-THAN OR EQUAL TO": "<=",
    "GREATER-THAN OR EQUAL TO": ">=",
    "NOT EQUAL TO": "!=",
    "HORIZONTAL ELLIPSIS": "...",
    "ZERO WIDTH NO-BREAK SPACE": "",
    "ZERO WIDTH SPACE": "",
    "WORD JOINER": "",
}


def as_ascii(text: str) -> str:
    """`text` in ASCII, if each of its other characters can mean only one thing."""
    return text if text.isascii() else "".join(_respelled(each, text) for each in text)


def _respelled(character: str, text: str) -> str:
    name = unicodedata.name(character, f"U+{ord(character):04X}")
    if character.isascii() or name in _ASCII:
        return _ASCII.get(name, character)
    if character.isspace():
        return " "
    # Other compatibility forms would change the meaning: x² is not x2.
    if (
        name.startswith("FULLWIDTH")
        and (plain := unicodedata.normalize("NFKC", character)).isascii()
    ):
        return plain
    raise KernelError(
        f"syntax error in `{text.strip()[:120]}`: {character!r} ({name.lower()}) is not part of "
        "the kernel language. Write it in ASCII."
    )
