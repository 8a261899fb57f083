"""Timing workloads beside their peers, in alternating rounds.

A suite has a top-level function `workloads(options)`, which every worker calls again.
"""

from __future__ import annotations

import json
import pickle
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from re import search
from typing import Any

from benchmarks.harness import Options, Row
from benchmarks.workers import Failed, Job, Stopped, Worker, wait_until_idle
from benchmarks.workload import LAUNCHERS, OPENCL, OWN, NoParallelLoop, Workload
from polyfuse.formatting import format_seconds

Workloads = Callable[[Options], Iterable[Workload]]

_PACKAGES = {
    "numexpr": "numexpr",
    "Numba": "numba",
    "Numba with prange": "numba",
    "PyTorch": "torch",
    "torch.compile": "torch",
    "JAX": "jax",
}
_PROGRAMS = {"gcc": "gcc", "Polly 14": "clang-14", "Polly 19": "clang-19"}
_COLD = "polyfuse, cold"
_START_UP = 0.1
"""The seconds that a first call may spend on starting threads and loading code."""
_MARGIN = 1.5
"""A peer that takes this many times as long as the fastest is out of the running."""
_SLOW_CALL = 0.5
"""A call of more seconds than this gets one round."""


@dataclass
class Measurement:
    workload: Workload
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """Each implementation's median in each round."""
    slower_than: dict[str, float] = field(default_factory=dict)
    """The peers that were stopped, and after how many seconds."""
    missing: dict[str, str] = field(default_factory=dict)
    """The implementations that might have been the fastest but have no time, and why."""
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    """What polyfuse's first call takes beyond a later one, with an empty and a filled cache."""

    def figures(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "workload"}

    def of_peers(self) -> Measurement:
        tables = (self.seconds, self.slower_than, self.missing)
        kept: list[Any] = [{n: x for n, x in t.items() if n not in LAUNCHERS} for t in tables]
        return Measurement(self.workload, *kept)

    def median(self, implementation: str) -> float:
        return statistics.median(self.seconds[implementation])

    def fastest(self, peers: Iterable[str] | None = None) -> str | None:
        """The fastest of those peers that ran."""
        ran = [p for p in peers or self.seconds if p in self.seconds and p not in LAUNCHERS]
        return min(ran, key=self.median, default=None)

    def speedup(self, peers: Iterable[str] | None = None, launcher: str = OWN) -> float | None:
        peer = self.fastest(peers)
        if peer is None or launcher not in self.seconds:
            return None
        return self.median(peer) / self.median(launcher)

    def bound(self, implementation: str) -> float:
        """The seconds after which a peer's first call shows that it is not the fastest, or 0."""
        peer = self.fastest()
        if peer is None or implementation in LAUNCHERS or not self.workload.has_compiled_peers:
            return 0
        return _MARGIN * self.median(peer) + _START_UP

    def needs_round(self, implementation: str) -> bool:
        """A slow peer has a second chance, as its threads may have started on one core."""
        times, peer = self.seconds[implementation], self.fastest()
        if min(times) > _SLOW_CALL:
            return False
        if peer is None or implementation in LAUNCHERS or len(times) < 2:
            return True
        return min(times) < _MARGIN * self.median(peer)

    def row(
        self,
        wanted: float | None = None,
        peers: Sequence[str] | None = None,
        also: Sequence[str] = (),
    ) -> Row:
        """polyfuse against the fastest of the peers. The spread is over the rounds."""
        work, peer, ratio = self.workload, self.fastest(peers), self.speedup(peers)
        if failures := [f"{n}: {self.missing[n]}" for n in LAUNCHERS if n in self.missing]:
            return Row(work.name, "; ".join(failures), "", "", "a result", False, {"failed": True})
        details = self.figures() | {"flops": work.flops, "bytes": work.bytes, "dtype": work.dtype}
        own = format_seconds(self.median(OWN))
        if peer is None or ratio is None:
            return Row(work.name, own, "no peer ran", "", details=details)
        if through_opencl := self.speedup(peers, OPENCL):
            details["opencl"] = f"{format_seconds(self.median(OPENCL))}, {through_opencl:.2f}x"
        ratios = [theirs / ours for theirs, ours in zip(self.seconds[peer], self.seconds[OWN])]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        absent = [p for p in peers or work.peers if p in self.missing]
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
    measurements: Sequence[Measurement],
    wanted: float | None = None,
    peers: Sequence[str] | None = None,
    *,
    baseline: str = "the fastest peer",
    least: float = 0,
) -> Row:
    """The geometric mean of the speed-ups over the fastest of the peers, and the worst case."""
    ratios = {each.workload.name: ratio for each in measurements if (ratio := each.speedup(peers))}
    if not ratios:
        return Row(name, "", "no peer ran", "")
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    targets = [f"{wanted:g}x"] if wanted else []
    targets += [f"none under {least:g}x"] if least else []
    details = {"mean_speedup": mean, "worst": f"{ratios[worst]:.2f}x ({worst})"}
    details["is_headline"] = peers is None
    if through_opencl := [ratio for each in measurements if (ratio := each.speedup(peers, OPENCL))]:
        details["opencl"] = f"{statistics.geometric_mean(through_opencl):.2f}x"
    return Row(
        f"{name}, geometric mean of {len(ratios)}",
        "",
        baseline,
        f"{mean:.2f}x, least {details['worst']}",
        ", ".join(targets),
        mean >= (wanted or 0) and ratios[worst] >= least,
        details,
    )


