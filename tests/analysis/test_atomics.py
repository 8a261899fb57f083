"""Being atomic excuses only updates that commute."""

import numpy as np
import pytest

import polyfuse as pf


def update(value):
    text = f"h[ix[i]] = {value} {{atomic}}".replace("H", "h[ix[i]]")
    return pf.make_kernel("{[i]: 0<=i<n}", text)


@pytest.mark.parametrize("value", ["H + i", "max(H, i)", "H ^ i", "fmax(H, i)", "min(H + 1, 255)"])
def test_updates_that_commute_may_run_in_parallel(value):
    assert pf.tag_inames(update(value), "i:g.0").nest.tags["i"] == "g.0"


@pytest.mark.parametrize("value", ["2*H % 1009 + i", "i - H", "i", "min(H + i - 5, 255)"])
def test_others_may_not(value):
    with pytest.raises(pf.PolyfuseError, match="g.0"):
        pf.tag_inames(update(value), "i:g.0")


def test_jit_keeps_their_order():
    ix, wanted = np.arange(200_000) % 3, [0, 0, 0]
    for i, at in enumerate(ix.tolist()):
        wanted[at] = 2 * wanted[at] % 1009 + i
    assert pf.jit(update("2*H % 1009 + i"))(ix=ix, h=np.zeros(3, int)).tolist() == wanted
