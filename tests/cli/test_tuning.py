import sys
from pathlib import Path

import pytest

from polyfuse.cli.main import main

FILE = """
import polyfuse as pf

knl = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", name="double")

def split(knl, tile):
    return pf.split_iname(knl, "i", tile)

@pf.recipe(tile=[8, 0])
def blocks(knl, tile):
    return split(knl, tile)

@pf.jit
def norms(x):
    return (x * x).sum(1)
"""


def test_tune_export_import_and_list(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("k.py").write_text(FILE)

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    output = run("tune k.py --recipe k.py --size n=50 --dtype float64 --workers 1 --export w.json")
    assert "Winner: blocks(tile=8)" in output and "1 ok, 1 illegal" in output
    assert "Exported 1 winner to w.json" in output
    monkeypatch.setenv("POLYFUSE_TUNING_DB", "other.sqlite")
    assert "0 winners" in run("winners list")
    assert "Imported 1 winner" in run("winners import w.json")
    assert "double at n=50, float64" in run("winners list")
    assert "imported" in run("tune k.py --recipe k.py --size n=50 --dtype float64 --trials all")
    assert "Not tuned: its rule has no parameter" in run("tune k.py:norms --shape x=40,50")
    assert "not valid JSON" in run("winners export k.py", 1)
    assert "@pf.recipe" in run("tune k.py --recipe k.py:split --size n=50", 1)
    with pytest.raises(SystemExit):
        run("tune k.py")
    assert "--size n=..." in capsys.readouterr().err
