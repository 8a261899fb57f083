"""What a worker process does with a candidate: make it, check it, and time it."""

from __future__ import annotations

import json
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from time import perf_counter
from typing import Any, NamedTuple

from pytools.persistent_dict import KeyBuilder

from polyfuse.errors import (
    ArgumentError,
    IllegalTransform,
    PolyfuseError,
    StepsError,
    first_line,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import AutomaticVariants
from polyfuse.program.winners.records import Hardware, Point
from polyfuse.program.winners.replaying import replay_winner
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.binding import Placed, declared_placement, require_inputs
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.launches import require_launchable
from polyfuse.runtime.requirements import Requirements
from polyfuse.runtime.variants import Variants
from polyfuse.target import Target
from polyfuse.testing.reference import Case, Oracle
from polyfuse.testing.resident import Resident
from polyfuse.testing.runners import own_arguments, with_strides
from polyfuse.testing.timing import Timing, rounds
from polyfuse.transform.recipes import RecipeFault
from polyfuse.tune.problem import Problem
from polyfuse.tune.spaces import Space

_TRIAL_SECONDS = 0.25
_FEWEST_CALLS, _MOST_CALLS = 5, 300
_SLOW, _HOPELESS = 2, 10
"""As multiples of the best time."""
# A first call pays for page faults and cold caches, but not this much.
_FIRST_CALL_SECONDS = 0.1
# Another process may hold a core for this long.
_BURST_SECONDS = 0.04
_KEPT_CANDIDATES, _KEPT_LAYOUTS = 16, 4


@dataclass(frozen=True)
class Job:
    problem: Problem
    space: Space
    reference: Any
    """A NumPy function or a kernel, or None for the problem's kernel in its written order."""
    seed: int


@dataclass(frozen=True)
class DeviceInfo:
    hardware: Hardware
    target: Target

    @staticmethod
    def of(device: Device) -> DeviceInfo:
        return DeviceInfo(Hardware.of(device), device.target)


class Failure(Exception):
    """A candidate is out. The arguments are its status and the reason."""


def _restrided(arguments: dict[str, Any], strides: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    return arguments | {name: with_strides(arguments[name], own) for name, own in strides.items()}


class _Restriding(NamedTuple):
    """A candidate that is checked on arrays with the strides of its launch."""

    compiled: CompiledKernel
    strides: Mapping[str, Sequence[int]]

    @property
    def kernel(self) -> Kernel:
        return self.compiled.kernel

    def __call__(self, **arguments: Any) -> None:
        own = _restrided(arguments, self.strides)
        self.compiled(**own)
        for name in self.strides.keys() & self.kernel.nest.outputs:
            arguments[name][...] = own[name]


class Evaluator:
    """Each method works without the others, as a new process may have taken an old one's place.

    In place of a point, None stands for the automatic schedule.
    """

    def __init__(self, job: Job, device: Any) -> None:
        self._job, self._problem, self._device = job, job.problem, get_device(device)
        kernel, given = job.problem.kernel, {**job.problem.inputs, **job.problem.sizes}
        source = kernel if job.reference is None else job.reference
        self._reference = Oracle(source, [kernel], given, self._device, job.seed)
        self._candidate = lru_cache(_KEPT_CANDIDATES)(self._make)
        self._buffers: dict[str, Resident] = {}
        self._reference_seconds = 0.0

    @cached_property
    def _cases(self) -> list[Case]:
        start = perf_counter()
        cases = list(self._reference.cases(self._problem.sizes))
        self._reference.require_numbers()
        self._reference_seconds = perf_counter() - start
        return cases

    def _make(self, point: Point | None) -> CompiledKernel:
        kernel, target = self._problem.kernel, self._device.target
        with _failing_as("illegal"):
            if point is None:
                own = self._problem.schedule
                variants_of = partial(Variants, schedule=own) if own else AutomaticVariants
                return CompiledKernel(kernel, self._device, True, variants_of)
            return CompiledKernel(self._job.space.apply(kernel, target, point), self._device)

    def _resident(self, kernel: Kernel) -> Resident:
        """Candidates are timed on the same memory, since its place affects their speed."""
        layout = str([(a.name, a.shape, a.strides) for a in Parameters(kernel).by_name.values()])
        if layout not in self._buffers:
            if len(self._buffers) >= _KEPT_LAYOUTS:
                self._buffers.clear()
            own = self._as_called(kernel)
            updated = set(kernel.nest.outputs).intersection(self._reference.generator.inputs)
            self._buffers[layout] = Resident(self._device, own, updated)
        return self._buffers[layout]

    def _as_called(self, kernel: Kernel) -> dict[str, Any]:
        return _restrided(own_arguments(kernel, self._cases[-1].arguments), self._problem.strides)

    def run_reference(self) -> float:
        """Return the seconds that it took."""
        return self._reference_seconds if self._cases else 0.0

    def generate(self, point: Point | None) -> str:
        """Return a digest of the candidate's code, which is not built yet."""
        candidate, arguments = self._candidate(point), self._cases[-1].arguments
        kernel = candidate.kernel
        with _failing_as("over limit"):
            declared = Parameters(kernel)
            given = {
                n: declared.accept(n, arguments[n]) for n in declared.by_name if n in arguments
            }
            require_inputs(declared, given)
            sizes = {name: given[name] for name in declared.sizes}
            places = {name: declared_placement(declared, name, sizes) for name in declared.arrays}
            dtypes = {name: declared.type_of(name, value) for name, value in given.items()}
            Requirements.of(kernel.nest, declared).check(sizes)
            device = candidate.device
            signature = Placed(declared, dtypes, sizes, places).signature(device, True)
            code = Variants(kernel).code(signature, device)
            require_launchable(code, device, sizes)
        return KeyBuilder()((code.source, code.schedule, code.scratch, code.build_options))

    def check(self, point: Point | None) -> None:
        compiled = self._candidate(point)
        if point is None and self._job.space.starts_from_rules:
            self._require_other_than_rules(compiled)
        for case in self._cases:
            with _failing_as("error"):
                mismatch = case.mismatch(_Restriding(compiled, self._problem.strides))
            if mismatch:
                raise Failure("wrong", " ".join(mismatch.split()))

    def _require_other_than_rules(self, automatic: CompiledKernel) -> None:
        """Only at some sizes does `jit` depart from the rules' default, which is a candidate."""
        kernel = self._problem.kernel
        with _failing_as("error"):
            chosen = automatic.variant(**self._as_called(kernel)).kernel
            usual = self._job.space.apply(kernel, self._device.target, ())
        if chosen.steps == usual.steps:
            raise Failure("duplicate", "It is the default.")

    def time(
        self, point: Point, best: float, baseline: tuple[Point, float] | None
    ) -> tuple[Timing, bool]:
        """Return the times, and whether the candidate was given up as slow.

        The baseline is an earlier candidate with its time. It is called in turns with this one,
        whose times are scaled by how much faster or slower the machine has become since.
        """
        timer = self._timer(point)
        baseline_timer, usual = (
            (self._timer(baseline[0]), baseline[1]) if baseline else (lambda: 1.0, 1.0)
        )
        with _failing_as("error"):
            first = timer()
            if first > _HOPELESS * best + _FIRST_CALL_SECONDS:
                return Timing((first,)), True
            baseline_timer()
            samples = []
            for _ in rounds(_TRIAL_SECONDS, _FEWEST_CALLS, _MOST_CALLS, perf_counter):
                samples.append(timer() * usual / baseline_timer())
                if _is_beaten(samples, best):
                    return Timing(tuple(samples)), True
        return Timing(tuple(samples)), False

    def time_in_turns(
        self, points: Sequence[Point | None], fewest_rounds: int, seconds_each: float
    ) -> list[Timing]:
        """Time the candidates in turns, so that whatever disturbs one disturbs them all."""
        timers = list(map(self._timer, points))
        samples: list[list[float]] = [[] for _ in points]
        running, shuffler = list(range(len(points))), random.Random(self._job.seed)
        with _failing_as("error"):
            for timer in timers:
                timer()
            for _ in rounds(seconds_each * len(points), fewest_rounds, _MOST_CALLS, perf_counter):
                for each in shuffler.sample(running, len(running)):
                    samples[each].append(timers[each]())
                best = min(statistics.median(samples[each]) for each in running)
                running = [each for each in running if not _is_beaten(samples[each], best)]
        return [Timing(tuple(each)) for each in samples]

    def _timer(self, point: Point | None) -> Callable[[], float]:
        compiled = self._candidate(point)
        resident = self._resident(compiled.kernel)

        def timer() -> float:
            resident.restore()
            return self._device.seconds_of(lambda: resident.run(compiled))

        return timer

    def steps(self, point: Point) -> Any:
        """The JSON document of the candidate's steps, if `jit` can make it from those."""
        kernel, original = self._candidate(point).kernel, self._problem.kernel
        with _failing_as("illegal"):
            document = json.loads(kernel.steps[len(original.steps) :].to_json())
            if replay_winner(original, document, self._problem.sizes) != kernel:
                raise StepsError("Its steps alone make another kernel.")
        return document


def _is_beaten(samples: Sequence[float], best: float) -> bool:
    return len(samples) >= 3 and sum(samples) > _BURST_SECONDS and min(samples) > _SLOW * best


@contextmanager
def _failing_as(status: str) -> Iterator[None]:
    """A refusal gets the status. An exception that nobody raised on purpose is an "error"."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, PolyfuseError):
            raise Failure("error", f"{type(error).__name__}: {first_line(error)}") from error
        if isinstance(error, RecipeFault):
            status = "error"
        elif status == "over limit" and isinstance(error, ArgumentError | IllegalTransform):
            status = "illegal"
        raise Failure(status, " ".join(str(error).split())) from error
