"""Measuring things, each in a process of its own.

The worker threads of OpenBLAS, OpenMP and PoCL keep spinning after a call, and would slow
whatever was timed next.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Row:
    """One line of the report."""

    name: str
    measured: str
    baseline: str
    result: str
    target: str
    met: bool


def in_new_process(function: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    """Call a top-level function. Its arguments and its result travel as JSON."""
    request = json.dumps([function.__module__, function.__name__, arguments])
    output = subprocess.run(
        [sys.executable, "-m", "benchmarks.harness", request],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    module, name, values = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), name)(*values)))
