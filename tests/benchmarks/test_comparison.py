"""What becomes of peers that are slow, wrong or broken, and of a run that is interrupted."""

import os
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks import pages, report
from benchmarks.comparison import Measurement, mean_row, measure
from benchmarks.harness import Options
from benchmarks.workload import OPENCL, OWN, Workload, called, close_to


def workloads(options):
    implementations = {
        OWN: called(np.negative),
        "quick": called(np.negative),
        "endless": lambda x: partial(time.sleep, 1000),
        "wrong": called(np.positive),
        "crashing": lambda x: os._exit(3),
    }
    check = close_to(np.negative, 1e-9)
    for name in ("first", "second"):
        yield Workload(name, lambda: [np.ones(3)], implementations, check, has_compiled_peers=True)


def test_each_peer_is_accounted_for_and_a_run_resumes(tmp_path):
    options = Options(rounds=2, quick=True, cache=str(tmp_path), output=str(tmp_path))
    run = measure(workloads, options)
    first = next(run)
    run.close()
    again, second = measure(workloads, replace(options, resume=True))
    assert again.figures() == first.figures()
    for each in (first, second):
        rounds = {name: len(times) for name, times in each.seconds.items()}
        assert rounds == {OWN: 2, OPENCL: 2, "quick": 2}
        assert list(each.slower_than) == ["endless"]
        assert each.missing == {"wrong": "wrong result", "crashing": "exit code 3"}
    (own,) = measure(workloads, replace(options, own=True, filter="first", rounds=1))
    assert len(own.seconds[OWN]) == len(own.seconds[OPENCL]) == 1
    assert own.of_peers().figures() == first.of_peers().figures()
    text = report.section("suite", [first.row()])
    assert "(quick; without wrong, crashing)" in text and "| over " in text


def test_the_mean_is_against_each_workloads_fastest_peer():
    first, second = workloads(Options())
    measurements = [
        Measurement(first, {OWN: [1], OPENCL: [0.5], "a": [8], "b": [20]}),
        Measurement(second, {OWN: [2], "a": [30], "b": [1]}),
    ]
    assert mean_row("all", measurements, 1.5).result == "2.00x, least 0.50x (second)"
    assert mean_row("all", measurements, 1.5).met
    assert not mean_row("all", measurements, 1.5, least=0.9).met


def test_only_whole_suites_are_published_and_between_their_marks(tmp_path):
    (tmp_path / "doc").mkdir()
    marked = "<!-- measured: {} -->\nstale\n<!-- end -->\n".format
    (tmp_path / "README.md").write_text(marked("summary"))
    (tmp_path / "doc/benchmarks.md").write_text(f"{marked('ran')}text\n{marked('other')}")
    found = Measurement(next(workloads(Options())), {OWN: [1], OPENCL: [2], "quick": [3]})
    options, rows = Options(output=str(tmp_path)), [found.row(), mean_row("all", [found])]
    report.save("a machine", replace(options, quick=True), "ran", rows)
    with pytest.raises(SystemExit, match="--quick"):
        pages.publish(tmp_path, tmp_path)
    report.save("a machine", options, "ran", rows)
    pages.publish(tmp_path, tmp_path)
    assert "| 3.00x | 3.00x (first) | 1.50x |" in (tmp_path / "README.md").read_text()
    page = (tmp_path / "doc/benchmarks.md").read_text()
    assert "| first | 1 s | 3 s (quick) | 3.00x | 2 s, 1.50x |" in page
    assert page.count("stale") == 1 and page.endswith(f"text\n{marked('other')}")
