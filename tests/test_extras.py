import sys

import pytest

import polyfuse as pf
from polyfuse.extras import require


def test_a_missing_package_names_its_extra(monkeypatch):
    assert require("json.decoder", extra="notebook", purpose="Plotting").JSONDecoder
    monkeypatch.setitem(sys.modules, "json.decoder", None)
    with pytest.raises(pf.PolyfuseError, match=r'Plotting needs json .* "\.\[notebook\]"'):
        require("json.decoder", extra="notebook", purpose="Plotting")


def test_views_show_without_the_notebook_extra(monkeypatch):
    for name in ("pygments", "matplotlib.style"):
        monkeypatch.setitem(sys.modules, name, None)
    kernel = pf.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] < 2")
    assert "a[i] = a[i - 1] &lt; 2" in kernel._repr_html_()
    assert "split_iname(" in pf.diff(kernel, pf.split_iname(kernel, "i", 2))._repr_html_()
    space = pf.iteration_space(kernel)._repr_html_()
    assert "write, then read: 3 at (+0, +1)" in space and "Plotting needs matplotlib" in space
