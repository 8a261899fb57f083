"""The kernel that checks a whole array of indices, in vectors and on every core."""

from __future__ import annotations

from typing import Any

import numpy as np

from polyfuse.adapter import GlobalArg
from polyfuse.frontend.creation import make_kernel
from polyfuse.ir.kernel import Kernel
from polyfuse.transform import split_iname

_INDICES_PER_GROUP = 4096


def index_check(dtype: np.dtype[Any]) -> Kernel:
    """Its dry run fails unless all `n` of the `indices` are in `range(extent)`."""
    args = [
        GlobalArg("indices", dtype, shape="n"),
        GlobalArg("table", dtype, shape="extent", strides=(0,)),
        GlobalArg("found", dtype, shape="n"),
        ...,
    ]
    kernel = make_kernel("{[i]: 0<=i<n}", "found[i] = table[indices[i]]", args, name="indices")
    return split_iname(kernel, "i", _INDICES_PER_GROUP, outer_tag="g.0", inner_tag="vec")
