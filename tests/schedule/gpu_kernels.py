"""A kernel for each GPU rule and each of its variations, for the tests of rules and of CUDA."""

from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import loopy as lp
import numpy as np

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from tests.scheduled_kernels import ROWS, SOFTMAX

LINE = "{[i]: 0<=i<n}"
CUBE = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}"
INTERIOR = "{[i,j]: 1<=i<n-1 and 1<=j<m-1}"


@dataclass
class GPUKernel:
    rule: str
    domain: object
    text: str
    shapes: dict
    """Of the inputs: ragged, and more than one tile. An array stands for itself."""
    reference: object
    """The outputs, from the inputs in float64: an array, or a dict if there are several."""
    declarations: list = field(default_factory=list)
    dtype: type = np.float32

    def inputs(self):
        random = np.random.default_rng(0)
        return {
            name: random.normal(size=shape).astype(self.dtype)
            if isinstance(shape, tuple)
            else shape.copy()
            for name, shape in self.shapes.items()
        }

    @property
    def plain(self):
        kernel = pf.make_kernel(self.domain, self.text, [*self.declarations, ...])
        return pf.add_dtypes(kernel, {name: a.dtype for name, a in self.inputs().items()})

    def interpreted(self):
        return dict(interpret(self.plain, **self.inputs()))

    def check(self, outputs):
        wide = {n: a.astype(float) if a.dtype.kind == "f" else a for n, a in self.inputs().items()}
        expected = self.reference(**wide) if self.reference else self.interpreted()
        if not isinstance(expected, dict):
            expected = {self.plain.nest.outputs[0]: expected}
        if not isinstance(outputs, dict):
            outputs = outputs._asdict() if len(expected) > 1 else dict.fromkeys(expected, outputs)
        for name, wanted in expected.items():
            error = 30 * np.finfo(self.dtype).eps if self.dtype != np.float16 else 1e-3
            atol = error * np.abs(wanted).sum() / max(np.size(wanted), 1)
            np.testing.assert_allclose(outputs[name], wanted, rtol=error, atol=atol, err_msg=name)


