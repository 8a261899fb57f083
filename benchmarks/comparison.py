"""Timing workloads beside their peers: a process for each, in alternating rounds.

A suite has a top-level function `workloads(options)`, which every process calls again.
"""

from __future__ import annotations

import importlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from re import search
from typing import Any

import numpy as np

from benchmarks.harness import Options, Row, in_new_process, resident_bytes
from polyfuse.testing.timing import format_seconds, time_calls

OWN = "polyfuse"
_PACKAGES = {
    "numexpr": "numexpr",
    "Numba": "numba",
    "PyTorch": "torch",
    "torch.compile": "torch",
    "JAX": "jax",
}
_PROGRAMS = {"gcc": "gcc", "Polly": "clang-16"}
_BUILT_WHEN_PREPARED = ("gcc", "Polly", "Numba")
_LONG_CALL = 0.5
"""A call that takes more seconds than this is timed once in each round."""

Prepare = Callable[..., Callable[[], Any]]
"""From a workload's arguments to a call that returns a finished result."""


@dataclass(frozen=True)
class Workload:
    name: str
    arguments: Callable[[], Sequence[Any]]
    """The same values in every process."""
    implementations: Mapping[str, Prepare]
    """By name: `OWN`, and the peers. A peer imports its library when it is prepared."""
    check: Callable[..., None]
    """Takes a result and the arguments, and raises if the result is wrong."""
    flops: float = 0
    bytes: float = 0
    """The operations and the memory traffic that can't be avoided, for the roofline."""
    dtype: str = "float32"
    in_place: bool = False
    """Calls change their arguments, which are then restored before each call."""


def close_to(reference: Callable[..., Any], tolerance: float) -> Callable[..., None]:
    """A check against a NumPy function in float64, relative to the result's mean magnitude."""

    def check(result: Any, *arguments: Any) -> None:
        expected = np.asarray(reference(*(np.asarray(x, np.float64) for x in arguments)))
        result = np.asarray(result)
        assert result.dtype == arguments[0].dtype and result.shape == expected.shape
        scale = abs(expected).mean()
        assert (abs(result - expected) <= tolerance * (abs(expected) + scale)).all()

    return check


def called(function: Callable[..., Any]) -> Prepare:
    """For a function that takes the NumPy arrays as they are."""
    return lambda *arguments: partial(function, *arguments)


def with_torch(make: Callable[[], Callable[..., Any]], *, compiled: bool = False) -> Prepare:
    """`make` imports PyTorch and returns the function. It gets tensors that were made before."""

    def prepare(*arrays: Any) -> Callable[[], Any]:
        import torch

        torch.set_grad_enabled(False)
        function = torch.compile(make(), dynamic=False, fullgraph=True) if compiled else make()
        return partial(function, *map(torch.from_numpy, arrays))

    return prepare


def with_jax(make: Callable[[], Callable[..., Any]]) -> Prepare:
    """`make` imports JAX and returns the function. It gets JAX arrays that were made before."""

    def prepare(*arrays: Any) -> Callable[[], Any]:
        import jax

        jax.config.update("jax_enable_x64", True)
        function, on_device = jax.jit(make()), jax.device_put(arrays)
        return lambda: jax.block_until_ready(function(*on_device))

    return prepare


@dataclass
class Measurement:
    workload: Workload
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """Each implementation's median in each round."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """How far its calls raised the resident memory above the inputs. That includes the result."""
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    """What polyfuse's first call takes beyond a later one, with an empty and a filled cache."""

    def median(self, implementation: str) -> float:
        return statistics.median(self.seconds[implementation])

    def fastest(self, peers: Iterable[str] | None = None) -> str | None:
        """The fastest of those peers that ran."""
        ran = [p for p in peers or self.seconds if p in self.seconds and p != OWN]
        return min(ran, key=self.median, default=None)

    def speedup(self, peers: Iterable[str] | None = None) -> float | None:
        peer = self.fastest(peers)
        return None if peer is None else self.median(peer) / self.median(OWN)

    def row(
        self,
        wanted: float | None = None,
        peers: Sequence[str] | None = None,
        also: Sequence[str] = (),
    ) -> Row:
        """polyfuse against the fastest of the peers. The spread is over the rounds."""
        work, peer, ratio = self.workload, self.fastest(peers), self.speedup(peers)
        details = {k: v for k, v in vars(self).items() if k != "workload"}
        details |= {"flops": work.flops, "bytes": work.bytes, "dtype": work.dtype}
        own = format_seconds(self.median(OWN))
        if peer is None or ratio is None:
            return Row(work.name, own, "no peer ran", "", details=details)
        ratios = [theirs / ours for theirs, ours in zip(self.seconds[peer], self.seconds[OWN])]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        absent = [p for p in peers or work.implementations if p not in self.seconds]
        note = f"; without {', '.join(absent)}" if absent else ""
        others = "".join(f"; {self.speedup([p]):.2f}x {p}" for p in also if p in self.seconds)
        return Row(
            work.name,
            own,
            f"{format_seconds(self.median(peer))} ({peer}{note})",
            f"{ratio:.2f}x{spread}{others}",
            "" if wanted is None else f"{wanted:g}x",
            wanted is None or ratio >= wanted,
            details | {"speedup": ratio, "speedups": ratios, "peer": peer, "wanted": wanted},
        )


