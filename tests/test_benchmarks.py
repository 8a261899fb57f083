"""The benchmarks still run. Their times are not judged here."""

import subprocess
import sys
from pathlib import Path


def test_the_runner_prints_a_row():
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.run", "overhead", "--rounds", "1"],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines()[-1].startswith("| a call on 16 floats |"), result.stderr
