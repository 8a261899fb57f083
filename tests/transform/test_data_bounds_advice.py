"""The advice for a loop whose bounds come from data can be followed."""

import numpy as np
import pytest

import polyfuse as pf


@pytest.mark.parametrize("tag", ["g.0", "l.0"])
def test_the_inner_loop_of_a_split_takes_the_tag(tag):
    knl = pf.make_kernel("{[e]: lo<=e<hi}", "<> lo = ends[0]\n<> hi = ends[1]\ny[e] = e")
    with pytest.raises(pf.TransformError, match="inner loop of a split"):
        pf.compile(pf.tag_inames(knl, {"e": tag}))(ends=[2, 5], y=np.zeros(9))
    run = pf.compile(pf.split_iname(knl, "e", 64, inner_tag=tag))
    assert run(ends=[2, 70], y=np.zeros(72)).tolist() == [0, 0, *range(2, 70), 0, 0]
