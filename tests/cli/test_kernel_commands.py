import sys
from pathlib import Path

import pytest

import polyfuse as pf
from polyfuse.cli.main import main

FILES = {
    "one.py": """
import polyfuse as pf

knl = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = alpha*x[ix[i]]", name="gather")
if __name__ == "__main__":
    raise SystemExit("only for scripts")
""",
    "two.py": """
import polyfuse as pf
from one import knl

def make():
    return pf.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + 1", name="recurrence")

recurrence = make()
""",
    "recipes.py": """
import numpy as np
import polyfuse as pf

@pf.recipe(tile=[8, 16])
def spread(knl, tile):
    return pf.split_iname(knl, "i", tile, outer_tag="g.0")

def in_double(knl):
    return pf.add_dtypes(knl, {"x": np.float64})

def wrong(knl):
    return pf.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + 2")
""",
    "jitted.py": """
import polyfuse as pf

run = pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", name="twice"))
traced = pf.jit(lambda x: 2 * x)
""",
    "broken.py": "x = 1\ny = x / 0\n",
    "empty.py": "",
}


@pytest.fixture
def polyfuse(tmp_path, monkeypatch, capsys):
    """Runs a command line among `FILES`, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        Path(name).write_text(text)

    def run(line, status=0):
        found = main(line.split())
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    yield run
    sys.modules.pop("one", None)


def test_run_shows_outputs_and_time(polyfuse):
    output = polyfuse("run one.py --auto --size n=100 --dtype float64")
    assert "n=100" in output
    assert "y: float64[100]" in output
    assert "time per call" in output


def test_check_lists_the_steps_of_a_recipe(polyfuse):
    output = polyfuse("check one.py --recipe recipes.py --set tile=16 --size n=100")
    assert 'split_iname("i", 16, outer_tag="g.0")  # proved' in output
    assert "Results match" in output


def test_check_fails_on_an_illegal_step(polyfuse):
    error = polyfuse("check two.py:recurrence --recipe recipes.py:spread", status=1)
    assert error.startswith("IllegalTransform")
    assert "recipes.py, line 7" in error


def test_check_fails_on_a_mismatch(polyfuse):
    assert "MismatchError" in polyfuse("check two.py:make --recipe recipes.py:wrong", status=1)


def test_saved_steps_are_checked_again(polyfuse):
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]")
    pf.split_iname(kernel, "i", 4, outer_tag="g.0").steps.save("steps.json")
    assert "i_outer" in polyfuse("emit one.py --steps steps.json")
    assert "IllegalTransform" in polyfuse("check two.py:make --steps steps.json", status=1)


def test_emit_takes_types_and_sizes(polyfuse):
    assert "double" not in polyfuse("emit one.py")
    assert "double" in polyfuse("emit one.py --dtype x,alpha=float64")
    assert "double" in polyfuse("emit one.py --recipe recipes.py:in_double")
    assert "12345" in polyfuse("emit one.py --size n=12345")
    assert "12000" in polyfuse("emit one.py --size n=1.2e4")


def test_emit_schedules_for_the_sizes_that_it_fixes(polyfuse):
    Path("sums.py").write_text(
        "import polyfuse as pf\n"
        'knl = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, x[i,j])")\n'
        "short = pf.fix_parameters(knl, m=8)"
    )
    line = "emit --auto --target cuda sums.py:"
    assert polyfuse(f"{line}knl --size m=8") == polyfuse(f"{line}short")


def test_a_jitted_kernel_stands_for_its_kernel(polyfuse):
    assert "twice" in polyfuse("emit jitted.py") == polyfuse("emit jitted.py:run")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("emit absent.py", "There is no file absent.py"),
        ("emit empty.py", "empty.py has no kernel"),
        ("emit two.py", "has the kernels knl, recurrence. Choose one"),
        ("emit two.py:recurence", "Did you mean 'recurrence'"),
        ("emit broken.py", "broken.py, line 2: ZeroDivisionError"),
        ("emit recipes.py:spread", "Pass it with --recipe"),
        ("emit jitted.py:traced", "is a NumPy function"),
        ("emit one.py --recipe spread", "Name a recipe as FILE.py[:name]"),
        ("emit one.py --recipe one.py:knl", "not a recipe"),
        ("emit one.py --recipe recipes.py --set tlie=4", "'tile'"),
        ("emit one.py --steps absent.json", "Can't read absent.json"),
        ("emit one.py --target hip", "The choices are: c, cuda, opencl"),
        ("run one.py --size m=3", "no argument 'm'"),
    ],
)
def test_errors_are_short(polyfuse, line, message):
    error = polyfuse(line, status=1)
    assert message in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    "options", ["--auto --steps s.json", "--set tile=8", "--size n", "--size n=1.5", "--dtype real"]
)
def test_wrong_usage(polyfuse, options):
    with pytest.raises(SystemExit, match="2"):
        polyfuse(f"run one.py {options}")
