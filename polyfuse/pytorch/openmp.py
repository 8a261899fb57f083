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


@cache
def _team_starter() -> Any:
    """GNU's, LLVM's and Intel's runtimes all have it. None if PyTorch has no OpenMP."""
    return getattr(ctypes.CDLL(import_module("torch")._C.__file__), "GOMP_parallel", None)


@contextmanager
def on_pytorch_threads() -> Iterator[None]:
    """For the host's launches from this thread."""
    use_team = native_launcher().pf_host_use_team
    use_team(_team_starter())
    try:
        yield
    finally:
        use_team(None)
