"""Host memory for outputs and temporaries.

A block that is fresh from the operating system takes a page fault per page, which can cost as much
as a streaming kernel itself. So the last few large blocks are kept, and reused once they are free.
One that is too large for that is kept for a moment, during which the system may take it back.
"""

from __future__ import annotations

import _thread
import mmap
import sys
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"

MAX_KEPT_BYTES = 64 << 20
LARGE_BYTES = 256 << 10
HUGE_IDLE_SECONDS = 1.0
_PAGE_BYTES = 4096
_BYTE = np.dtype(np.uint8)

# Each operation on a deque is atomic, and a block belongs to whoever pops it, so there is no lock.
_recent: deque[tuple[Array, int]] = deque()
"""The blocks that were handed out last, each with the start of its first page."""
_idle_huge: deque[mmap.mmap] = deque(maxlen=1)


def large_block(size: int) -> Array:
    """`size` uninitialised bytes."""
    return new_array(size, (size,), _BYTE)


def new_array(
    size: int, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0, strides: Any = None
) -> Array:
    """An array in a block of `size` bytes that starts a page. It is reused once no view is left."""
    if size > MAX_KEPT_BYTES and hasattr(mmap, "MADV_FREE"):
        return np.ndarray(shape, dtype, _huge_block(size), offset, strides)
    taken = _take_idle(size + _PAGE_BYTES) or _fresh_block(size + _PAGE_BYTES)
    array = np.ndarray(shape, dtype, taken[0], taken[1] + offset, strides)
    if LARGE_BYTES <= size <= MAX_KEPT_BYTES:
        _recent.append(taken)
    return array


def _references(taken: tuple[Array, int]) -> int:
    """Every view of a block refers to it."""
    return sys.getrefcount(taken[0])


_UNUSED = _references((np.empty(0), 0))


def _take_idle(size: int) -> tuple[Array, int] | None:
    """The one that was used last is the likeliest to be in a cache."""
    passed: list[tuple[Array, int]] = []
    try:
        while (taken := _recent.pop())[0].size != size or _references(taken) != _UNUSED:
            passed.append(taken)
        return taken
    except IndexError:
        return None
    finally:
        _recent.extend(reversed(passed))


def _fresh_block(size: int) -> tuple[Array, int]:
    with suppress(IndexError):
        while size >= LARGE_BYTES and kept_bytes() + size > MAX_KEPT_BYTES:
            _recent.popleft()
    block = np.empty(size, np.uint8)
    return block, -block.ctypes.data % _PAGE_BYTES


def kept_bytes() -> int:
    return sum(block.size for block, _ in _recent.copy())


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
