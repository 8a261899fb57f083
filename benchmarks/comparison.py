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
from benchmarks.workers import LONG_CALL, Failed, Job, Stopped, Worker, wait_until_idle
from benchmarks.workload import OWN, NoParallelLoop, Workload
from polyfuse.testing.timing import format_seconds

Workloads = Callable[[Options], Iterable[Workload]]

_PACKAGES = {
    "numexpr": "numexpr",
    "Numba": "numba",
    "PyTorch": "torch",
    "torch.compile": "torch",
    "JAX": "jax",
}
_PROGRAMS = {"gcc": "gcc", "Polly 14": "clang-14", "Polly 19": "clang-19"}
_COLD = "polyfuse, cold"
_START_UP = 0.1
"""The seconds that a first call may spend on starting threads and loading code."""


@dataclass
class Measurement:
    workload: Workload
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """Each implementation's median in each round."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """How far its calls raised the resident memory above the inputs. That includes the result."""
    slower_than: dict[str, float] = field(default_factory=dict)
    """The peers that were stopped, and after how many seconds."""
    missing: dict[str, str] = field(default_factory=dict)
    """The implementations that might have been the fastest but have no time, and why."""
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    """What polyfuse's first call takes beyond a later one, with an empty and a filled cache."""

    def figures(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "workload"}

    def median(self, implementation: str) -> float:
        return statistics.median(self.seconds[implementation])

    def fastest(self, peers: Iterable[str] | None = None) -> str | None:
        """The fastest of those peers that ran."""
        ran = [p for p in peers or self.seconds if p in self.seconds and p != OWN]
        return min(ran, key=self.median, default=None)

    def speedup(self, peers: Iterable[str] | None = None) -> float | None:
        peer = self.fastest(peers)
        if peer is None or OWN not in self.seconds:
            return None
        return self.median(peer) / self.median(OWN)

    def bound(self) -> float:
        """The seconds after which a peer's first call shows that it is not the fastest, or 0.

        A long first call is itself the peer's time, so it needs less margin than a short one.
        """
        peer = self.fastest()
        if peer is None or not self.workload.has_compiled_peers:
            return 0
        best = self.median(peer)
        return min(3 * best, best + LONG_CALL) + _START_UP

    def row(
        self,
        wanted: float | None = None,
        peers: Sequence[str] | None = None,
        also: Sequence[str] = (),
    ) -> Row:
        """polyfuse against the fastest of the peers. The spread is over the rounds."""
        work, peer, ratio = self.workload, self.fastest(peers), self.speedup(peers)
        if OWN in self.missing:
            return Row(work.name, self.missing[OWN], "", "", "a result", False, {"failed": True})
        details = self.figures() | {"flops": work.flops, "bytes": work.bytes, "dtype": work.dtype}
        own = format_seconds(self.median(OWN))
        if peer is None or ratio is None:
            return Row(work.name, own, "no peer ran", "", details=details)
        ratios = [theirs / ours for theirs, ours in zip(self.seconds[peer], self.seconds[OWN])]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        absent = [p for p in peers or work.implementations if p in self.missing]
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
    *,
    baseline: str = "the fastest peer",
    least: float = 0,
) -> Row:
    """The geometric mean of the speed-ups over the fastest of the peers, and the worst case."""
    ratios = {each.workload.name: ratio for each in measurements if (ratio := each.speedup(peers))}
    if not ratios:
        return Row(name, "", "no peer ran", "")
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    floor = f", none under {least:g}x" if least else ""
    return Row(
        f"{name}, geometric mean of {len(ratios)}",
        "",
        baseline,
        f"{mean:.2f}x, least {ratios[worst]:.2f}x ({worst})",
        "" if wanted is None else f"{wanted:g}x{floor}",
        wanted is None or (mean >= wanted and ratios[worst] >= least),
        {"mean_speedup": mean},
    )


def is_installed(peer: str) -> bool:
    peer = peer.removeprefix("parallel ")
    if peer in _PROGRAMS:
        return shutil.which(_PROGRAMS[peer]) is not None
    return peer not in _PACKAGES or find_spec(_PACKAGES[peer]) is not None


def measure(workloads: Workloads, options: Options) -> Iterator[Measurement]:
    """Each measurement is added to the journal as soon as it is made."""
    journal = Path(options.output, "journal.jsonl") if options.output else None
    lines = journal.read_text().splitlines() if journal and journal.exists() else []
    known = {
        name: figures for name, quick, figures in map(json.loads, lines) if quick == options.quick
    }
    wanted = [each for each in workloads(options) if options.wants(each.name)]
    with _workers(workloads.__module__, wanted, options) as (workers, inputs):
        for workload in wanted:
            if options.resume and workload.name in known:
                yield Measurement(workload, **known[workload.name])
                continue
            found = _measured(workload, workers, _job(workload, inputs), options.rounds)
            if journal:
                with journal.open("a") as file:
                    print(json.dumps([workload.name, options.quick, found.figures()]), file=file)
            yield found


def build(workloads: Workloads, options: Options) -> bool:
    """Fill the caches, and time nothing. Return whether everything was built."""
    wanted, is_complete = [each for each in workloads(options) if options.wants(each.name)], True
    with _workers(workloads.__module__, wanted, options) as (workers, inputs):
        for workload in wanted:
            job = replace(_job(workload, inputs), goal="build")
            for name in workload.implementations:
                if name in workers and (name != OWN or options.cache):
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
    names = dict.fromkeys(name for each in workloads for name in each.implementations)
    peers = [n for n in names if n != OWN and search(options.peers, n) and is_installed(n)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        caches = {
            "POLYFUSE_CACHE_DIR": options.cache or folder,
            "NUMBA_CACHE_DIR": f"{options.peer_cache}/numba",
            "TORCHINDUCTOR_CACHE_DIR": f"{options.peer_cache}/inductor",
        }
        workers = {name: Worker(suite, options, name, **caches) for name in (OWN, *peers)}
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


def _measured(
    workload: Workload, workers: Mapping[str, Worker], job: Job, rounds: int
) -> Measurement:
    found, cold = Measurement(workload), None
    found.missing = {name: "not run" for name in workload.implementations if name not in workers}
    if _COLD in workers:
        with suppress(Failed):  # It fails again below.
            cold = workers[_COLD].run(replace(job, goal="first call")).first_seconds
    running: dict[str, Job] = {}
    # Taking turns spreads a noisy spell over all of them.
    for is_later in (False, *[True] * (rounds - 1)):
        for name in list(running) if is_later else filter(workers.get, workload.implementations):
            turn = running.pop(name) if is_later else replace(job, bound=found.bound())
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
                found.seconds.setdefault(name, []).append(sample.seconds)
                found.peak_bytes[name] = sample.peak_bytes
                if name == OWN:
                    found.warm_seconds = max(sample.first_seconds - sample.seconds, 0)
                    found.cold_seconds = cold and max(cold - sample.seconds, 0)
    return found
