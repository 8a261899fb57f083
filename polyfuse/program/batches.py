"""Steps that a GPU runs one after another, while the host waits for none of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from polyfuse.program.steps import ClearStep, ConstantStep, LaunchStep, ProgramStep, Run
from polyfuse.runtime.backend import Device
from polyfuse.runtime.launches import STATUS

_FEWEST_LAUNCHES = 4
"""Fewer are started as quickly one by one as by a graph."""


def in_batches(steps: Sequence[ProgramStep]) -> Iterator[ProgramStep | Batch]:
    for device, run in groupby(steps, key=_batching_device):
        members = list(run)
        yield from members if device is None else [Batch(device, members)]


def _batching_device(step: ProgramStep) -> Device | None:
    """A "check" stands alone: it is what keeps the next step from writing half an output."""
    can_join = isinstance(step, LaunchStep | ClearStep | ConstantStep) and step.kind != "check"
    return step.device if can_join and step.device.has_graphs else None


class Batch:
    """A batch that comes again with the same memory and scalars becomes a graph.

    The results of its index checks are read at its end. Until then it writes only to copies.
    """

    def __init__(self, device: Device, steps: Sequence[ProgramStep]) -> None:
        self._device = device
        self._constants = [step for step in steps if isinstance(step, ConstantStep)]
        self._steps = [step for step in steps if isinstance(step, LaunchStep | ClearStep)]
        launches = [step for step in steps if isinstance(step, LaunchStep)]
        self._variants = list(dict.fromkeys(step.launcher.variant for step in launches))
        self._checked = [step for step in launches if step.launcher.checks]
        self._scalars = list({name: None for step in launches for _, name in step.scalars})
        lists = [step.launcher.fixed_steps for step in launches]
        count = sum(len(each or ()) for each in lists)
        self._suits_a_graph = None not in lists and count >= _FEWEST_LAUNCHES

    def perform(self, run: Run) -> None:
        device = self._device
        for step in self._constants:
            step.perform(run)
        results = {step: np.zeros(1, np.int32) for step in self._checked}
        statuses = {step: device.receiver(result) for step, result in results.items()}
        enqueue = partial(self._enqueue, run, statuses)
        if self._suits_a_graph:
            places = (buffer and buffer.pointer for buffer in (*run.buffers, *statuses.values()))
            # 0.0 equals -0.0, and a NaN nothing. Their texts do as they should.
            scalars = (repr(run.values[name]) for name in self._scalars)
            device.enqueue_repeatedly((self, *places, *scalars), enqueue)
        else:
            enqueue()
        for variant in self._variants:
            if variant.awaits_saving:
                variant.save_binary()
        for checked, result in results.items():
            device.update_host(statuses[checked], [])
            if result[0]:
                checked.launcher.fail(result[0])

    def _enqueue(self, run: Run, statuses: dict[LaunchStep, Any]) -> None:
        for step in self._steps:
            if isinstance(step, ClearStep):
                self._device.zero(run.buffers[step.buffer], step.size)
                continue
            buffers = {name: run.buffers[number] for name, number in step.buffers}
            if step in statuses:
                buffers[STATUS] = statuses[step]
                self._device.zero(statuses[step], statuses[step].size)
            step.launcher.enqueue(buffers, step.arguments(run.values), [])
