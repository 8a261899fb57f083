"""What polyfuse may assume of PyOpenCL, CuPy, and OpenCL runtimes other than PoCL."""

import configparser
import weakref
from types import SimpleNamespace

import pyopencl as cl
import pytest
from packaging.requirements import Requirement

from polyfuse.runtime import devices
from polyfuse.runtime.opencl import device as opencl_device
from tests.conftest import REPOSITORY


def test_a_context_lives_until_the_device_has_it(monkeypatch):
    """On Intel's runtime, a queue doesn't keep its context alive."""

    class Context(list):
        pass

    monkeypatch.setattr(cl, "Context", Context)
    monkeypatch.setattr(cl, "CommandQueue", weakref.ref)
    monkeypatch.setattr(devices, "OpenCLDevice", lambda queue: queue())
    monkeypatch.setattr(devices, "kind_of", lambda device: "cpu")
    monkeypatch.setattr(devices, "_opened", {})
    assert devices._open("a device") == ["a device"]


@pytest.mark.parametrize(("width", "registers"), [(16, 32), (8, 16)])
def test_the_target_of_intels_runtime(monkeypatch, tmp_path, width, registers):
    class Intel:
        platform, version = SimpleNamespace(name="Intel(R) OpenCL"), "OpenCL 3.0 (Build 0)"
        type, extensions, native_vector_width_float = cl.device_type.CPU, "cl_khr_fp64", width
        max_compute_units, max_work_group_size = 2, 8192
        global_mem_cache_size = local_mem_size = 256 << 10

    for number, size in enumerate(["48K", "1280K", "49152K"]):
        (tmp_path / f"index{number}").mkdir()
        (tmp_path / f"index{number}" / "size").write_text(f"{size}\n")
        (tmp_path / f"index{number}" / "level").write_text(f"{number + 1}\n")
    monkeypatch.setattr(opencl_device.cpu, "_CACHES", tmp_path)
    target = opencl_device.target_of(Intel())
    assert target.vector_registers == registers
    assert (target.cache_bytes, target.shared_cache_bytes) == (1 << 20, 48 << 20)


def test_the_requirements_leave_out_what_does_not_work():
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    lines = setup["options"]["install_requires"] + setup["options.extras_require"]["cuda"]
    required = {each.name: each for each in map(Requirement, filter(None, lines.splitlines()))}
    assert "2026.1.2" not in required["pyopencl"].specifier
    assert cl.VERSION_TEXT in required["pyopencl"].specifier
    assert required["cupy-cuda12x"].extras == {"ctk"}
