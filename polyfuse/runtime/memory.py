"""Host memory for outputs and temporaries.

A block that is fresh from the operating system takes a page fault per page, which can cost as much
as a streaming kernel itself. So the last few large blocks that were freed are kept for reuse.
"""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"

MAX_IDLE_BYTES = 64 << 20
LARGE_BYTES = 256 << 10
_PAGE_BYTES = 4096

# Finalizers run in any thread, even inside `large_block`, so a lock could deadlock. Each operation
# on a deque is atomic, and a block belongs to whoever pops it.
_idle: deque[Array] = deque()


def large_block(size: int) -> Array:
    """`size` uninitialised bytes at the start of a page. They are reused once no view is left."""
    block = _take_idle(size)
    if block is None:
        padded = np.empty(size + _PAGE_BYTES, np.uint8)
        start = -padded.ctypes.data % _PAGE_BYTES
        block = padded[start : start + size]
    # NumPy makes a view of a view refer to the owner. The memoryview makes `lease` that owner.
    lease = np.frombuffer(block.data, np.uint8)
    if size <= MAX_IDLE_BYTES:
        weakref.finalize(lease, _give_back, block).atexit = False
    return lease


def _take_idle(size: int) -> Array | None:
    with suppress(IndexError):
        for _ in range(len(_idle)):
            block = _idle.pop()
            if block.size == size:
                return block
            _idle.appendleft(block)
    return None


def _give_back(block: Array) -> None:
    _idle.append(block)
    with suppress(IndexError):
        while idle_bytes() > MAX_IDLE_BYTES:
            _idle.popleft()


def idle_bytes() -> int:
    return sum(block.size for block in _idle.copy())


def allocate(elements: int, dtype: np.dtype[Any], *, zeroed: bool) -> Array:
    if zeroed:
        return np.zeros(elements, dtype)
    size = elements * dtype.itemsize
    return large_block(size).view(dtype) if size >= LARGE_BYTES else np.empty(elements, dtype)
