"""What a new process pays. Nothing is imported here before the clock starts."""

from __future__ import annotations

import time


def time_import_and_call(name: str) -> tuple[float, float]:
    """`import polyfuse`, NumPy included. Then tracing, opening the device, building and running."""
    start = time.perf_counter()
    import polyfuse as pf

    imported = time.perf_counter() - start
    import numpy as np

    from benchmarks import numpy_functions
    from benchmarks.workload import close_to

    function, random = numpy_functions.with_numpy()[name], np.random.default_rng(0)
    arrays = [
        random.standard_normal(s, np.float32) for s in numpy_functions.SHAPES[name](512, 1024)
    ]
    start = time.perf_counter()
    result = pf.jit(function)(*arrays)
    called = time.perf_counter() - start
    close_to(function, 1e-5)(*arrays)(result)
    return imported, called
