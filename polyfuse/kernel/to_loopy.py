"""A kernel as an ordinary loopy kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.kernel.instructions import with_dependencies
from polyfuse.kernel.nest import Nest


def export(nest: Nest, loop_order: Sequence[str]) -> Any:
    priorities = frozenset(s.loops for s in nest.statements if len(s.loops) > 1)
    return with_dependencies(nest.kernel, chained=True).copy(loop_priority=priorities)
