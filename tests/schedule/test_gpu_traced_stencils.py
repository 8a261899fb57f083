"""Which stencils of a NumPy function get a local tile on a GPU."""

import numpy as np
import pytest

import polyfuse as pf


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def dilated(u):
    return u[:, :-4] + u[:, 2:-2] + u[:, 4:]


@pytest.mark.parametrize(("function", "is_tiled"), [(laplacian, True), (dilated, False)])
def test_only_slices_that_lie_a_step_apart_share_a_tile(function, is_tiled):
    u = np.random.default_rng(0).integers(-99, 99, (70, 90)).astype(np.float32)
    jitted = pf.jit(function)
    jitted(u)
    scheduled = pf.autoschedule(*jitted.kernels, "gpu")
    assert ("__shared__" in pf.generate_code(scheduled, target="cuda")) == is_tiled
    if is_tiled:
        np.testing.assert_array_equal(pf.compile(scheduled)(u=u), function(u))
