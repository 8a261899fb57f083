"""What can be checked of the GPU suite without a GPU."""

import json
import sys

import polyfuse as pf
from benchmarks import gpu
from benchmarks.gpu_cases import CASES, COPY, Case, floats
from benchmarks.harness import Options
from polyfuse.runtime.cuda import device as cuda_device
from tests.cuda.conftest import machine  # noqa: F401


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    def no_gpu():
        raise pf.DeviceError("No GPU was found.")

    monkeypatch.setattr(cuda_device, "count_gpus", no_gpu)
    assert list(gpu.rows(Options())) == []
    assert capsys.readouterr().err == "The GPU suite is skipped. No GPU was found.\n"


def test_a_dry_run_saves_each_row_and_goes_on_after_a_failure(monkeypatch, tmp_path, machine):  # noqa: F811
    wrong = Case(lambda x: 2 * x, lambda n: floats((n,)), abs, reference=abs)
    monkeypatch.setattr(gpu, "CASES", {"wrong": wrong, "gated": CASES["gated activation"]})
    monkeypatch.setattr(gpu, "_open", lambda is_emulated: (sys.modules["cupy"], None))
    monkeypatch.setattr(gpu, "in_new_process", lambda function, *given, **_: function(*given))
    assert gpu.main(["--emulate", "--rounds", "1", "--output", str(tmp_path)]) == 1
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert [row["measured"] for row in rows[:4]] == ["Emulated GPU", "failed", "right", "failed"]
    assert rows[4]["details"]["gpu_seconds"].keys() == {"polyfuse", COPY}
    assert "wrong, by" in (tmp_path / "table.md").read_text()


def test_nothing_starts_after_the_deadline():
    assert gpu._apart(0, True, False, 0, ("sum", 8)).result == "time ran out"


def test_each_kind_of_case_has_its_own_yardstick():
    seconds = {"polyfuse": 4.0, "cuBLAS": 3.0, "torch.compile": 1.0, COPY: 3.2}
    product = gpu.row("", CASES["float16 matmul"], seconds, {})
    assert (product.result, product.met) == ("75% of cuBLAS", True)
    gemv = gpu.row("", CASES["GEMV"], seconds, {})
    assert (gemv.result, gemv.met) == ("80% of copy bandwidth", False)
