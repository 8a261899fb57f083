"""`polyfuse devices` and `polyfuse cache`."""

from __future__ import annotations

import argparse
from typing import Any

from polyfuse.errors import DeviceError, PolyfuseError
from polyfuse.runtime import cache
from polyfuse.runtime.backend import Device
from polyfuse.runtime.cuda.device import count_gpus
from polyfuse.runtime.devices import NO_DEVICE, get_device, list_devices
from polyfuse.runtime.host import device as host
from polyfuse.runtime.opencl.device import target_of


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("devices", help="list the OpenCL and CUDA devices")
    parser.set_defaults(command=_devices)
    parser = commands.add_parser("cache", help="show or clear the disk cache")
    parser.add_argument("action", choices=["info", "clear"])
    parser.set_defaults(command=_cache)


def _devices(_: argparse.Namespace) -> None:
    devices, gpus = list_devices(), _cuda_devices()
    others = {"host": get_device("host")} if host.is_available() else {}
    if not devices and not gpus and not others:
        raise DeviceError(NO_DEVICE)
    for name, cpu in others.items():
        print(f"{name}  {cpu.name.removeprefix('host: ')} (direct calls, no work-items)")
        print(f"     cpu, {cpu.target.cores} threads, {8 * cpu.target.vector_bytes}-bit vectors")
    for number, device in devices.items():
        target = target_of(device)
        print(f"{number}  {device.name.strip()} ({device.platform.name} {device.driver_version})")
        print(
            f"     {target.kind}, {target.cores} compute units, {8 * target.vector_bytes}-bit "
            f"vectors, {device.global_mem_size / 2**30:.1f} GiB"
            f"{'' if target.has_float64 else ', no float64'}"
        )
    for number, gpu in gpus.items():
        print(f"{number}  {gpu.name} (CUDA)")
        print(f"     gpu, {gpu.target.cores} compute units, {gpu.max_allocation / 2**30:.1f} GiB")
    default = get_device()
    chosen = getattr(default, "cl_device", default)
    number = next(
        number for number, device in (others | devices | gpus).items() if device == chosen
    )
    print(f"Kernels run on {number}. Choose another with POLYFUSE_DEVICE or device=.")


def _cuda_devices() -> dict[str, Device]:
    try:
        return {f"cuda:{gpu}": get_device(f"cuda:{gpu}") for gpu in range(count_gpus())}
    except DeviceError:
        return {}


def _cache(options: argparse.Namespace) -> None:
    folder = cache.directory()
    try:
        entries, size = cache.usage()
        if options.action == "clear":
            cache.clear()
    except OSError as error:
        raise PolyfuseError(f"Can't use the cache at {folder}: {error.strerror}.") from error
    if options.action == "clear":
        print(f"Removed {entries} {'entry' if entries == 1 else 'entries'} from {folder}.")
        return
    print(f"folder:  {folder}")
    print(f"enabled: {'yes' if cache.is_enabled() else 'no'}")
    print(f"entries: {entries}")
    print(f"size:    {size / 2**20:.1f} MiB of at most {cache.max_bytes() / 2**20:g}")