def _softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _laplacian(u, y):
    y[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    return y


def _correlation(x, w):
    return np.einsum("ijkl,kl", np.lib.stride_tricks.sliding_window_view(x, w.shape), w)


def _sparse_product(starts, columns, values, x):
    products = values * x[columns]
    return np.array([products[a:b].sum() for a, b in pairwise(starts)])


LAYER_NORM = """
for i
    <> mean = sum(j, x[i,j]) / 100
    <> scale = rsqrt(sum(j, (x[i,j] - mean)**2) / 100 + 1e-5)
    y[i,j] = (x[i,j] - mean)*scale*w[j]
end
"""
GEMM = """
for i
    for j
        c[i,j] = 3*c[i,j]
    end
    for k
        for j
            c[i,j] = c[i,j] + 2*a[k,i]*b[j,k]
        end
    end
end
"""
ATAX = """
for i
    <> t = sum(j, a[i,j]*x[j])
    y[j] = y[j] + a[i,j]*t
end
"""
TIME_STEPS = """
for t
    for i, j
        b[i,j] = a[i-1,j] + a[i+1,j] + a[i,j-1] - a[i,j+1]  {dep=*}
    end
    for i, j
        a[i,j] = b[i,j] / 4
    end
end
"""
SPARSE = """
for i
    <> first = starts[i]
    <> stop = starts[i+1]
    y[i] = sum(j, values[j]*x[columns[j]])
end
"""

KERNELS = {
    "matmul": GPUKernel(
        "GPUMatmul",
        CUBE,
        "c[i,j] = max(sum(k, a[i,k]*b[k,j]) + bias[j], 0)",
        {"a": (70, 19), "b": (19, 133), "bias": (133,)},
        lambda a, b, bias: np.maximum(a @ b + bias, 0),
    ),
    "batched_matmul": GPUKernel(
        "GPUMatmul",
        "{[h,i,j,k]: 0<=h<count and 0<=i<m and 0<=j<n and 0<=k<p}",
        "c[h,i,j] = sum(k, a[h,i,k]*b[h,j,k])",
        {"a": (2, 66, 11), "b": (2, 9, 11)},
        lambda a, b: a @ b.transpose(0, 2, 1),
        dtype=np.float64,
    ),
    "gemm_as_loops": GPUKernel(
        "GPUParts",
        CUBE,
        GEMM,
        {"a": (17, 21), "b": (13, 17), "c": (21, 13)},
        lambda a, b, c: 3 * c + 2 * a.T @ b.T,
    ),
    "gemv": GPUKernel(
        "GPUGemv",
        ROWS,
        "y[i] = sum(j, a[i,j]*x[j])",
        {"a": (6, 601), "x": (601,)},
        lambda a, x: a @ x,
    ),
    "transposed_gemv": GPUKernel(
        "GPUGemv",
        ROWS,
        "y[j] = sum(i, a[i,j]*x[i])",
        {"a": (150, 37), "x": (150,)},
        lambda a, x: x @ a,
    ),
    "atax": GPUKernel(
        "GPUParts",
        ROWS,
        ATAX,
        {"a": (70, 37), "x": (37,), "y": (37,)},
        lambda a, x, y: y + a @ x @ a,
    ),
    "dot": GPUKernel(
        "GPUFullReduction",
        LINE,
        "s = sum(i, x[i]*x[i])",
        {"x": (4999,)},
        lambda x: x @ x,
    ),
    "matrix_maximum": GPUKernel(
        "GPUFullReduction",
        ROWS,
        "s = reduce(max, (i,j), x[i,j])",
        {"x": (3, 2100)},
        lambda x: x.max(),
    ),
    "column_sums": GPUKernel(
        "GPUColumnReduction", ROWS, "y[j] = sum(i, x[i,j])", {"x": (150, 37)}, lambda x: x.sum(0)
    ),
    "softmax": GPUKernel("GPURowReduction", ROWS, SOFTMAX, {"x": (3, 1100)}, _softmax),
    "column_softmax": GPUKernel(
        "GPUColumnReduction",
        ROWS,
        SOFTMAX.replace("[i,j]", "[j,i]"),
        {"x": (70, 35)},
        lambda x: _softmax(x, 0),
    ),
    "layer_norm_of_short_rows": GPUKernel(
        "GPURowReduction",
        "{[i,j]: 0<=i<n and 0<=j<100}",
        LAYER_NORM,
        {"x": (11, 100), "w": (100,)},
        lambda x, w: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * w,
    ),
    "sparse_rows": GPUKernel(
        "GPURowReduction",
        ["{[i]: 0<=i<n}", "{[j]: first<=j<stop}"],
        SPARSE,
        {
            "starts": np.array([0, 3, 3, 50, 51, 60, 90], np.int32),
            "columns": np.arange(90, dtype=np.int32) % 7,
            "values": (90,),
            "x": (7,),
        },
        _sparse_product,
        [lp.GlobalArg("values,columns", shape="count"), lp.GlobalArg("x", shape="m")],
    ),
    "transpose": GPUKernel("GPUTranspose", ROWS, "y[i,j] = x[j,i]", {"x": (37, 70)}, lambda x: x.T),
    "laplacian": GPUKernel(
        "GPUStencil",
        INTERIOR,
        "y[i,j] = u[i-1,j] + u[i+1,j] + u[i,j-1] + u[i,j+1] - 4*u[i,j]",
        {"u": (37, 135), "y": (37, 135)},
        _laplacian,
        [lp.GlobalArg("y", shape="n,m")],
    ),
    "correlation": GPUKernel(
        "GPUStencil",
        "{[i,j,k,l]: 0<=i<n and 0<=j<m and 0<=k,l<3}",
        "y[i,j] = sum((k,l), w[k,l]*x[i+k,j+l])",
        {"x": (20, 70), "w": (3, 3)},
        _correlation,
    ),
    "line": GPUKernel(
        "GPUElementwise",
        "{[i,j]: 0<=i,j<n}",
        "<> t[i] = 2*x[i]\ny[j] = t[j] + z[j]",
        {"x": (2051,), "z": (2051,)},
        lambda x, z: 2 * x + z,
    ),
    "bias": GPUKernel(
        "GPUElementwise",
        ROWS,
        "y[i,j] = x[i,j] + b[j]",
        {"x": (19, 70), "b": (70,)},
        lambda x, b: x + b,
    ),
    "half_bias": GPUKernel(
        "GPUElementwise",
        ROWS,
        "y[i,j] = x[i,j] + b[j]",
        {"x": (19, 261), "b": (261,)},
        lambda x, b: x + b,
        dtype=np.float16,
    ),
    "triples": GPUKernel(
        "GPUElementwise",
        "{[i,j]: 0<=i<n and 0<=j<3}",
        "y[i,j] = x[i,j]*w[j]",
        {"x": (400, 3), "w": (3,)},
        lambda x, w: x * w,
    ),
    "time_steps": GPUKernel(
        "GPUFallback",
        "{[t,i,j]: 0<=t<2 and 1<=i<n-1 and 1<=j<m-1}",
        TIME_STEPS,
        {"a": (19, 9), "b": (18, 8)},
        None,
    ),
    "row_scans": GPUKernel(
        "GPUFallback",
        "{[i,j]: 0<=i<n and 1<=j<m}",
        "a[i,j] = a[i,j-1] + a[i,j]",
        {"a": (131, 5)},
        lambda a: a.cumsum(1),
    ),
    "histogram": GPUKernel(
        "GPUFallback",
        LINE,
        "counts[bins[i]] = counts[bins[i]] + 1  {atomic}",
        {"bins": np.arange(300, dtype=np.int32) % 7, "counts": np.zeros(7, np.int32)},
        lambda bins, counts: np.bincount(bins),
        [lp.GlobalArg("counts", np.int32, shape=(7,), for_atomic=True)],
    ),
    "wavefront": GPUKernel(
        "GPUFallback",
        "{[i,j]: 1<=i<n and 1<=j<m}",
        "a[i,j] = (a[i-1,j] + a[i,j-1] + a[i,j]) / 3",
        {"a": (7, 9)},
        None,
    ),
    "substitution": GPUKernel(
        "GPUFallback",
        "{[i,j]: 0<=j<i<n}",
        "x[i] = x[i] - a[i,j]*x[j]/8",
        {"a": (12, 11), "x": (12,)},
        None,
    ),
}


@cache
def scheduled(name, target="cuda"):
    return pf.autoschedule(KERNELS[name].plain, target)
