"""A loopy kernel's domains and assumptions as isl sets. Loopy's next release uses namedisl's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def domains_of(kernel: Any) -> Sequence[Any]:
    return kernel.domains


def assumptions_of(kernel: Any) -> Any:
    return kernel.assumptions


def with_sets(kernel: Any, **fields: Any) -> Any:
    """`kernel.copy`, where `domains` or `assumptions` are among the fields."""
    return kernel.copy(**fields)
