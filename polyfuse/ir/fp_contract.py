"""The permission to contract any product and sum into a multiply-add, as C's FP_CONTRACT gives."""

from __future__ import annotations

from typing import Any

from pytools.tag import Tag, tag_dataclass

from polyfuse.ir.kernel import Kernel


@tag_dataclass
class FPContract(Tag):
    """On a loopy kernel. So it outlasts scheduling, and is a part of the fingerprint."""


def with_fp_contract(kernel: Kernel) -> Kernel:
    return kernel.with_entry(kernel.entry.copy(tags=kernel.entry.tags | {FPContract()}))


def has_fp_contract(entry: Any) -> bool:
    return FPContract() in entry.tags
