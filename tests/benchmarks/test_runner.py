"""The benchmarks still run. Their times are not judged here."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import programs
from benchmarks.workload import close_to


def test_the_runner_prints_and_saves_a_comparison(tmp_path):
    options = ["--quick", "--filter", "RMS", "--peers", "NumPy", "--cache", tmp_path]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.run", "fusion", *options, "--output", tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert "| RMS norm, 3002x1103 |" in result.stdout, result.stderr
    row = json.loads((tmp_path / "results.json").read_text())["suites"]["fusion"][0]
    assert set(row["details"]["seconds"]) == {"polyfuse", "polyfuse on PyOpenCL", "NumPy"}
    assert (tmp_path / "speedups.png").stat().st_size
    assert "| RMS norm, 3002x1103 |" in (tmp_path / "tables.md").read_text()


@pytest.mark.parametrize("wrong", [abs, np.float64, lambda x: x[:1], lambda x: x * np.nan])
def test_a_wrong_result_is_not_timed(wrong):
    x = np.array([-1, 2], np.float32)
    check = close_to(lambda x: x, 1e-5)(x)
    check(x)
    with pytest.raises(AssertionError):
        check(wrong(x))


def test_the_specialisation_pass_is_timed(monkeypatch):
    """It calls the package's internals, which change freely."""
    monkeypatch.setattr(programs, "CALLS", (4, 6))
    assert [seconds > 0 for seconds in programs.time_passes()] == [True, True]
