"""`jit`'s side of tuning: a call whose sizes, dtypes and device have a winner runs that."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from polyfuse.codegen.interface import Signature
from polyfuse.errors import DeviceError, PolyfuseError, TuningError, first_line, warn
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import AutomaticVariants, schedule_call, typed_for_call
from polyfuse.runtime.backend import Device
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.variants import Scheduler, Variants
from polyfuse.schedule import moves
from polyfuse.target import Target
from polyfuse.testing.timing import format_seconds
from polyfuse.tune.digests import kernel_digest
from polyfuse.tune.problem import array_dtypes
from polyfuse.tune.records import Hardware, Winner
from polyfuse.tune.replaying import replay_winner
from polyfuse.tune.store import Store, database_path
from polyfuse.tune.winner_records import to_record

_alive: weakref.WeakSet[TunedKernel] = weakref.WeakSet()


class TunedKernel(CompiledKernel):
    """Is scheduled by a stored winner where there is one, and otherwise by the rules."""

    def __init__(self, kernel: Any, device: Any = None, check_bounds: bool = True) -> None:
        super().__init__(kernel, device, check_bounds, _TunedVariants)
        _alive.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return TunedKernel, (self.kernel, self._device_spec, self._check_bounds)


def note_new_winners() -> None:
    """Make the kernels of this process look again. A call that has a plan never does."""
    _stored.cache_clear()
    for kernel in list(_alive):
        kernel.forget_plans()


class _TunedVariants(AutomaticVariants):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._of_winner: dict[str, Variants] = {}

    def specialized(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        placements: Mapping[str, Placement],
        device: Device,
    ) -> Signature:
        winner = self._winner(signature, sizes, device)
        if winner is None or why_unused(winner):
            return super().specialized(signature, sizes, placements, device)
        return signature

    def for_call(self, signature: Signature, sizes: Mapping[str, int], device: Device) -> Variants:
        winner = self._winner(signature, sizes, device)
        if winner is None:
            return super().for_call(signature, sizes, device)
        own = super().for_call(signature, sizes, device) if why_unused(winner) else self
        schedule = _WinnersSchedule(winner, own._schedule or schedule_call)
        record = json.dumps(to_record(winner), sort_keys=True)
        variants = Variants(self.kernel, schedule.apply, record)
        return self._of_winner.setdefault(record, variants)

    def _winner(
        self, signature: Signature, sizes: Mapping[str, int], device: Device
    ) -> Winner | None:
        # The tests that need no analysis of the kernel come first.
        found = [w for w in _winners_named(self.kernel.name) if w.key.sizes == sizes]
        # A new driver may change the times, but seldom makes a good schedule a poor one.
        found = [w for w in found if _serves(w, device)]
        if not found or not all(
            self.kernel.entry.arg_dict[n].offset != 0 for n in signature.layouts
        ):
            return None
        dtypes = array_dtypes(typed_for_call(self.kernel, signature))
        wanted = kernel_digest(self.kernel), dtypes
        found = [w for w in found if (w.key.kernel_digest, w.key.dtypes) == wanted]
        found = [w for w in found if w.key.device == Hardware.of(device).device] or found
        return min(found, key=lambda w: (why_unused(w) is not None, w.seconds), default=None)


def _serves(winner: Winner, device: Device) -> bool:
    """The default device is two launchers on one CPU, and each takes the other's winners."""
    if winner.key.device == Hardware.of(device).device:
        return True
    with suppress(DeviceError):
        default = get_device()
        if default.fallback and device.target.kind == "cpu":
            pair = default, default.fallback()
            return device in pair and winner.key.device in (Hardware.of(d).device for d in pair)
    return False


def why_unused(winner: Winner) -> str | None:
    """Why `jit` keeps its own schedule, if it does."""
    if winner.steps is None:
        return "saved steps can't make it for the calls that the kernel takes"
    if winner.loses_to_automatic:
        assert winner.automatic_seconds is not None
        ours, theirs = map(format_seconds, (winner.seconds, winner.automatic_seconds))
        return f"it took {ours}, and the automatic schedule took {theirs}"
    return None


def as_winner(kernel: Kernel, winner: Winner) -> Kernel:
    """The kernel, with the note by which `explain` says where its schedule comes from."""
    times = [f"{format_seconds(winner.seconds)} a call"]
    if winner.default_seconds is not None:
        times.append(f"against the default's {format_seconds(winner.default_seconds)}")
    note = f"Tuned: the stored winner {winner} applied\n  for {winner.key}\n  {', '.join(times)}"
    return _noted(kernel, note)


def _noted(kernel: Kernel, note: str) -> Kernel:
    return kernel.with_history(kernel.steps, (*kernel.notes, note))


@dataclass(frozen=True)
class _WinnersSchedule:
    winner: Winner
    otherwise: Scheduler

    def apply(self, kernel: Kernel, signature: Signature, target: Target) -> Kernel:
        winner, reason = self.winner, why_unused(self.winner)
        if reason is None:
            try:
                tuned = replay_winner(
                    typed_for_call(kernel, signature), winner.steps, winner.key.sizes
                )
                return as_winner(moves.runnable(tuned, target), winner)
            except PolyfuseError as error:
                reason = first_line(error).rstrip(".")
                warn(f"The stored winner {winner} of {kernel.name!r} is not used: {reason}.")
        note = f"Not tuned: the stored winner {winner} is not used: {reason}"
        return self.otherwise(_noted(kernel, note), signature, target)


def _winners_named(kernel: str) -> list[Winner]:
    path = database_path()
    try:
        status = os.stat(path)
    except OSError:
        return []
    return _stored(kernel, (path, status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=256)
def _stored(kernel: str, state: tuple[Any, ...]) -> list[Winner]:
    """`state` changes with the database."""
    try:
        return Store().winners(kernel)
    except TuningError as error:
        _warn_once(f"pf.jit goes on without stored winners. {error}")
        return []


_warn_once = cache(warn)
