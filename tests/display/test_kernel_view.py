import loopy as lp
import numpy as np
import pytest
from IPython.lib.pretty import pretty

import polyfuse as pf
from polyfuse.ir.steps import Step, Steps
from tests.scheduled_kernels import CASES

ROWS = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, x[i,j])", name="rows")
MARKUP = "<img src=x onerror=alert(1)>&amp;"


def test_a_kernel_shows_its_nest_its_steps_and_its_source(page):
    with pf.unchecked():
        kernel = pf.tag_inames(pf.tag_inames(ROWS, "i:g.0"), "j:vec")
    kernel = pf.assume(kernel, "n > 2")
    shown = page(kernel)
    assert str(kernel) in shown.text
    assert "Over groups: i. In vector lanes: j." in shown.text
    assert '2tag_inames("j:vec")asserted3assume("n > 2")proved' in shown.text
    assert "with x as float32" in shown.text
    source = pf.generate_code(pf.add_dtypes(kernel, {"x": np.float32}))
    assert "".join(source.split()) in "".join(shown.text.split())
    assert '<span class="pf-k">for</span>' in kernel._repr_html_()


def test_the_plain_form():
    kernel = pf.tag_array_axes(pf.add_dtypes(ROWS, {"x": np.float64}), "x", "f,f")
    lines = pretty(kernel).splitlines()
    assert "x: float64[n, m]" in lines[0]
    assert lines[1:3] == ["    x: float64[n, m]  # strides 1, n", "    for i in range(n):"]
    assert lines[-1] == '  tag_array_axes("x", "f,f")  # proved'
    assert pretty([kernel]) == f"[{kernel!r}]"


def test_a_kernel_that_has_no_source_still_shows(page):
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] << 1")
    kernel = pf.add_dtypes(kernel, {"x": np.float32})
    assert "There is no source yet" in page(kernel).text


@pytest.mark.parametrize("name", sorted(CASES)[::4])
def test_scheduled_kernels_show(name, page):
    kernel = CASES[name]().scheduled
    assert "__kernel" in page(kernel).text
    assert str(kernel).splitlines()[-1] in pretty(kernel)
    assert "svg" in page(pf.iteration_space(kernel)).tags


def test_users_text_is_escaped(page):
    preambles = [("00", f"/* {MARKUP} */")]
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] < 1", preambles=preambles)
    kernel = kernel.with_history(Steps([Step(MARKUP, (MARKUP,), {})]), (MARKUP,))
    for shown, count in ((page(kernel), 4), (page(pf.diff(ROWS, kernel)), 2)):
        assert "img" not in shown.tags
        assert shown.text.count(MARKUP) == count


def test_a_diff_marks_the_words_that_changed(page):
    split = pf.split_iname(ROWS, "i", 4)
    difference = pf.diff(ROWS, split)
    assert "              y_sum = 0" in str(difference).splitlines()
    assert "x[<del>i</del>, j]" in difference._repr_html_()
    assert "x[<ins>i_inner + 4*i_outer</ins>, j]" in difference._repr_html_()
    assert "__kernel" in page(difference).text
    other_way = str(pf.diff(split, pf.tag_inames(ROWS, "j:vec"))).splitlines()
    assert other_way[:2] == ['- split_iname("i", 4)  # proved', '+ tag_inames("j:vec")  # proved']


def test_a_diff_has_lines_in_an_untrusted_notebook(page):
    shown = page(pf.diff(ROWS, pf.tag_inames(ROWS, "j:vec")), trusted=False)
    assert "\n+         for j in range(m):  # vec\n" in shown.text and "pre" in shown.tags


def test_a_diff_takes_compiled_and_jitted_kernels():
    assert str(pf.diff(ROWS, pf.compile(ROWS))) == "The loop nests are the same."
    assert str(pf.diff(ROWS, pf.jit(ROWS))) == str(pf.diff(ROWS, pf.autoschedule(ROWS)))


def test_an_explanation_shows_as_text_with_the_answer_first():
    lines = pretty(pf.explain(pf.autoschedule(ROWS, "cpu"))).splitlines()
    assert lines[:3] == ["Rules:", "  Loops i, j:", "    RowReduction applied"]


def test_a_diff_sees_more_than_the_loops():
    assert str(pf.diff(ROWS, ROWS)) == "The loop nests are the same."
    assert "+     assert 3 <= n" in str(pf.diff(ROWS, pf.assume(ROWS, "n > 2")))
    assert "# strides 1, n" in str(pf.diff(ROWS, pf.tag_array_axes(ROWS, "x", "f,f")))
    theirs = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 1", lang_version=(2018, 2))
    assert "i_outer" in str(pf.diff(theirs, lp.split_iname(theirs, "i", 2)))
    with pytest.raises(pf.KernelError, match="Expected a kernel"):
        pf.diff(ROWS, "rows")


def test_importing_polyfuse_imports_no_notebook_package(run_python):
    script = """
        import sys, polyfuse
        print(sorted({"matplotlib", "ipywidgets", "IPython"} & sys.modules.keys()))
    """
    assert run_python(script).stdout == "[]\n"
