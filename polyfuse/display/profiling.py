"""`profile`: how fast a kernel or a whole call runs, against how fast its device could."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyfuse.display.measuring import measure
from polyfuse.display.profiles import Profile, Profiles
from polyfuse.display.programs.profiling import CallProfile
from polyfuse.display.programs.reports import is_whole_call
from polyfuse.errors import ArgumentError


def profile(kernel: Any, parameters: Any = None, device: Any = None) -> Profile | Profiles:
    """Time a kernel on random inputs, and set that against its operations and bytes.

    `kernel` runs exactly as it is scheduled, unless it comes from `jit`. A dict of kernels gives
    a dict of profiles, which shows as one table and one roofline plot. `parameters` holds sizes,
    and any scalars and arrays that should not be random. NumPy arrays are left as they are.

    For a jitted function, a `Program` or a pipeline, `parameters` holds the arguments of a call.
    The result then has each launch's figures in `.launches`.
    """
    if not isinstance(kernel, Mapping):
        return _profile(kernel, parameters, device, {})
    if not kernel:
        raise ArgumentError("There is no kernel to profile.")
    # Those that are measured later get the sizes that were chosen for the first.
    profiles, chosen = Profiles(), dict[str, int]()
    for name, each in kernel.items():
        profiles[name] = _profile(each, parameters, device, chosen)
        chosen = {**profiles[name].sizes, **chosen}
    return profiles


def _profile(subject: Any, parameters: Any, device: Any, sizes: Mapping[str, int]) -> Profile:
    if not is_whole_call(subject):
        return measure(subject, parameters, device, sizes)
    if device is not None:
        raise ArgumentError(
            "A function, a program or a pipeline has its device. Leave device= out."
        )
    return CallProfile(subject, parameters)
