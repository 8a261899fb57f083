import base64
import pickle
import re
from xml.etree import ElementTree

import pytest

import polyfuse as pf
from polyfuse.display.plots import INK

SHEAR = pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1]", name="shear")
MATMUL = pf.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")


def lines(*arguments, **options):
    return [
        " ".join(line.split())
        for line in str(pf.iteration_space(*arguments, **options)).splitlines()
    ]


def refusal(transform, *arguments, **options):
    with pytest.raises(pf.IllegalTransform) as caught:
        transform(*arguments, **options)
    return caught.value


def legend(plot):
    return [text.get_text() for text in plot.figure().axes[0].get_legend().get_texts()]


def test_tiles_are_drawn_in_the_coordinates_of_the_whole_loops():
    tiled = pf.tile(MATMUL, "i,j", 2)
    assert lines(tiled, {"n": 3})[1:] == [
        "0 1 2",
        "0 1 2 5",
        "1 3 4 6",
        "2 7 8 9",
        "tiles: 4",
    ]
    (axes,) = pf.iteration_space(tiled, {"n": 3}).figure().axes
    sides = [(round(tile.get_width()), round(tile.get_height())) for tile in axes.patches]
    assert sides == [(2, 2), (1, 2), (2, 1), (1, 1)]


def test_nested_splits_make_one_axis():
    line = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 0")
    line = pf.split_iname(pf.split_iname(line, "i", 4, outer_tag="g.0"), "i_inner", 2)
    shown = lines(line, {"n": 7})
    assert "Columns: i (g.0)." in shown[0]
    assert shown[1:] == ["0 1 2 3 4 5 6", "1 2 3 4 5 6 7", "tiles: 4"]


def test_skewing_turns_the_arrows():
    assert lines(SHEAR, {"n": 4})[-1] == "write, then read: 4 at (+1, -1)"
    assert lines(pf.skew(SHEAR, "j", "i"), {"n": 4})[-1] == "write, then read: 4 at (+1, +0)"


def test_each_kind_of_dependence():
    def kinds(statement):
        return lines(pf.make_kernel("{[i]: 0<=i<n}", statement), {"n": 4})[3:]

    assert kinds("a[i] = a[i+1]") == ["read, then overwrite: 3 at (+0, +1)"]
    assert kinds("a[0] = x[i]") == ["write, then overwrite: 3 at (+0, +1)"]
    assert kinds("a[0] = a[0] + x[i]") == ["running total: 3 at (+0, +1)"]
    assert kinds("a[i] = a[i-2] if i > 1 else 0") == ["write, then read: 2 at (+0, +2)"]
    assert kinds("<> t = x[i]\ny[i] = t") == []
    scatter = pf.make_kernel("{[i]: 0<=i<n}", "y[ix[i]] = 1")
    assert "through y[ix[i]] depend on data" in lines(scatter)[0]


def test_loops_in_sequence_get_a_line_each():
    steps = "for t\nfor i\nb[i] = a[i+1]\nend\nfor i\na[i] = b[i]\nend\nend"
    kernel = pf.make_kernel("{[t,i]: 0<=t<2 and 0<=i<2}", steps)
    assert lines(kernel)[2:6] == ["t=0: b 1 2", "t=0: a 3 4", "t=1: b 5 6", "t=1: a 7 8"]


def test_other_axes():
    assert "A point stands for all of k." in lines(MATMUL)[0]
    assert lines(MATMUL, {"n": 3}, axes="j, k")[-1] == "running total: 6 at (+0, +1)"


