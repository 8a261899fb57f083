"""`diff`: what the steps between two kernels changed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

from polyfuse.display.kernel_view import Source, kernel_of, outline, steps_html
from polyfuse.display.markup import Html, HtmlView, element, folded, join, note, with_fallback


def diff(a: Any, b: Any) -> DiffView:
    """The steps that lead from kernel `a` to kernel `b`, and what they did to the loop nest.

    A notebook shows the two side by side, with their sources too.

    >>> import polyfuse as pf
    >>> knl = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", name="twice")
    >>> diff(knl, pf.tag_inames(knl, "i:vec"))
    + tag_inames("i:vec")  # proved
    <BLANKLINE>
      def twice(n, x[n], y[n]):
    -     for i in range(n):
    +     for i in range(n):  # vec
              y[i] = 2*x[i]
    """
    return DiffView(a, b)


class _Block(NamedTuple):
    changed: bool
    old: Sequence[str]
    new: Sequence[str]


class DiffView(HtmlView):
    def __init__(self, a: Any, b: Any) -> None:
        self._a, self._b = a, b = kernel_of(a), kernel_of(b)
        common = takewhile(lambda pair: str(pair[0]) == str(pair[1]), zip(a.steps, b.steps))
        self._shared = len(list(common))
        self._undone, self._added = a.steps[self._shared :], b.steps[self._shared :]
        self._blocks = _blocks(outline(a), outline(b))
        self._is_same = not any(block.changed for block in self._blocks)

    def __str__(self) -> str:
        lines = [*(f"- {step}" for step in self._undone), *(f"+ {step}" for step in self._added)]
        lines += [""] if lines else []
        if self._is_same:
            return "\n".join([*lines, "The loop nests are the same."])
        return "\n".join([*lines, _unified(self._blocks)])

    def content(self) -> Html:
        parts = []
        for steps, which in ((self._undone, "first"), (self._added, "second")):
            if steps:
                parts += [note(f"Only in the {which}:"), steps_html(steps, self._shared + 1)]
        parts.append(
            note("The loop nests are the same.") if self._is_same else _sides(self._blocks)
        )
        old, new = Source(self._a).functions, Source(self._b).functions
        if old and new and old != new:
            parts.append(folded("OpenCL", _sides(_blocks(old, new))))
        return join(parts)


def _aligned(old: Sequence[str], new: Sequence[str], key: Callable[[str], str]) -> Iterator[_Block]:
    matcher = SequenceMatcher(None, list(map(key, old)), list(map(key, new)), autojunk=False)
    for kind, a, a_end, b, b_end in matcher.get_opcodes():
        yield _Block(kind != "equal", old[a:a_end], new[b:b_end])


def _blocks(old: str, new: str) -> list[_Block]:
    # A new loop indents all that it holds, which is no change to those lines.
    return list(_aligned(old.splitlines(), new.splitlines(), str.strip))


def _unified(blocks: Sequence[_Block]) -> str:
    lines = []
    for changed, old, new in blocks:
        lines += [f"- {line}" for line in old if changed]
        lines += [f"{'+' if changed else ' '} {line}" for line in new]
    return "\n".join(lines)


def _sides(blocks: Sequence[_Block]) -> Html:
    cells = []
    for changed, old, new in blocks:
        rows = _paired(old, new) if changed else zip(old, new)
        for left, right in rows:
            bare = left.lstrip(), right.lstrip()
            texts = _marked(*bare) if changed and left and right else bare
            for line, text, style in zip((left, right), texts, ("removed", "added")):
                # With the indent apart, a line that wraps stays under its own start.
                indent = element("span", line.removesuffix(line.lstrip()), style="indent")
                shade = style if changed and line else ""
                cells.append(element("code", indent, element("span", text), style=shade))
    return with_fallback(element("div", *cells, style="sides"), element("pre", _unified(blocks)))


def _paired(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Lines that start with the same word go side by side: loops by loops, `y[i]` by `y[j]`."""
    for block in _aligned(old, new, lambda line: "".join(_words(line.strip())[:1])):
        yield from zip_longest(block.old, block.new, fillvalue="")


def _words(line: str) -> list[str]:
    return re.findall(r"\w+|\s+|.", line)


def _marked(left: str, right: str) -> tuple[Html, Html]:
    """Two lines, with the words that differ marked."""
    lefts, rights = list[str](), list[str]()
    for changed, *sides in _aligned(_words(left), _words(right), str):
        for parts, words, tag in zip((lefts, rights), sides, ("del", "ins")):
            parts += [element(tag, *words)] if changed and words else words
    return join(lefts), join(rights)