def is_installed(peer: str) -> bool:
    peer = peer.removeprefix("parallel ")
    if peer in _PROGRAMS:
        return shutil.which(_PROGRAMS[peer]) is not None
    return peer not in _PACKAGES or find_spec(_PACKAGES[peer]) is not None


def measure(workloads: Workloads, options: Options) -> Iterator[Measurement]:
    """Each measurement is added to the journal as soon as it is made."""
    suite = workloads.__module__
    journal = Path(options.output, f"{suite}{'.quick' * options.quick}.jsonl")
    lines = journal.read_text().splitlines() if options.output and journal.exists() else []
    known = dict(map(json.loads, lines))
    wanted = [each for each in workloads(options) if options.wants(each.name)]
    with _workers(suite, wanted, options) as (workers, inputs):
        for workload in wanted:
            found = Measurement(workload, **known.get(workload.name, {}))
            if not (options.resume and workload.name in known):
                found = found.of_peers() if options.own else Measurement(workload)
                _complete(found, workers, _job(workload, inputs), options.rounds)
                if options.output:
                    with journal.open("a") as file:
                        print(json.dumps([workload.name, found.figures()]), file=file)
            yield found


def build(workloads: Workloads, options: Options) -> bool:
    """Fill the caches, and time nothing. Return whether everything was built."""
    wanted, is_complete = [each for each in workloads(options) if options.wants(each.name)], True
    with _workers(workloads.__module__, wanted, options) as (workers, inputs):
        for workload in wanted:
            job = replace(_job(workload, inputs), goal="build")
            for name in (*LAUNCHERS, *workload.peers):
                if name in workers and (name not in LAUNCHERS or options.cache):
                    try:
                        with suppress(NoParallelLoop):
                            workers[name].run(job)
                    except Failed as error:
                        print(f"{name} fails on {workload.name}: {error}", file=sys.stderr)
                        is_complete = False
            print(f"built {workload.name}", flush=True)
    return is_complete


@contextmanager
def _workers(
    suite: str, workloads: Sequence[Workload], options: Options
) -> Iterator[tuple[dict[str, Worker], Path]]:
    """The workers by name, and the file through which they get their inputs."""
    names = dict.fromkeys(name for each in workloads for name in each.peers)
    peers = [n for n in names if search(options.peers, n) and is_installed(n)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        caches = {
            "POLYFUSE_CACHE_DIR": options.cache or folder,
            "NUMBA_CACHE_DIR": f"{options.peer_cache}/numba",
            "TORCHINDUCTOR_CACHE_DIR": f"{options.peer_cache}/inductor",
        }
        workers = {name: Worker(suite, options, name, **caches) for name in (OWN, *peers)}
        if options.opencl:
            workers[OPENCL] = Worker(suite, options, OWN, **caches, POLYFUSE_DEVICE="cpu")
        if not options.cache:
            workers[_COLD] = Worker(suite, options, OWN, **caches, POCL_CACHE_DIR=f"{folder}/pocl")
        for worker in workers.values():
            stack.enter_context(closing(worker))
        yield workers, Path(folder, "inputs.pickle")


def _job(workload: Workload, inputs: Path) -> Job:
    """The arguments and the expected result are made once, for all the workers."""
    arguments = workload.arguments()
    with inputs.open("wb") as file:
        pickle.dump((arguments, workload.make_check(*arguments)), file, pickle.HIGHEST_PROTOCOL)
    wait_until_idle()
    return Job(workload.name, inputs)


def _complete(found: Measurement, workers: Mapping[str, Worker], job: Job, rounds: int) -> None:
    """Time polyfuse, and the peers unless `found` has their times."""
    workload, cold = found.workload, None
    peers = [] if found.fastest() else workload.peers
    found.missing |= {name: "not run" for name in peers if name not in workers}
    if _COLD in workers:
        with suppress(Failed):  # It fails again below.
            cold = workers[_COLD].run(replace(job, goal="first call")).first_seconds
    running: dict[str, Job] = {}
    # Taking turns spreads a noisy spell over all of them.
    for is_later in (False, *[True] * (rounds - 1)):
        names = filter(found.needs_round, running) if is_later else (*LAUNCHERS, *peers)
        for name in list(filter(workers.get, names)):
            turn = running.pop(name) if is_later else replace(job, bound=found.bound(name))
            try:
                sample = workers[name].run(turn)
            except Stopped:
                found.slower_than[name] = turn.bound
            except Failed as error:
                print(f"{name} fails on {workload.name}: {error}", file=sys.stderr)
                found.missing[name] = str(error)
                found.seconds.pop(name, None)
            except NoParallelLoop:
                pass
            else:
                running[name] = turn
                found.missing.pop(name, None)
                found.seconds.setdefault(name, []).append(sample.seconds)
                if name == OWN:
                    found.warm_seconds = max(sample.first_seconds - sample.seconds, 0)
                    found.cold_seconds = cold and max(cold - sample.seconds, 0)
