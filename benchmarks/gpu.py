"""Kernels on a CUDA GPU, beside PyTorch, torch.compile, cuBLAS and a plain copy.

The times are the GPU's and not Python's: a batch of calls is enqueued while the GPU is kept
waiting, and timed by events. Run alone, this module tells whether the machine has a GPU.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import polyfuse as pf
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN
from polyfuse.runtime.cuda import device as cuda_device
from polyfuse.testing.timing import format_seconds

COPY_SHARE = 0.85
CUBLAS_SHARE = 0.7
_CALLS = 20
_HEAD_START_CYCLES = 20_000_000

LINE, ROWS = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<n and 0<=j<m}"
SOFTMAX = """
for i
    <> top = reduce(max, j, x[i,j])
    <> scale = 1 / sum(j, exp(x[i,j] - top))
    y[i,j] = exp(x[i,j] - top)*scale
end
"""
RMS_NORM = """
for i
    <> scale = rsqrt(sum(j, x[i,j]**2) / m + 1e-5)
    y[i,j] = x[i,j]*scale*w[j]
end
"""


@dataclass(frozen=True)
class Case:
    domain: str
    text: str
    shapes: Callable[[int, int], Mapping[str, tuple[int, ...]]]
    with_torch: Callable[..., Any]
    """It uses tensors' methods only, so that this module imports without PyTorch."""
    library: str = "PyTorch"
    is_memory_bound: bool = True

    def kernel(self) -> pf.Kernel:
        return pf.make_kernel(self.domain, self.text)


CASES = {
    "matmul": Case(
        "{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<p}",
        "c[i,j] = sum(k, a[i,k]*b[k,j])",
        lambda n, m: {"a": (n // 2, m // 2), "b": (m // 2, m // 2)},
        lambda a, b: a @ b,
        "cuBLAS",
        is_memory_bound=False,
    ),
    "GEMV": Case(
        ROWS,
        "y[i] = sum(j, a[i,j]*x[j])",
        lambda n, m: {"a": (n, m), "x": (m,)},
        lambda a, x: a @ x,
        "cuBLAS",
    ),
    "transposed GEMV": Case(
        ROWS,
        "y[j] = sum(i, a[i,j]*x[i])",
        lambda n, m: {"a": (n, m), "x": (n,)},
        lambda a, x: x @ a,
        "cuBLAS",
    ),
    "sum": Case(LINE, "s = sum(i, x[i])", lambda n, m: {"x": (n * m,)}, lambda x: x.sum()),
    "softmax": Case(ROWS, SOFTMAX, lambda n, m: {"x": (4 * n, m // 4)}, lambda x: x.softmax(-1)),
    "RMS norm": Case(
        ROWS,
        RMS_NORM,
        lambda n, m: {"x": (4 * n, m // 4), "w": (m // 4,)},
        lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w,
    ),
    "transpose": Case(
        ROWS, "y[i,j] = x[j,i]", lambda n, m: {"x": (n, m)}, lambda x: x.T.contiguous()
    ),
    "stencil": Case(
        ROWS,
        "y[i,j] = u[i,j+1] + u[i+2,j+1] + u[i+1,j] + u[i+1,j+2] - 4*u[i+1,j+1]",
        lambda n, m: {"u": (n, m)},
        lambda u: u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1],
    ),
    "gated activation": Case(
        LINE,
        "y[i] = x[i] / (1 + exp(-x[i])) * z[i]",
        lambda n, m: {"x": (n * m,), "z": (n * m,)},
        lambda x, z: x * x.sigmoid() * z,
    ),
}
SIZES = [(8192, 8192), (8002, 7926)]
"""Far more than the caches hold. The second is ragged however the cases divide it."""


def obstacle() -> str | None:
    """Why the suite can't run here."""
    try:
        cuda_device.count_gpus()
    except pf.DeviceError as error:
        return str(error)
    if find_spec("torch") is None:
        return "PyTorch is not installed: `pip install '.[bench]'` in a clone."
    import torch

    return None if torch.cuda.is_available() else "This build of PyTorch can't use the GPU."


def seconds_on_gpu(call: Callable[[], Any], rounds: int) -> float:
    import torch

    times = []
    for _ in range(2 * rounds + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / _CALLS)
    return statistics.median(times)


def row(name: str, case: Case, seconds: Mapping[str, float], copy_seconds: float) -> Row:
    """`copy_seconds` is what a copy takes to move as many bytes as the case must."""
    if case.is_memory_bound:
        yardstick, share, wanted = "copy bandwidth", copy_seconds / seconds[OWN], COPY_SHARE
    else:
        yardstick, share, wanted = case.library, seconds[case.library] / seconds[OWN], CUBLAS_SHARE
    peers = (f"{format_seconds(time)} ({peer})" for peer, time in seconds.items() if peer != OWN)
    return Row(
        name,
        format_seconds(seconds[OWN]),
        ", ".join(peers),
        f"{share:.0%} of {yardstick}",
        f"{wanted:.0%}",
        share >= wanted,
        {"gpu_seconds": dict(seconds), "share": share},
    )


def _measured(name: str, case: Case, shapes: Mapping[str, Any], options: Options) -> Row:
    import torch

    tensors = {array: torch.randn(shape, device="cuda") for array, shape in shapes.items()}
    compiled = torch.compile(case.with_torch, dynamic=False, fullgraph=True)
    calls = {
        OWN: partial(pf.jit(case.kernel(), device="cuda"), **tensors),
        case.library: partial(case.with_torch, **tensors),
        "torch.compile": partial(compiled, **tensors),
    }
    expected = case.with_torch(**{array: tensor.double() for array, tensor in tensors.items()})
    for implementation, call in calls.items():
        error = (call().double() - expected).abs().max()
        assert error <= 1e-4 * expected.abs().max(), f"{implementation} gets {name} wrong."
    seconds = {each: seconds_on_gpu(call, options.rounds) for each, call in calls.items()}
    elements = expected.numel() + sum(tensor.numel() for tensor in tensors.values())
    source, copy = (torch.randn(elements // 2, device="cuda") for _ in range(2))
    return row(name, case, seconds, seconds_on_gpu(partial(copy.copy_, source), options.rounds))


def rows(options: Options) -> Iterator[Row]:
    if reason := obstacle():
        print(f"The GPU suite is skipped. {reason}", file=sys.stderr)
        return
    import torch

    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")  # No TF32.
    torch.manual_seed(0)
    yield Row("card", torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", "")
    for name, case in CASES.items():
        for size in SIZES[-1:] if options.quick else SIZES:
            shapes = case.shapes(*size)
            title = f"{name}, {'x'.join(map(str, next(iter(shapes.values()))))}"
            if options.wants(title):
                yield _measured(title, case, shapes, options)


if __name__ == "__main__":
    try:
        print(f"Found {cuda_device.count_gpus()} CUDA GPU(s).")
    except pf.DeviceError as missing:
        sys.exit(f"The GPU benchmarks can't run here. {missing}")
