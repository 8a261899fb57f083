"""A launch runs the winner for its dtypes, its device and nearby sizes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from polyfuse.codegen.interface import Signature
from polyfuse.errors import DeviceError, PolyfuseError, TuningError, first_line, warn, warn_once
from polyfuse.formatting import format_seconds
from polyfuse.ir.kernel import Kernel
from polyfuse.program.observing import forget_all_plans
from polyfuse.program.variants import schedule_call, typed_for_call
from polyfuse.program.winners.digests import array_dtypes, kernel_digest, undeclared_layouts
from polyfuse.program.winners.records import Hardware, Winner, distance
from polyfuse.program.winners.replaying import (
    replay_winner,
    require_substitutable,
    takes_the_same_sizes,
)
from polyfuse.program.winners.serialization import to_record
from polyfuse.program.winners.store import TuningDatabase, database_path
from polyfuse.runtime.backend import Device
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.launches import require_launchable
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.variants import Scheduler, Variants
from polyfuse.schedule import directives
from polyfuse.target import Target

_are_ignored: ContextVar[bool] = ContextVar("are_ignored", default=False)


def note_new_winners() -> None:
    """Make all in this process look again. A call that has a plan never does."""
    _stored.cache_clear()
    forget_all_plans()


@contextmanager
def without_winners() -> Iterator[None]:
    token = _are_ignored.set(True)
    try:
        forget_all_plans()
        yield
    finally:
        _are_ignored.reset(token)
        forget_all_plans()


class TunedVariants(Variants):
    """Those of the winners of a kernel that would otherwise be scheduled automatically."""

    def __init__(self, automatic: Variants) -> None:
        super().__init__(automatic.kernel)
        self._automatic = automatic
        self._of_winner: dict[str, Variants] = {}
        self._typed: dict[str, tuple[Kernel, tuple[str, dict[str, str]]]] = {}

    def is_general(self, chosen: Variants, signature: Signature, device: Device) -> bool:
        if chosen not in self._of_winner.values():
            return self._automatic.is_general(chosen, signature, device)
        # Otherwise tuning a step whose cache grows would have it traced again at every call.
        tuned = chosen.entry(signature, device).kernel
        return takes_the_same_sizes(self._identified(signature)[0], tuned)

    def specialized(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        placements: Mapping[str, Placement],
        device: Device,
    ) -> Signature:
        if self._serving(signature, sizes, device):
            return signature
        return self._automatic.specialized(signature, sizes, placements, device)

    def for_call(self, signature: Signature, sizes: Mapping[str, int], device: Device) -> Variants:
        if not signature.sizes and (serving := self._serving(signature, sizes, device)):
            return serving
        automatic = self._automatic.for_call(signature, sizes, device)
        for winner in self._nearest_winners(signature, sizes, device)[:1]:
            if winner.key.sizes == sizes:
                # It is not used, and `explain` says why.
                return self._variants(winner, automatic)
        return automatic

    def _serving(
        self, signature: Signature, sizes: Mapping[str, int], device: Device
    ) -> Variants | None:
        for winner in self._nearest_winners(signature, sizes, device):
            is_exact = winner.key.sizes == sizes
            if why_unused(winner) or not (is_exact or winner.beats_automatic):
                break
            variants = self._variants(winner, self._automatic)
            if is_exact or self._fits(variants, signature, sizes, device):
                return variants
        return None

    def _fits(
        self, variants: Variants, signature: Signature, sizes: Mapping[str, int], device: Device
    ) -> bool:
        """A step may have been proved only under an assumption, such as that tiles are full."""
        try:
            entry = variants.entry(signature, device)
            require_substitutable(self._identified(signature)[0], entry.kernel, sizes)
            require_launchable(entry.generated, device, sizes)
        except PolyfuseError:
            return False
        return True

    def _variants(self, winner: Winner, otherwise: Variants) -> Variants:
        schedule = _WinnersSchedule(winner, otherwise.schedule or schedule_call)
        schedule_key = json.dumps(
            [to_record(winner), schedule.otherwise.__qualname__], sort_keys=True
        )
        return self._of_winner.setdefault(
            schedule_key, Variants(self.kernel, schedule.apply, schedule_key)
        )

    def _identified(self, signature: Signature) -> tuple[Kernel, tuple[str, dict[str, str]]]:
        """The kernel with a call's types, and the digest and the dtypes of its winners."""
        if (slot := repr(signature)) not in self._typed:
            typed = typed_for_call(self.kernel, signature)
            digest = kernel_digest(self.kernel, undeclared_layouts(self.kernel, signature))
            self._typed[slot] = typed, (digest, array_dtypes(typed))
        return self._typed[slot]

    def _nearest_winners(
        self, signature: Signature, sizes: Mapping[str, int], device: Device
    ) -> list[Winner]:
        # The tests that need no analysis of the kernel come first.
        named = [] if _are_ignored.get() else _winners_named(self.kernel.name)
        found = [w for w in named if distance(w.key.sizes, sizes) is not None]
        # A new driver may change the times, but seldom makes a good schedule a poor one.
        found = [w for w in found if _serves(w, device)]
        found = [
            w
            for w in found
            if (w.key.kernel_digest, w.key.dtypes) == self._identified(signature)[1]
        ]

        def rank(winner: Winner) -> tuple[Any, ...]:
            is_foreign = winner.key.device != Hardware.of(device).device
            is_unused = why_unused(winner) is not None
            return distance(winner.key.sizes, sizes), is_foreign, is_unused, winner.seconds

        return sorted(found, key=rank)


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
                return as_winner(directives.runnable(tuned, target), winner)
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
        return TuningDatabase().winners(kernel)
    except TuningError as error:
        warn_once(f"pf.jit goes on without stored winners. {error}")
        return []
