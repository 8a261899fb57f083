import sys

import pytest

import polyfuse as pf
from polyfuse.display import measuring
from polyfuse.testing.timing import Timing

SHEAR = pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1]")


@pf.recipe(size=[8, 2, 16], tagged=["j", "i", None, "<b>"], constraints=lambda size: size < 16)
def spread(knl, size=4, tagged="j"):
    if tagged == "<b>":
        raise ValueError(tagged)
    return pf.split_iname(knl, tagged or "j", size, outer_tag=tagged and "g.0")


@pytest.fixture
def timed(monkeypatch):
    """The kernels that were timed. Each is faster than the one before."""
    kernels = []

    def time(compiled, *_):
        kernels.append(compiled.kernel)
        return Timing((1 / len(kernels),) * 3)

    monkeypatch.setattr(measuring, "time_resident", time)
    return kernels


def test_each_change_shows_legality_code_and_time(timed, page):
    panel = pf.interact(SHEAR, spread, {"n": 50})
    size, tagged, _, verdict, tabs = panel.children
    nest, source, times = tabs.children
    assert [label for label, _ in size.options] == ["2", "4", "8", "16"]
    assert panel.values == {"size": 4, "tagged": "j"}
    assert page(verdict.value).text.startswith("legal: proved 1 s,")

    size.label = "8"
    assert panel.kernel == spread(SHEAR, size=8) == timed[-1]
    assert "8*j_outer" in page(nest.value).text and "__kernel" in page(source.value).text
    assert "size=8, tagged='j'500 ms" in page(times.value).text
    assert "500 ms" in panel._repr_mimebundle_()["text/plain"]

    tagged.label = "i"
    assert panel.kernel is None
    assert "changes the result" in page(verdict.value).text and "refused" in repr(panel)
    assert "svg" in page(nest.value).tags and "__kernel" not in source.value

    tagged.label = "j"
    assert len(timed) == 2 and "500 ms" in verdict.value


def test_faults_of_the_recipe_stay_in_the_panel(timed, page):
    panel = pf.interact(SHEAR, spread, {"n": 50})
    size, tagged, is_timed, verdict, _ = panel.children
    tagged.label = "<b>"
    assert "raised ValueError before its first step: <b>" in page(verdict.value).text
    is_timed.value, tagged.label = False, "None"
    assert panel.values["tagged"] is None and panel.kernel is not None and len(timed) == 1
    is_timed.value = True
    assert len(timed) == 2
    size.label = "16"
    assert "the constraints don't allow" in page(verdict.value).text


def test_a_constraint_that_raises_is_shown(timed, page):
    @pf.recipe(size=[2, 4], constraints=lambda size: 1 / (4 - size) > 0)
    def blocks(knl, size):
        return pf.split_iname(knl, "j", size)

    size, _, verdict, _ = pf.interact(SHEAR, blocks, {"n": 5}).children
    size.label = "4"
    assert page(verdict.value).text == "error ZeroDivisionError: division by zero"


def test_in_a_notebook_the_panel_shows_first_and_is_locked_while_it_times(shell, monkeypatch):
    locks = []

    def time(*_):
        locks.append([control.disabled for control in panel.children[:3]])
        return Timing((1.0,) * 3)

    monkeypatch.setattr(measuring, "time_resident", time)
    shell.kernel = object()
    panel = pf.interact(SHEAR, spread, {"n": 5})
    assert locks == [] and "legal: proved" in repr(panel)
    shell.run_cell("pass")
    assert locks == [[True] * 3] and "1 s" in repr(panel)
    assert not any(control.disabled for control in panel.children[:3])


def test_a_jitted_kernel_is_taken_as_written(timed):
    assert pf.interact(pf.jit(SHEAR), spread, {"n": 5}).kernel == spread(SHEAR)


def test_an_asserted_step_is_not_called_legal(timed):
    @pf.recipe(order=["i,j"])
    def daring(knl, order):
        with pf.unchecked():
            return pf.prioritize_loops(knl, order)

    text = repr(pf.interact(SHEAR, daring, {"n": 5}))
    assert "not checked" in text and "had no effect" in text


def test_bad_requests(monkeypatch):
    with pytest.raises(pf.ArgumentError, match="not a recipe"):
        pf.interact(SHEAR, lambda knl: knl)
    assert "no argument 'm'" in repr(pf.interact(SHEAR, spread, {"m": 3}))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(pf.PolyfuseError, match="notebook extra"):
        pf.interact(SHEAR, spread)
