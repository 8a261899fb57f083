"""The disk cache: one checksummed file per entry, replaced atomically and evicted by last use."""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import islpy.version
import numpy as np
import platformdirs
import pymbolic.version
import pyopencl
from pytools.persistent_dict import KeyBuilder

from polyfuse.adapter.library import DATA_MODEL_VERSION
from polyfuse.errors import CacheMissError, first_line, warn, warn_once

DEFAULT_MAX_MB = 512
_OFF_SWITCHES = ("POLYFUSE_NO_CACHE", "LOOPY_NO_CACHE", "CG_NO_CACHE")
_ABORT_SWITCHES = ("POLYFUSE_ABORT_ON_CACHE_MISS", "LOOPY_ABORT_ON_CACHE_MISS")
_ENTRY, _FACT, _DRAFT = ".kernel", ".fact", ".draft"
# The folder may be shared with other files, so only names of this form are ever deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.kernel|\.fact|\w*\.draft)")
_CHECKSUM_BYTES = 32
_ABANDONED_AFTER_SECONDS = 3600

_Fact = TypeVar("_Fact")
_enabled: bool | None = None


def set_caching_enabled(flag: bool) -> None:
    """Turn the disk cache on or off for this process, whatever the environment says."""
    global _enabled
    _enabled = bool(flag)


class CacheMode:
    """Turns the disk cache on or off inside a `with` block."""

    def __init__(self, enabled: bool) -> None:
        self._wanted = enabled
        self._before: list[bool | None] = []

    def __enter__(self) -> None:
        self._before.append(_enabled)
        set_caching_enabled(self._wanted)

    def __exit__(self, *exception: object) -> None:
        global _enabled
        _enabled = self._before.pop()


def _switched_on(names: tuple[str, ...]) -> str | None:
    off = ("", "0", "false", "f", "no", "n", "off")
    return next((n for n in names if os.environ.get(n, "").strip().lower() not in off), None)


def is_enabled() -> bool:
    return _switched_on(_OFF_SWITCHES) is None if _enabled is None else _enabled


def directory() -> Path:
    chosen = os.environ.get("POLYFUSE_CACHE_DIR")
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_dir("polyfuse")))


def max_bytes() -> int:
    text = os.environ.get("POLYFUSE_CACHE_MAX_MB") or str(DEFAULT_MAX_MB)
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 2**20)
    warn_once(f"POLYFUSE_CACHE_MAX_MB={text!r} is not a size. Using {DEFAULT_MAX_MB}.")
    return DEFAULT_MAX_MB * 2**20


def _own_source_digest() -> str:
    """The version number alone would keep stale entries alive in a checkout that is edited."""
    digest = hashlib.sha256()
    # Every process pays for this, and pathlib would take half as long again.
    for folder, _, names in sorted(os.walk(Path(__file__).parent.parent)):
        for name in sorted(name for name in names if name.endswith(".py")):
            with suppress(OSError), open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


# Taken at import, so that it describes the code that is running.
_SOFTWARE = (
    _own_source_digest(),
    sys.version,
    DATA_MODEL_VERSION,
    islpy.version.VERSION_TEXT,
    pymbolic.version.VERSION_TEXT,
    pyopencl.VERSION_TEXT,
    np.__version__,
)


def key_for(*parts: Any) -> str:
    """A digest of `parts` and of the software's versions. It is the same in every process."""
    return hashlib.sha256(KeyBuilder()((_SOFTWARE, parts)).encode()).hexdigest()


def load(key: str, suffix: str = _ENTRY) -> Any:
    """The entry, or None if there is none that can be used."""
    path = directory() / f"{key}{suffix}"
    try:
        content = path.read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != _checksum(key, payload):
            raise ValueError("its checksum is wrong")
        entry = pickle.loads(payload)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # Unpickling can raise anything.
        warn(f"The cache entry {path} can't be used ({first_line(error)}). Rebuilding it.")
        return None
    with suppress(OSError):
        os.utime(path)
    return entry


def allow_miss(what: str) -> None:
    """Raise if the environment forbids building what the cache lacks."""
    switch = _switched_on(_ABORT_SWITCHES)
    if switch and is_enabled():
        raise CacheMissError(
            f"{what} is not in the cache at {directory()}, and {switch} forbids building it. "
            f"Run once without {switch}."
        )


def store(key: str, entry: Any, suffix: str = _ENTRY) -> None:
    folder = directory()
    try:
        payload = pickle.dumps(entry, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return warn_once(f"A kernel can't be cached: {first_line(error)}")
    try:
        # Entries hold code that will be run, so others must not be able to write them.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(_DRAFT, key, folder)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            # Another process may clear the cache at any moment.
            with suppress(FileNotFoundError):
                os.replace(draft, folder / f"{key}{suffix}")
        finally:
            Path(draft).unlink(missing_ok=True)
        if suffix == _ENTRY:
            _evict()
    except OSError as error:
        warn_once(
            f"Can't write to the cache at {folder} ({error.strerror}), so each process will "
            "rebuild its kernels. Set POLYFUSE_CACHE_DIR to a writable folder."
        )


def remembered(question: tuple[Any, ...], find: Callable[[], _Fact]) -> _Fact:
    """A result that spares a warm start some work. Unlike a kernel, it may always be found anew."""
    if not is_enabled():
        return find()
    key = key_for(*question)
    if (fact := load(key, _FACT)) is None:
        store(key, fact := find(), _FACT)
    return fact


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _files() -> dict[Path, os.stat_result]:
    found = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for path in directory().iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    found[path] = path.stat()
    return found


def _evict() -> None:
    room = max_bytes()
    for path, status in sorted(_files().items(), key=lambda item: -item[1].st_mtime_ns):
        if path.suffix != _DRAFT:
            room -= status.st_size
            is_stale = room < 0
        else:
            is_stale = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
        if is_stale:
            path.unlink(missing_ok=True)


def usage() -> tuple[int, int]:
    """The number of compiled kernels, and the size in bytes of all that is kept."""
    kept = {path: status.st_size for path, status in _files().items() if path.suffix != _DRAFT}
    return sum(path.suffix == _ENTRY for path in kept), sum(kept.values())


def clear() -> None:
    for path in _files():
        path.unlink(missing_ok=True)
