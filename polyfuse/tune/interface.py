"""`tune`: its arguments, and what becomes of a search that ends early."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from numbers import Integral, Real
from time import monotonic
from typing import Any

from polyfuse.errors import DeviceError, TuningError, first_line, warn
from polyfuse.runtime.devices import get_device
from polyfuse.tune.coordination import Coordinator
from polyfuse.tune.digests import code_digest
from polyfuse.tune.finals import ranking
from polyfuse.tune.laboratory import Job
from polyfuse.tune.lookup import note_new_winners
from polyfuse.tune.pools import DaskPool, LocalPool
from polyfuse.tune.problem import Problem
from polyfuse.tune.processes import Site
from polyfuse.tune.progress import Progress
from polyfuse.tune.records import Hardware, spell
from polyfuse.tune.result import TuningResult
from polyfuse.tune.search import Budget, Search
from polyfuse.tune.spaces import as_space
from polyfuse.tune.store import Store

_TRIAL_TIMEOUT, _LEAST_TRIAL_TIMEOUT = 60.0, 10.0


def tune(
    kernel: Any,
    recipe: Any = None,
    parameters: Mapping[str, Any] | None = None,
    trials: int | None = 40,
    timeout: float | None = None,
    *,
    trial_timeout: float | None = None,
    device: Any = None,
    executor: Any = None,
    workers: int | None = None,
    reference: Any = None,
    resume: bool = True,
    progress: bool | None = None,
    seed: int = 0,
) -> TuningResult:
    """Find the values of a recipe's parameters that make a kernel fastest, and store the winner.

    Without a recipe, the parameters are those of the rules that apply. `parameters` holds every
    size, and any scalars and arrays that should not be random. No trial starts after `trials` of
    them, or after `timeout` seconds. Ctrl-C returns the best so far, and the same call goes on from
    there. `executor` is a Dask client. `reference` is a NumPy function to check against, in place
    of the kernel as it is written.
    """
    _require_count("trials", trials, 1)
    _require_count("workers", workers, 1)
    _require_count("seed", seed, 0, optional=False)
    budget = _budget(trials, timeout, trial_timeout)
    if executor is not None and workers is not None:
        raise TuningError("With executor=, the cluster has the workers. Leave workers= out.")
    space = as_space(recipe)
    job = Job(
        Problem.of(kernel, {} if parameters is None else parameters), space, reference, int(seed)
    )
    store, digest = Store(), code_digest(space.digest(), reference)

    def begin(site: Site) -> Search:
        key = job.problem.key(site.hardware, space.name, digest)
        if not resume:
            store.forget_trials(key)
        return Search(job, key, site, budget, store)

    pool: LocalPool | DaskPool
    if executor is None:
        pool = LocalPool(_pickled(job), device, workers)
    else:
        pool = DaskPool(_pickled(job), device, executor)
    coordinator = Coordinator(pool, begin, budget.trial_timeout)
    try:
        with closing(Progress(f"Tuning {job.problem.kernel.name}", progress)) as bar:
            coordinator.run(bar.show)
    except KeyboardInterrupt:
        if not any(ranking(search.trials) for search in coordinator.searches.values()):
            raise
    else:
        _report_failures(coordinator)
    finally:
        if not all(search.was_stored for search in coordinator.searches.values()):
            note_new_winners()
    return _result(job, coordinator.searches, device)


def _require_count(name: str, value: Any, least: int, *, optional: bool = True) -> None:
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
    if not (is_count or (optional and value is None)):
        raise TuningError(f"{name} must be an integer of {least} or more, not {value!r}.")


def _budget(trials: int | None, timeout: Any, trial_timeout: Any) -> Budget:
    for name, value in (("timeout", timeout), ("trial_timeout", trial_timeout)):
        if value is not None and not (isinstance(value, Real) and float(value) > 0):
            raise TuningError(f"{name} must be a positive number of seconds, not {value!r}.")
    if trial_timeout is None:
        # One candidate that hangs should not use up a short search.
        trial_timeout = min(_TRIAL_TIMEOUT, max(_LEAST_TRIAL_TIMEOUT, (timeout or math.inf) / 4))
    deadline = None if timeout is None else monotonic() + float(timeout)
    return Budget(trials and int(trials), deadline, float(trial_timeout))


def _pickled(job: Job) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(job)
    except Exception as error:  # An object's own __reduce__ can raise anything.
        raise TuningError(
            f"The recipe, the kernel or the reference can't be sent to a worker process "
            f"({first_line(error)}). Make such an object inside the function that uses it."
        ) from error


def _report_failures(coordinator: Coordinator) -> None:
    """Raise unless some search came to an end with a working candidate. Warn of the rest."""
    searches = list(coordinator.searches.values())
    empty = [
        each for each in searches if each.is_done and not (each.winner or ranking(each.trials))
    ]
    errors = [*coordinator.errors, *map(_nothing_works, empty)]
    if not any(search.is_done and search not in empty for search in searches):
        raise errors[0]
    for message in dict.fromkeys(map(str, errors)):
        warn(f"Some of the workers were of no use. {message}")
    for search in searches:
        for message in search.warnings:
            warn(message)


def _nothing_works(search: Search) -> TuningError:
    counts = Counter(trial.status for trial in search.trials.values())
    examples = {trial.status: (point, trial) for point, trial in reversed(search.trials.items())}
    lines = [f"No candidate of {search.key.recipe} works for {search.key}."]
    for status, count in counts.items():
        point, trial = examples[status]
        lines.append(f"{count} {status}, such as {spell(point) or 'the default'}: {trial.detail}")
    lines.append("If the cause lay outside the recipe and is gone, pass resume=False.")
    return TuningError("\n  ".join(lines))


def _result(job: Job, searches: Mapping[Hardware, Search], device: Any) -> TuningResult:
    """That for a device like this process's own, if the cluster has several kinds."""
    useful = {kind: each for kind, each in searches.items() if each.winner or ranking(each.trials)}
    kinds = sorted(useful, key=lambda kind: (not useful[kind].is_done, kind.device, kind.driver))
    if len(kinds) > 1:
        with suppress(DeviceError):
            own = Hardware.of(get_device(device))
            kinds.sort(key=lambda kind: kind != own)
    first, *others = (useful[kind] for kind in kinds)
    return TuningResult(job, first, tuple(TuningResult(job, other) for other in others))
