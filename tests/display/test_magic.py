import numpy as np
import pytest
from IPython.core.error import UsageError

import polyfuse as pf

CELL = "{[i]: 0<=i<n}\ny[i] = 2*x[i]\n"


def test_a_cell_becomes_a_named_kernel(shell):
    shell.run_line_magic("load_ext", "polyfuse")
    cell = (
        "# Two domains.\n[n] -> {[i]:\n 0<=i<n}\n{[j]: 0<=j<i}\n\ny[i] = sum(j, a[j]*b[j]) {id=n}"
    )
    result = shell.run_cell_magic("kernel", 'dots --dtype a,b=float32 --assume "n > 1"', cell)
    expected = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: 0<=j<i}"],
        "y[i] = sum(j, a[j]*b[j]) {id=n}",
        name="dots",
        assumptions="n > 1",
    )
    assert result is shell.user_ns["dots"]
    assert result == pf.add_dtypes(expected, {"a,b": np.float32})
    assert shell.run_cell_magic("kernel", "", CELL) is shell.user_ns["knl"]


@pytest.mark.parametrize(
    ("line", "cell", "message"),
    [
        ("k", "y[i] = 0 {id=a}", "needs a domain"),
        ("k", "{[i]: 0<=i<n}\n", "and then instructions"),
        ("k", "{[i]: 0<=i<n}\ny[i] = = 2", "syntax error"),
        ("k", "{[i]: 0<=i<n\ny[i] = x[i] {id=a}", "`{.i.: 0<=i<n` has no closing brace"),
        ("k", "{[i]: 0<=i<n}\n{[j]: 0<=j<n\ny[i] = sum(j, x[j])", "0<=j<n` has no closing"),
        ("k", "{[i]: 0<=i<n}\ny[i] = sqr(x[i])", "Did you mean 'sqrt'"),
        ("k", "{[i,j]: 0<=i,j<n}\ny[i] = smu(j, x[j])", "Did you mean 'sum'"),
        ("for", CELL, "name of a variable"),
        ("k --dtype x=real", CELL, "NumPy type"),
        ("k --dtype z=float32", CELL, "'z'"),
        ("k --assume 'n", CELL, "quotation"),
        ("k --fast", CELL, "unrecognized"),
    ],
)
def test_a_bad_cell_binds_nothing(shell, line, cell, message):
    shell.run_line_magic("load_ext", "polyfuse")
    with pytest.raises(UsageError, match=message):
        shell.run_cell_magic("kernel", line, cell)
    assert "k" not in shell.user_ns
