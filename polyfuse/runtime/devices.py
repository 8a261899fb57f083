"""Finding and opening the device that a caller names."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import pyopencl as cl

from polyfuse.errors import DeviceError, first_line
from polyfuse.foreign_caches import give_pocl_a_writable_cache
from polyfuse.runtime.backend import Device
from polyfuse.runtime.cuda.arrays import CudaArray
from polyfuse.runtime.cuda.device import find_gpu, gpu_for, list_gpus
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.host import device as host
from polyfuse.runtime.opencl.device import POCL, OpenCLDevice, kind_of
from polyfuse.runtime.opencl.pinning import new_workers_pinned
from polyfuse.runtime.opencl.pocl_cpu import prepare_cpu

NO_DEVICE = (
    "No OpenCL device was found. To run on the CPU, install PoCL: `pip install "
    "pocl-binary-distribution` on Linux x86-64, or else `apt install pocl-opencl-icd`, "
    "`brew install pocl` or `conda install -c conda-forge pocl`."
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
            with new_workers_pinned() if platform.name == POCL else nullcontext():
                devices = platform.get_devices()
        except cl.Error:
            continue
        for number, device in enumerate(devices):
            prepare_cpu(device)
            found[f"{platform_number}:{number}"] = device
    return found


_opening = threading.Lock()


def get_device(spec: Any = None) -> Device:
    """The device that `spec` names, or else POLYFUSE_DEVICE or PYOPENCL_CTX, or else the host.

    `spec` is "host", "cuda" or "cuda:N". Or it is an OpenCL device: "cpu", "gpu", a part of its
    name or its platform's, "platform:device" as in PYOPENCL_CTX, or a PyOpenCL queue, context or
    device. A name that no OpenCL device has is looked for among the CUDA GPUs.
    """
    if isinstance(spec, Device):
        return spec
    origin = "device"
    if spec is None:
        origin = "POLYFUSE_DEVICE" if os.environ.get("POLYFUSE_DEVICE") else "PYOPENCL_CTX"
        spec = os.environ.get(origin, "")
        if not spec and host.is_available():
            return _host(is_default=True)
    if not isinstance(spec, str | cl.CommandQueue | cl.Context | cl.Device):
        raise DeviceError(f"device= takes a name or a pyopencl.CommandQueue, not {spec!r}.")
    with _opening:
        if isinstance(spec, str) and origin != "PYOPENCL_CTX":
            language, _, number = spec.strip().lower().partition(":")
            if language == "cuda":
                return find_gpu(number)
            if spec.strip().lower() == "host":
                return _host(is_default=False)
        if isinstance(spec, str):
            spec = _find(spec, origin)
        if isinstance(spec, int):
            return find_gpu(str(spec))
        return _open(spec) if isinstance(spec, cl.Device) else _adopt(spec)


@cache
def _host(*, is_default: bool) -> Device:
    if not host.is_available():
        raise DeviceError(
            'device="host" needs the ziglang package, and Linux with glibc on x86-64 or Arm. '
            'device="cpu" runs through OpenCL.'
        )
    return host.HostDevice(partial(get_device, "") if is_default else None)


def device_for(chosen: Device | None, values: Mapping[str, Any]) -> Device:
    """Where a call with these values runs."""
    arrays = {name: v for name, v in values.items() if isinstance(v, DeviceArray)}
    if not arrays:
        return chosen or get_device()
    # The default device gives way to the arrays, even if a caller has already looked it up.
    chosen = None if chosen and chosen.fallback else chosen
    if any(isinstance(array, CudaArray) for array in arrays.values()):
        return gpu_for(chosen, arrays)
    owners = [array.queue for array in arrays.values() if array.queue is not None]
    owners += [array.context for array in arrays.values()]
    device = chosen or get_device(owners[0])
    for name, array in arrays.items():
        if array.context != device.context:
            raise DeviceError(
                f"{name!r} is in another OpenCL context than the kernel. Keep the device "
                "arrays in one context, and leave device= out or pass their queue."
            )
    return device


@lru_cache(maxsize=32)
def _find(spec: str, origin: str) -> Any:
    """An OpenCL device, or else the number of a CUDA GPU."""
    devices = list_devices()
    if matches := [device for number, device in devices.items() if _matches(spec, number, device)]:
        # A CPU works on NumPy arrays in place.
        return next((device for device in matches if kind_of(device) == "cpu"), matches[0])
    gpus, part = list_gpus(), spec.strip().lower()
    if not part or (origin != "PYOPENCL_CTX" and not part.isdigit()):
        for gpu, name in enumerate(gpus):
            if part in ("gpu", "nvidia") or part in name.lower():
                return gpu
    if not devices and not gpus:
        raise DeviceError(NO_DEVICE)
    choices = [f"{number} ({device.name.strip()})" for number, device in devices.items()]
    choices += [f"cuda:{gpu} ({name})" for gpu, name in enumerate(gpus)]
    raise DeviceError(
        f"No device matches {origin}={spec!r}. The devices are: {', '.join(choices)}."
    )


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


_opened: dict[Any, OpenCLDevice] = {}


def _queue(context: Any, device: Any) -> Any:
    """A GPU's events tell their times."""
    if kind_of(device) == "cpu":
        return cl.CommandQueue(context)
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def _open(device: Any) -> Device:
    if device not in _opened:
        try:
            # On Intel's runtime, a queue doesn't keep its context alive.
            context = cl.Context([device])
            _opened[device] = OpenCLDevice(_queue(context, device))
        except cl.Error as error:
            raise DeviceError(f"Can't open {device.name!r}: {first_line(error)}") from error
    return _opened[device]


@lru_cache(maxsize=16)
def _adopt(owner: Any) -> Device:
    for device in _opened.values():
        if owner is device.queue or owner is device.context:
            return device
    return OpenCLDevice(cl.CommandQueue(owner) if isinstance(owner, cl.Context) else owner)


def _note_fork() -> None:
    Device.forked = bool(_opened or _adopt.cache_info().currsize)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
