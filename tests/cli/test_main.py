import subprocess
import sys

import pytest

import polyfuse as pf
from polyfuse.cli.main import main
from polyfuse.runtime import cache
from polyfuse.runtime.devices import get_device


def test_version_as_a_module():
    command = [sys.executable, "-m", "polyfuse", "--version"]
    assert subprocess.check_output(command, text=True) == f"polyfuse {pf.__version__}\n"


@pytest.mark.parametrize("argv", [[], ["cache"], ["dmeo"], ["demo", "--rows", "0"]])
def test_wrong_usage(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)


def test_devices(capsys, monkeypatch):
    assert main(["devices"]) == 0
    out = capsys.readouterr().out
    assert get_device("cpu").name in out and "Kernels run on host" in out
    monkeypatch.setenv("POLYFUSE_DEVICE", "abacus")
    assert main(["devices"]) == 1
    assert "No device matches" in capsys.readouterr().err


def test_cache_info_and_clear(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("POLYFUSE_CACHE_DIR", str(tmp_path / "new"))
    assert main(["cache", "info"]) == 0
    assert "entries: 0" in capsys.readouterr().out
    cache.store(cache.key_for(), "entry")
    assert main(["cache", "info"]) == 0
    assert "entries: 1" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert cache.usage() == (0, 0)


def test_demo(capsys):
    assert main(["demo", "--rows", "9", "--columns", "70"]) == 0
    output = capsys.readouterr().out
    assert output.count("It matches NumPy") == 3
    assert "# proved" in output
    assert "IllegalTransform: prioritize_loops" in output
    table = [line.split() for line in output.splitlines()[-3:]]
    assert [row[0] for row in table] == ["bias_gelu", "softmax", "layer_norm"]
