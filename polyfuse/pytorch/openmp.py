"""Running launches on PyTorch's own threads.

After each of PyTorch's operators those spin for milliseconds, on the cores that a launch needs.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from polyfuse.runtime.host.commands import native_launcher
from polyfuse.runtime.variants import building


@cache
def _functions() -> tuple[Any, Any]:
    """The launcher's, and that which starts a team in GNU's, LLVM's and Intel's OpenMP, if any."""
    torch = ctypes.CDLL(import_module("torch")._C.__file__)
    with building:
        return native_launcher().pf_host_use_team, getattr(torch, "GOMP_parallel", None)


@contextmanager
def on_pytorch_threads() -> Iterator[None]:
    """For the host's launches from this thread."""
    use_team, start_team = _functions()
    use_team(start_team)
    try:
        yield
    finally:
        use_team(None)
