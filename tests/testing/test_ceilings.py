import re

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.counts import count
from polyfuse.analysis.types.inference import infer_types
from polyfuse.runtime.devices import get_device
from polyfuse.testing import ceilings
from polyfuse.testing.resident import time_resident
from polyfuse.testing.timing import Timing


@pytest.fixture
def timed_calls(monkeypatch):
    """Each timing is recorded instead, and its best call takes a second."""
    calls = []

    def record(compiled, arguments, seconds):
        calls.append((compiled.kernel, arguments))
        return Timing((3.0, 1.0, 2.0))

    monkeypatch.setattr(ceilings, "time_resident", record)
    return calls


def counted(kernel, arguments):
    sizes = {"n": arguments["y"].size, "rounds": arguments.get("rounds", 0)}
    dtypes = {name: value.dtype for name, value in arguments.items() if name != "rounds"}
    return count(kernel.nest, sizes, infer_types(kernel.nest, dtypes))


def test_the_peak_is_the_work_of_a_vector_kernel(timed_calls):
    peak = ceilings._peak_flops.__wrapped__(np.dtype(np.float64), get_device())
    ((kernel, arguments),) = timed_calls
    assert peak == pytest.approx(counted(kernel, arguments).flops, rel=1e-3)
    source = pf.generate_code(pf.add_dtypes(kernel, {"x,factor,term": np.float64}))
    assert re.search(r"double\d+ t11\b", source)


def test_the_bandwidth_is_that_of_an_array_larger_than_the_cache(timed_calls):
    bandwidth = ceilings._peak_bandwidth.__wrapped__(get_device())
    assert bandwidth == counted(*timed_calls[0]).bytes >= 2 * (128 << 20)


@pytest.mark.parametrize("in_host_memory", [True, False])
def test_resident_arrays_are_restored_before_each_call(in_host_memory, monkeypatch):
    compiled = pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = y[i] + 1"), "cpu")
    monkeypatch.setattr(compiled.device, "works_in_host_memory", in_host_memory)
    seen = []

    def spy(y):
        assert isinstance(y, np.ndarray) == in_host_memory
        seen.append(y[0] if in_host_memory else y.get()[0])
        compiled(y=y)

    spy.device = compiled.device
    timing = time_resident(spy, {"y": np.full(4, 7.0)}, ["y"], seconds=0)
    assert seen == [7.0] * (1 + len(timing.samples))