@pytest.mark.parametrize(
    ("transform", "arguments", "marked"),
    [
        (pf.prioritize_loops, ["j,i"], [(1, 1), (2, 0)]),
        (pf.tile, ["i,j", 4], [(1, 4), (2, 3)]),
        (pf.tile, ["i,j", 64], [(1, 64), (2, 63)]),
        (lambda k: pf.split_iname(k, "i", 2, outer_tag="g.0"), [], [(1, 1), (2, 0)]),
    ],
)
def test_a_counterexample_is_ringed(transform, arguments, marked):
    error = pickle.loads(pickle.dumps(refusal(transform, SHEAR, *arguments)))
    plot = pf.iteration_space(error)
    (axes,) = plot.figure().axes
    rows, columns = (
        {tick.get_loc(): int(tick.label1.get_text()) for tick in axis.get_major_ticks()}
        for axis in (axes.yaxis, axes.xaxis)
    )
    assert [(rows[y], columns[x]) for x, y in axes.collections[-1].get_offsets()] == marked
    assert legend(plot)[-1] == "the conflict on a[{},{}]".format(*marked[0])
    assert str(plot).startswith(str(error))


def test_a_refusal_names_its_reader_and_writer_and_shows_the_refused_order():
    error = refusal(pf.prioritize_loops, SHEAR, "j,i")
    plot = pf.iteration_space(error)
    assert "(i=2, j=0) would read a[1,1] before (i=1, j=1) writes it" in str(error)
    assert legend(plot)[-3:-1] == ["A: (i=1, j=1) writes", "B: (i=2, j=0) reads"]
    assert lines(error)[-3:-1] == ["1 1 [3]", "2 [2] 4"]
    assert lines(refusal(pf.tile, SHEAR, "i,j", 2))[-4:-2] == ["2 4 5 [8]", "3 6 [7] 9"]
    assert "(i=1, j=1) writes, and then (i=2, j=0) reads" in str(plot)


def test_an_untrusted_notebook_gets_an_image(page):
    plot = pf.iteration_space(SHEAR)
    trusted, untrusted = page(plot), page(plot, trusted=False)
    assert "svg" in trusted.tags and "img" not in trusted.tags
    assert "img" in untrusted.tags and untrusted.text.startswith("shear at n=5.")
    image = base64.b64decode(re.search(r'base64,(.*?)"', plot._repr_html_())[1])
    assert ElementTree.fromstring(image).tag == "{http://www.w3.org/2000/svg}svg"


def test_a_figure_shows_without_pyplot(shell, page):
    shown, _ = shell.display_formatter.format(pf.iteration_space(SHEAR).figure())
    assert "svg" in page(shown["text/html"]).tags


def test_a_counterexample_in_deeper_loops_picks_its_axes():
    deep = pf.make_kernel("{[h,i,j]: 0<=h,i<n and 1<=j<n}", "a[h,i,j] = a[h,i,j-1]")
    shown = lines(refusal(pf.tag_inames, deep, "j:vec"))
    assert any("Rows: h. Columns: j (vec)." in line for line in shown)
    assert "0 [.] [.]" in shown


def test_the_picture_takes_the_colour_of_the_page(page):
    plot = pf.iteration_space(refusal(pf.prioritize_loops, SHEAR, "j,i"))
    html = plot._repr_html_()
    assert "currentColor" in html and INK not in html
    assert "#000000" not in html and "#ffffff" not in html
    assert "would read a[1,1]" in page(plot).text


def test_an_empty_space(page):
    assert page(pf.iteration_space(SHEAR, {"n": 1})).text == "shear has no iterations at n=1."


def test_bad_requests():
    rows = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: 0<=j<stop}"], "for i\n<> stop = s[i]\ny[i] = sum(j, x[j])\nend"
    )
    for arguments, message in [
        ((SHEAR, {"m": 3}), "no size 'm'"),
        ((SHEAR, {"n": 2.5}), "must be an integer"),
        ((SHEAR, 5), "Call it as"),
        ((SHEAR, {"n": 10**6}), "too many to draw"),
        ((SHEAR, None, "i,k"), "no axis 'k'"),
        ((pf.assume(SHEAR, "n > 3"), {"n": 2}), "rule out n=2"),
        ((rows,), "'stop' comes from data"),
        ((pf.IllegalTransform("Could not prove it."),), "no counterexample"),
        ((refusal(pf.prioritize_loops, SHEAR, "j,i"), {"n": 9}), "holds at n=3"),
    ]:
        with pytest.raises(pf.ArgumentError, match=message):
            pf.iteration_space(*arguments)
