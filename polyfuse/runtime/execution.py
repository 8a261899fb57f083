"""Running a plan on a call's arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError, DeviceError, first_line
from polyfuse.runtime.binding import Plan
from polyfuse.runtime.launches import STATUS, Launcher
from polyfuse.runtime.transfers import (
    MergedOutput,
    device_buffer,
    host_buffer,
    output_buffer,
    scratch_buffer,
    update_host,
)


def execute(plan: Plan, arguments: dict[str, Any]) -> None:
    """Run the kernel, and add the outputs that it allocates to `arguments`."""
    device, buffers = plan.device, {}
    events: list[Any] = []
    merged: list[MergedOutput] = []
    # Host memory is the caller's again when the call returns, so the device must be done with it.
    waits = bool(plan.host_arrays) or not plan.device_arrays
    try:
        for name, is_written, span in plan.host_arrays:
            if is_written and (span or name in plan.variant.requirements.zeroed):
                buffers[name] = output_buffer(device, arguments[name], span, merged)
            else:
                buffers[name] = host_buffer(device, arguments[name], is_written, span)
        for name in plan.device_arrays:
            array = arguments[name]
            buffers[name] = array.base_data if array.size else device_buffer(device, 0)
            events += array.events
        for output in plan.new_outputs:
            arguments[output.name], buffers[output.name] = (
                output.on_device(device, events) if plan.device_arrays else output.on_host(device)
            )
        if plan.rehearsal is not None:
            launch(plan.rehearsal, buffers, arguments, events, True)
        events = launch(plan.launcher, buffers, arguments, events, waits)
        if plan.device_arrays:
            _record(plan, arguments, events)
        if waits and not device.works_in_host_memory:
            for name in plan.outputs:
                if isinstance(arguments[name], np.ndarray):
                    update_host(device, buffers[name], events)
            for each in merged:
                each.merge()
    except device.errors as error:
        raise DeviceError(f"{device.name!r} can't run the kernel: {first_line(error)}") from error


def launch(
    launcher: Launcher,
    buffers: dict[str, Any],
    arguments: Mapping[str, Any],
    events: list[Any],
    waits: bool,
) -> list[Any]:
    for name, size in launcher.scratch:
        buffers[name] = scratch_buffer(launcher.device, size, call_waits=waits)
    return launch_with_scratch(launcher, buffers, arguments, events, waits)


def launch_with_scratch(
    launcher: Launcher,
    buffers: dict[str, Any],
    arguments: Mapping[str, Any],
    events: list[Any],
    waits: bool,
) -> list[Any]:
    """`buffers` has those of the temporaries too."""
    device, variant = launcher.device, launcher.variant
    if launcher.checks:
        status = np.zeros(1, np.int32)
        buffers[STATUS] = host_buffer(device, status, True)
    try:
        events = launcher.enqueue(buffers, arguments, events)
        if waits or launcher.checks or variant.awaits_saving:
            device.wait(events)
    except BaseException:
        # After Ctrl-C, say, the arrays must not be freed under a running kernel.
        device.finish()
        raise
    if variant.awaits_saving:
        variant.save_binary()
    if launcher.checks:
        if not device.works_in_host_memory:
            update_host(device, buffers[STATUS], events)
        if status[0]:
            raise ArgumentError(launcher.checks[status[0] - 1])
    return events


def _record(plan: Plan, arguments: Mapping[str, Any], events: list[Any]) -> None:
    """Make PyOpenCL's own operations on the outputs wait for the kernel."""
    plan.device.flush()
    for name in plan.outputs:
        if not isinstance(arguments[name], np.ndarray):
            for event in events:
                if event not in arguments[name].events:
                    arguments[name].add_event(event)
