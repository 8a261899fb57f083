import gc
import threading
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np

import polyfuse as pf
from polyfuse.runtime import memory


def test_a_block_is_reused_only_when_no_view_of_it_is_left():
    size = memory.LARGE_BYTES + 8
    block = memory.large_block(size)
    address, view = block.ctypes.data, np.ndarray((4,), float, block.view(float))[1:].T
    del block
    other = memory.large_block(size)
    assert other.ctypes.data != address
    del view
    assert memory.large_block(size).ctypes.data == address


def test_idle_memory_is_bounded():
    blocks = [memory.large_block(megabytes << 20) for megabytes in (30, 31, 32, 33, 200)]
    del blocks
    assert 0 < memory.kept_bytes() <= memory.MAX_KEPT_BYTES


def test_a_huge_block_serves_the_next_call_and_is_then_freed(monkeypatch):
    waited, freed = threading.Event(), threading.Event()
    monkeypatch.setattr(memory, "time", SimpleNamespace(sleep=lambda seconds: waited.wait()))
    size = memory.MAX_KEPT_BYTES + 1
    view = memory.large_block(size)[1:]
    block = weakref.ref(view.base.base.obj, lambda gone: freed.set())
    assert not np.shares_memory(view, memory.large_block(size))
    del view
    assert memory.large_block(size).base.base.obj is block()
    waited.set()
    assert freed.wait(600)


def test_calls_with_ever_new_sizes_do_not_accumulate_memory():
    run, x = pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]")), np.ones(3000)

    def memory_after(sizes):
        for n in sizes:
            run(x=x[:n])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run(x=x)
    tracemalloc.start()
    early, late = memory_after(range(512)), memory_after(range(512, 2560))
    tracemalloc.stop()
    assert late < early + 100_000
