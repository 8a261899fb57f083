"""What every suite shares: the options, a row of the report, and a process per measurement.

The worker threads of OpenBLAS, OpenMP and PoCL keep spinning after a call, and would slow
whatever was timed next in the same process.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Options:
    rounds: int = 3
    """How often each measurement is made."""
    quick: bool = False
    """Smaller sizes and shorter timings. The targets are not meant for these."""
    filter: str = ""
    """A regular expression that picks workloads by name."""
    peers: str = ""
    """A regular expression that picks peers by name."""
    cache: str = ""
    """A folder that keeps polyfuse's builds from run to run. Cold times are then not measured."""
    peer_cache: str = "build/peers"
    """The folder that keeps the peers' builds, and the results that loops are checked against."""
    output: str = ""
    """The folder for the report."""
    resume: bool = False
    """Take the comparisons that `output` has already, and make only the others."""
    own: bool = False
    """Take the peers' times that `output` has already, and measure polyfuse again."""
    opencl: bool = True
    """Time polyfuse through PyOpenCL too."""
    npbench: str = ""
    """A checkout of NPBench."""
    dace: str = ""
    """A Python that has DaCe."""

    def wants(self, name: str) -> bool:
        return re.search(self.filter, name) is not None


@dataclass(frozen=True)
class Row:
    """One line of the report."""

    name: str
    measured: str
    baseline: str
    result: str
    target: str = ""
    met: bool = True
    details: Mapping[str, Any] = field(default_factory=dict)
    """The numbers behind it, for the JSON report and the plot."""


def in_new_process(
    function: Callable[..., Any], *arguments: Any, timeout: Any = None, **environment: str
) -> Any:
    """Call a top-level function. Its arguments and its result travel as JSON."""
    request = json.dumps([function.__module__, function.__name__, arguments])
    output = subprocess.run(
        [sys.executable, "-m", "benchmarks.harness", request],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=timeout,
    ).stdout
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    module, name, values = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), name)(*values)))
