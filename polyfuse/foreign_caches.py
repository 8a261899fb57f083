"""Keeps the disk caches of loopy, PyOpenCL and PoCL from breaking polyfuse, which needs none.

Loopy opens its caches while it is imported, and fails if one is damaged or read-only. So this
module must be imported before anything else that imports loopy.
"""

from __future__ import annotations

import atexit
import importlib
import os
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pyopencl as cl

problems: list[str] = []
"""To warn of. `errors` needs loopy, so it can't be imported yet."""


@cache
def _temporary_folder() -> str:
    folder, owner = tempfile.mkdtemp(prefix="polyfuse-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _import_despite_cache(module: str) -> None:
    try:
        importlib.import_module(module)
    except (sqlite3.Error, OSError) as error:
        problems.append(
            f"{module} can't open its own disk cache, the folder 'pytools' in the user's cache "
            f"folder ({error}). Using a temporary one. Delete it if it is damaged."
        )
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{module}.")]:
            del sys.modules[name]
        before = os.environ.get("XDG_CACHE_HOME")
        os.environ["XDG_CACHE_HOME"] = _temporary_folder()
        try:
            importlib.import_module(module)
        finally:
            del os.environ["XDG_CACHE_HOME"]
            os.environ.update({} if before is None else {"XDG_CACHE_HOME": before})


def give_pocl_a_writable_cache() -> None:
    """PoCL builds in its cache folder, and offers no device if it can't write there."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("POCL_CACHE_DIR") or Path(user_cache, "pocl")).absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        os.environ["POCL_CACHE_DIR"] = _temporary_folder()


@contextmanager
def without_pyopencl_cache() -> Iterator[None]:
    """PyOpenCL would cache each binary, and a Python wrapper for each function."""
    before, cl._PYOPENCL_NO_CACHE = cl._PYOPENCL_NO_CACHE, True
    try:
        yield
    finally:
        cl._PYOPENCL_NO_CACHE = before


# The wrappers' cache exists only if their module is first imported while caching is on.
_import_despite_cache("pyopencl.invoker")
_import_despite_cache("loopy")
