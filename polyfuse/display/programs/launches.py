"""A launch, as a user sees it: its lines, its loop nest, its rule and its code."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from polyfuse.display.programs.native_loops import as_python
from polyfuse.imperative.ir.statements import Line
from polyfuse.imperative.nests import SourceNest
from polyfuse.imperative.segments import Segment
from polyfuse.ir.kernel import Kernel
from polyfuse.program.steps import LaunchStep
from polyfuse.program.variants import typed_for_call
from polyfuse.runtime.symbols import traced_value
from polyfuse.runtime.variants import Variant


@dataclass(eq=False, repr=False)
class ListedLaunch:
    """One run of a kernel, or one loop nest of a segment."""

    lines: Sequence[Line]
    """The one that does the most work comes first."""
    why_apart: str = ""
    """Why it is not fused with the launches after it."""
    written: Kernel | None = None
    """Its kernel, before it was given layouts."""
    step: LaunchStep | None = None
    """None for native loops, and for a kernel that has not been planned."""
    segment: Segment | None = field(default=None, kw_only=True)
    nest: SourceNest | None = field(default=None, kw_only=True)
    number: int = field(default=0, kw_only=True)

    @property
    def variant(self) -> Variant | None:
        """It has the scheduled `kernel`, and its `source`."""
        return self.step.launcher.variant if self.step else None

    @property
    def kernel(self) -> Kernel | None:
        """The unscheduled kernel, which is what a recipe for this launch gets."""
        if self.step is None:
            return self.written
        return typed_for_call(self.step.variants.kernel, self.step.launcher.variant.signature)

    @property
    def sizes(self) -> dict[str, int]:
        """Of a plan that serves many sizes, those that it was traced for."""
        sizes = self.step.launcher.sizes if self.step else {}
        return {name: traced_value(size) for name, size in sizes.items()}

    @property
    def schedule(self) -> str:
        """What it is, and what scheduled it."""
        if self.variant:
            return f"a kernel, {_scheduler_of(self.variant.kernel)}"
        return "native loops" if self.nest else "a kernel, not scheduled yet"

    @property
    def loop_nest(self) -> str:
        kernel = self.variant.kernel if self.variant else self.written
        return str(kernel) if kernel else as_python(self.nest.loops if self.nest else ())

    @property
    def source(self) -> str:
        """For native loops, that of their whole segment."""
        owner = self.variant or self.segment
        return owner.source if owner else ""

    def __repr__(self) -> str:
        return f"<launch {self.number}: {self.schedule}>"


def _scheduler_of(kernel: Kernel) -> str:
    lines = [line.strip() for note in kernel.notes for line in note.splitlines()]
    applied = dict.fromkeys(x.removesuffix(" applied") for x in lines if x.endswith(" applied"))
    if not applied:
        return "with a schedule of its own" if kernel.steps else "left as written"
    # None stands for a value that the rule chooses.
    names = (re.sub(r"\w+=None,? ?|^Tuned: ", "", name) for name in applied)
    return f"scheduled by {', '.join(names).replace(', )', ')').replace('()', '')}"
