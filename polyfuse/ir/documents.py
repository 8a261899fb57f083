"""Reading and writing the versioned JSON files that users keep."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from polyfuse.errors import PolyfuseError

T = TypeVar("T")


def write_whole(path: str | os.PathLike[str], text: str, failure: type[PolyfuseError]) -> None:
    """An existing file is replaced whole or not at all."""
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".polyfuse-") as folder:
            draft = Path(folder, "draft.json")
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
    except OSError as error:
        raise failure(f"Can't write {path}: {error.strerror}.") from error


def read_json(
    path: str | os.PathLike[str], read: Callable[[Any], T], what: str, failure: type[PolyfuseError]
) -> T:
    """What `read` makes of the file. It raises a `ValueError` that says what is wrong."""
    try:
        # From bytes, json detects a byte-order mark and UTF-16 by itself.
        return read(json.loads(Path(path).read_bytes()))
    except OSError as error:
        raise failure(f"Can't read {path}: {error.strerror}.") from error
    except json.JSONDecodeError as error:
        raise failure(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise failure(f"Can't load {what} from {path}: {error}.") from error


def require_format(document: Any, name: str, newest: int) -> None:
    if not isinstance(document, dict) or document.get("format") != name:
        raise ValueError(f'it lacks "format": "{name}"')
    require_version(document.get("version"), newest)


def require_version(version: Any, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}, which is not a positive integer")
    if version > newest:
        raise ValueError(
            f"it has format version {version}, from a newer polyfuse, and this one reads up to "
            f"version {newest}. Upgrade polyfuse"
        )
