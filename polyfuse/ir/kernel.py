"""The kernel: an immutable loopy translation unit, a loop order, and the steps that made them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from polyfuse.adapter.library import LoopyKeyBuilder, allow_hashing_bfloat16
from polyfuse.ir import limits
from polyfuse.ir.listing import format_nest
from polyfuse.ir.nest import Nest
from polyfuse.ir.steps import Steps


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """A loop kernel with one meaning. Make one with `make_kernel`; transforms return new ones.

    Statements run in the order of the unit's instruction list, and each statement's loops nest
    as they come in `loop_order`. That order can't live in loopy's own loop priorities, which
    accumulate and so would contradict the user's.

    It is called, and looked into, like loopy's `TranslationUnit`. `methods.py` adds that.
    """

    unit: Any
    loop_order: tuple[str, ...]
    steps: Steps = field(default_factory=Steps)
    notes: tuple[str, ...] = ()
    """What automatic scheduling and fusion decided, for `explain`."""

    def __post_init__(self) -> None:
        allow_hashing_bfloat16()

    @property
    def entry(self) -> Any:
        """The unit's loopy kernel."""
        return self.unit.default_entrypoint

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def inames(self) -> tuple[str, ...]:
        """The names of the loops, each after those that enclose it."""
        return self.loop_order

    @cached_property
    def nest(self) -> Nest:
        with limits.analysis_budget("Reading the kernel's loops"):
            nest = Nest.of(self.entry, self.loop_order)
        return replace(nest, callables=self.unit.callables_table)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything but the history. It is the same in every process."""
        return LoopyKeyBuilder()((self.unit, self.loop_order))

    def with_entry(self, entry: Any, loop_order: Any = None) -> Kernel:
        """A kernel with another loopy kernel inside. Nothing is checked."""
        order = self.loop_order if loop_order is None else tuple(loop_order)
        return replace(self, unit=self.unit.with_kernel(entry), loop_order=order)

    def with_history(self, steps: Steps, notes: tuple[str, ...]) -> Kernel:
        """The same kernel with other steps and notes. It keeps what was computed about it."""
        result = replace(self, steps=steps, notes=notes)
        vars(result).update({k: v for k, v in vars(self).items() if k in ("nest", "fingerprint")})
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.unit, self.loop_order, self.steps, self.notes)

    def update_persistent_hash(self, key_hash: Any, key_builder: Any) -> None:
        key_builder.rec(key_hash, self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __str__(self) -> str:
        with limits.analysis_budget("Printing the kernel"):
            return format_nest(self.nest)

    def __repr__(self) -> str:
        arguments = ", ".join(arg.name for arg in self.entry.args)
        return f"<polyfuse.Kernel {self.name}({arguments}), {len(self.steps)} steps>"
