"""NVIDIA's compiler fuses any `mul` and `add` that don't name their rounding."""

import re

import numpy as np

import polyfuse as pf
from tests.cuda import nvrtc


def test_products_are_rounded_whatever_the_compilers_options():
    text = "y[i] = a[i]*a[i] - b[i]**2 + a[i]\nw[i] = z[i]*z[i] - z[i]**2"
    kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<n}", text), {"a,b": "f4", "z": np.float64})
    for each in (kernel, pf.split_iname(kernel, "i", 4, inner_tag="vec")):
        ptx, _ = nvrtc.compile_for("sm_80", pf.generate_code(each, "cuda"))
        assert "mul.rn.f32" in ptx and not re.search(r"fma\.|mul\.f(32|64)", ptx)
