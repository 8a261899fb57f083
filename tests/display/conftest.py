from html.parser import HTMLParser

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from polyfuse.display import roofline


class Page(HTMLParser):
    """What a browser would make of a view: its elements and its visible text."""

    def __init__(self, html, trusted=True):
        super().__init__()
        self.tags, self.text, self._open, self._hidden = [], "", [], []
        self._hides = ("class", "pf-unstyled") if trusted else ("style", "display: none")
        self.feed(html)
        assert self._open == []

    def handle_starttag(self, tag, attributes):
        self._open.append(tag)
        self._hidden.append(tag == "style" or self._hides in attributes)
        self.tags += [tag] * (not any(self._hidden))

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        self._hidden.pop()

    def handle_data(self, data):
        self.text += data * (not any(self._hidden))


@pytest.fixture
def page():
    return lambda shown, **how: Page(
        shown._repr_html_() if hasattr(shown, "_repr_html_") else shown, **how
    )


@pytest.fixture
def known_ceilings(monkeypatch):
    monkeypatch.setattr(roofline, "peak_flops", lambda dtype, device: 400e9 / dtype.itemsize)
    monkeypatch.setattr(roofline, "peak_bandwidth", lambda device: 10e9)


@pytest.fixture
def shell(tmp_path):
    """An IPython shell of its own, which keeps no history."""
    settings = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=settings, ipython_dir=str(tmp_path / "ipython"))
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()
