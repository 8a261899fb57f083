import sys

import pytest

import polyfuse as pf
from polyfuse.extras import require


def test_a_missing_package_names_its_extra(monkeypatch):
    assert require("json.decoder", extra="notebook", purpose="Plotting").JSONDecoder
    monkeypatch.setitem(sys.modules, "json.decoder", None)
    with pytest.raises(pf.PolyfuseError, match=r'Plotting needs json .* "\.\[notebook\]"'):
        require("json.decoder", extra="notebook", purpose="Plotting")
