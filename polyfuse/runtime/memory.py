"""Host memory for outputs and temporaries.

A block that is fresh from the operating system takes a page fault per page, which can cost as much
as a streaming kernel itself. So the last few large blocks that were freed are kept for reuse.
One that is too large for that is kept for a moment, during which the system may take it back.
"""

from __future__ import annotations

import _thread
import mmap
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"

MAX_IDLE_BYTES = 64 << 20
LARGE_BYTES = 256 << 10
HUGE_IDLE_SECONDS = 1.0
_PAGE_BYTES = 4096

# Finalizers run in any thread, even inside `large_block`, so a lock could deadlock. Each operation
# on a deque is atomic, and a block belongs to whoever pops it.
_idle: deque[Array] = deque()
_idle_huge: deque[mmap.mmap] = deque(maxlen=1)


def large_block(size: int) -> Array:
    """`size` uninitialised bytes at the start of a page. They are reused once no view is left."""
    if size > MAX_IDLE_BYTES and hasattr(mmap, "MADV_FREE"):
        return _huge_block(size)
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


def _huge_block(size: int) -> Array:
    block = None
    with suppress(IndexError):
        block = _idle_huge.pop()
    if block is None or len(block) != size:
        del block
        try:
            block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"Can't allocate {size:,} bytes.") from error
        with suppress(OSError, AttributeError):
            block.madvise(mmap.MADV_HUGEPAGE)
    lease = np.frombuffer(block, np.uint8)
    weakref.finalize(lease, _linger, block).atexit = False
    return lease


def _linger(block: mmap.mmap) -> None:
    def drop_later(idle: weakref.ref[mmap.mmap]) -> None:
        time.sleep(HUGE_IDLE_SECONDS)
        with suppress(ValueError):
            _idle_huge.remove(idle())  # type: ignore[arg-type]

    with suppress(OSError, RuntimeError):
        block.madvise(mmap.MADV_FREE)
        # Unlike `threading`, this takes no lock.
        _thread.start_new_thread(drop_later, (weakref.ref(block),))
        _idle_huge.append(block)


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
