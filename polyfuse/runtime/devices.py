"""Finding an OpenCL device, and what polyfuse needs to know about it."""

from __future__ import annotations

import os
import threading
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from polyfuse.codegen.interface import Target
from polyfuse.errors import DeviceError, first_line
from polyfuse.foreign_caches import give_pocl_a_writable_cache

NO_DEVICE = (
    "No OpenCL device was found. To run on the CPU, install PoCL: `pip install "
    "pocl-binary-distribution` on Linux x86-64, or else `apt install pocl-opencl-icd`, "
    "`brew install pocl` or `conda install -c conda-forge pocl`."
)
# OpenCL reports only the last-level cache, which the cores share.
_PRIVATE_CACHE_BYTES = 1 << 20


class Device:
    """A command queue, and the properties of its device."""

    forked = False
    """Whether this process is a fork of one that had a device open, and so lacks its threads."""

    def __init__(self, queue: Any) -> None:
        self.queue, self.context, self.cl_device = queue, queue.context, queue.device
        self.name: str = self.cl_device.name.strip()
        self.target = target_of(self.cl_device)
        self.max_allocation: int = self.cl_device.max_mem_alloc_size
        self.is_pocl: bool = self.cl_device.platform.name == "Portable Computing Language"

    @cached_property
    def identity(self) -> tuple[str, ...]:
        """Whatever decides if a binary that was built elsewhere suits this device."""
        device, platform = self.cl_device, self.cl_device.platform
        return platform.name, platform.version, device.name, device.version, device.driver_version

    @cached_property
    def works_in_host_memory(self) -> bool:
        """Whether a buffer over a NumPy array is that array, with no need to map it."""
        if not (self.is_pocl and self.target.kind == "cpu"):
            return False
        # OpenCL doesn't promise it, so try it. The caller's queue may be busy.
        probe = np.zeros(2, np.uint8)[1:]
        buffer = cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=probe)
        queue = cl.CommandQueue(self.context, self.cl_device)
        cl.enqueue_fill_buffer(queue, buffer, np.uint8(1), 0, 1).wait()
        return bool(probe[0])

    def __repr__(self) -> str:
        return f"<polyfuse device {self.name!r}>"


def kind_of(device: Any) -> str:
    # Simulators claim every type. Only a plain CPU has cores that run groups one after another.
    return "cpu" if device.type & ~cl.device_type.DEFAULT == cl.device_type.CPU else "gpu"


def target_of(device: Any) -> Target:
    cores = device.max_compute_units
    cache_share = device.global_mem_cache_size // cores
    return Target(
        kind=kind_of(device),
        vector_bytes=max(4 * device.native_vector_width_float, 16),
        cores=cores,
        cache_bytes=min(cache_share or _PRIVATE_CACHE_BYTES, _PRIVATE_CACHE_BYTES),
        max_group_size=device.max_work_group_size,
        local_memory_bytes=device.local_mem_size,
        has_float64="cl_khr_fp64" in device.extensions.split(),
    )


def list_devices() -> dict[str, Any]:
    """Every `pyopencl.Device`, under its "platform:device" numbers."""
    give_pocl_a_writable_cache()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found = {}
    for platform_number, platform in enumerate(platforms):
        try:
            devices = platform.get_devices()
        except cl.Error:
            continue
        found.update({f"{platform_number}:{n}": device for n, device in enumerate(devices)})
    return found


_opening = threading.Lock()


def get_device(spec: Any = None) -> Device:
    """The device that `spec` names, or else POLYFUSE_DEVICE or PYOPENCL_CTX, or else a CPU.

    `spec` is "cpu", "gpu", a part of a device's or platform's name, "platform:device" as in
    PYOPENCL_CTX, or a PyOpenCL queue, context or device.
    """
    if isinstance(spec, Device):
        return spec
    origin = "device"
    if spec is None:
        origin = "POLYFUSE_DEVICE" if os.environ.get("POLYFUSE_DEVICE") else "PYOPENCL_CTX"
        spec = os.environ.get(origin, "")
    if not isinstance(spec, str | cl.CommandQueue | cl.Context | cl.Device):
        raise DeviceError(f"device= takes a name or a pyopencl.CommandQueue, not {spec!r}.")
    with _opening:
        if isinstance(spec, str):
            spec = _find(spec, origin)
        return _open(spec) if isinstance(spec, cl.Device) else _adopt(spec)


@lru_cache(maxsize=32)
def _find(spec: str, origin: str) -> Any:
    devices = list_devices()
    if not devices:
        raise DeviceError(NO_DEVICE)
    matches = [device for number, device in devices.items() if _matches(spec, number, device)]
    if not matches:
        choices = ", ".join(f"{number} ({d.name.strip()})" for number, d in devices.items())
        raise DeviceError(f"No device matches {origin}={spec!r}. The devices are: {choices}.")
    # A CPU works on NumPy arrays in place.
    return next((device for device in matches if kind_of(device) == "cpu"), matches[0])


def _matches(spec: str, number: str, device: Any) -> bool:
    spec, platform_name = spec.strip().lower(), device.platform.name.lower()
    if "portable computing language" in platform_name:
        platform_name += " pocl"
    if spec in ("cpu", "gpu"):
        return kind_of(device) == spec
    if not spec.isdigit() and spec in device.name.lower():
        return True
    platform, _, members = spec.partition(":")
    wanted = (platform, members.partition(",")[0])
    return all(
        part == index if part.isdigit() else part in name
        for part, index, name in zip(
            wanted, number.split(":"), (platform_name, device.name.lower())
        )
    )


_opened: dict[Any, Device] = {}


def _open(device: Any) -> Device:
    if device not in _opened:
        try:
            _opened[device] = Device(cl.CommandQueue(cl.Context([device])))
        except cl.Error as error:
            raise DeviceError(f"Can't open {device.name!r}: {first_line(error)}") from error
    return _opened[device]


@lru_cache(maxsize=16)
def _adopt(owner: Any) -> Device:
    for device in _opened.values():
        if owner is device.queue or owner is device.context:
            return device
    return Device(cl.CommandQueue(owner) if isinstance(owner, cl.Context) else owner)


def _note_fork() -> None:
    Device.forked = bool(_opened or _adopt.cache_info().currsize)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
