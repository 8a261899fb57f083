import pyopencl as cl
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device


@pytest.fixture
def resolver():
    """Registers resolvers until the test ends."""
    former = {}

    def register(device, function):
        former.setdefault(device, pf.register_resolver(device, function))

    yield register
    for device, function in former.items():
        pf.register_resolver(device, function)


@pytest.fixture(scope="session")
def elsewhere():
    """A queue in another context, which shares no buffer with the default device."""
    return cl.CommandQueue(cl.Context([get_device("cpu").cl_device]))