def mean_row(
    name: str,
    measurements: Iterable[Measurement],
    wanted: float | None = None,
    peers: Sequence[str] | None = None,
) -> Row:
    """The geometric mean of the speed-ups over the fastest of the peers."""
    ratios = [ratio for each in measurements if (ratio := each.speedup(peers))]
    if not ratios:
        return Row(name, "", "no peer ran", "")
    mean = statistics.geometric_mean(ratios)
    return Row(
        f"{name}, geometric mean of {len(ratios)}",
        "",
        ", ".join(peers) if peers else "the fastest peer",
        f"{mean:.2f}x, least {min(ratios):.2f}x",
        "" if wanted is None else f"{wanted:g}x",
        wanted is None or mean >= wanted,
        {"mean_speedup": mean},
    )


def is_installed(peer: str) -> bool:
    if peer in _PROGRAMS:
        return shutil.which(_PROGRAMS[peer]) is not None
    return peer not in _PACKAGES or find_spec(_PACKAGES[peer]) is not None


def measure(
    workloads: Callable[[Options], Iterable[Workload]], options: Options
) -> list[Measurement]:
    found = {w.name: Measurement(w) for w in workloads(options) if options.wants(w.name)}
    if not found:
        return []
    names = dict.fromkeys(n for each in found.values() for n in each.workload.implementations)
    peers = [n for n in names if n != OWN and search(options.peers, n) and is_installed(n)]
    run = partial(in_new_process, time_all, workloads.__module__, asdict(options))
    with tempfile.TemporaryDirectory() as folder:
        caches = {"POLYFUSE_CACHE_DIR": options.cache or folder}
        cold = {} if options.cache else run(OWN, False, **caches, POCL_CACHE_DIR=f"{folder}/pocl")
        # Taking turns spreads a noisy spell over all of them.
        for implementation in [OWN, *peers] * options.rounds:
            for name, (first, median, peak) in run(implementation, True, **caches).items():
                each = found[name]
                each.seconds.setdefault(implementation, []).append(median)
                each.peak_bytes[implementation] = peak
                if implementation == OWN:
                    each.warm_seconds = max(first - median, 0)
                    each.cold_seconds = max(cold[name][0] - median, 0) if cold else None
    return list(found.values())


def time_all(module: str, settings: dict[str, Any], implementation: str, repeat: bool) -> Any:
    options = Options(**settings)
    seconds = (0.1 if options.quick else 0.3) if repeat else None
    return {
        workload.name: _time(workload, implementation, seconds)
        for workload in importlib.import_module(module).workloads(options)
        if implementation in workload.implementations and options.wants(workload.name)
    }


def _time(workload: Workload, implementation: str, seconds: float | None) -> tuple[float, ...]:
    """The first call with its preparation, the median of later ones, and their peak memory."""
    arguments = workload.arguments()
    originals = [np.copy(x) for x in arguments] if workload.in_place else arguments

    def restore() -> None:
        for array, original in zip(arguments, originals):
            if isinstance(array, np.ndarray):
                array[...] = original

    before, start = resident_bytes(), time.perf_counter()
    call = workload.implementations[implementation](*arguments)
    prepared = time.perf_counter()
    result = call()
    end = time.perf_counter()
    if seconds is None:
        return (end - start,)
    kept = resident_bytes() - before
    try:
        workload.check(result, *originals)
    except AssertionError as error:
        raise AssertionError(f"{implementation} gets {workload.name} wrong.") from error
    kept -= getattr(result, "nbytes", 0)
    del result
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, prepare = resident_bytes(), restore if workload.in_place else None
    if end - prepared < _LONG_CALL:
        median = time_calls(call, seconds=seconds, prepare=prepare).median
    elif implementation in _BUILT_WHEN_PREPARED:
        median = end - prepared
    else:
        median = _time_after_a_long_call(call, seconds, prepare)
    return end - start, median, max(kept, 0) + resident_bytes("VmHWM") - before


def _time_after_a_long_call(
    call: Callable[[], Any], seconds: float, prepare: Callable[[], None] | None
) -> float:
    """The first call may have been long only because it compiled."""
    if prepare:
        prepare()
    start = time.perf_counter()
    call()
    taken = time.perf_counter() - start
    if taken > _LONG_CALL:
        return taken
    return time_calls(call, seconds=seconds, prepare=prepare).median
