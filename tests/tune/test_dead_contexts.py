"""A fault can leave a device's context dead for as long as its process lives."""

import pyopencl as cl
import pytest

import polyfuse as pf
from polyfuse.runtime.opencl.device import OpenCLDevice
from polyfuse.tune.server import _driver_fault


def test_the_candidates_after_a_fault_get_a_new_process():
    @pf.recipe(tile=[4, 8, 16])
    def faulty(knl, tile):
        def dead(device, events):
            raise cl.RuntimeError("clWaitForEvents failed: OUT_OF_RESOURCES")

        if tile == 8:
            OpenCLDevice.wait = dead
        return pf.split_iname(knl, "i", tile)

    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]")
    result = pf.tune(kernel, faulty, {"n": 50}, workers=1, device="cpu")
    trials = {t.values["tile"]: t for t in result.trials}
    assert trials[8].status == "crashed" and "OUT_OF_RESOURCES" in trials[8].detail
    assert trials[4].seconds > 0 and trials[16].seconds > 0


def test_source_that_does_not_build_is_no_fault():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = i", preambles=[("bad", "#error no luck")])
    run = pf.compile(kernel)
    with pytest.raises(pf.DeviceError) as caught:
        run(n=1)
    assert _driver_fault(caught.value, run.device) is None
