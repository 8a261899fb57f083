"""Running a job from start to result, and what becomes of one that ends early."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from polyfuse.errors import DeviceError, TuningError, first_line, warn
from polyfuse.program.winners.lookup import note_new_winners
from polyfuse.program.winners.records import Hardware, Key, spell
from polyfuse.program.winners.store import TuningDatabase
from polyfuse.runtime.devices import get_device
from polyfuse.tune.budget import Budget
from polyfuse.tune.cluster import DaskPool
from polyfuse.tune.coordination import Coordinator
from polyfuse.tune.digests import code_digest
from polyfuse.tune.pools import LocalPool
from polyfuse.tune.progress import Progress
from polyfuse.tune.remeasure import ranking
from polyfuse.tune.result import TuningResult
from polyfuse.tune.search import Search
from polyfuse.tune.worker import DeviceInfo, Job


def run(
    job: Job,
    budget: Budget,
    *,
    device: Any,
    executor: Any,
    workers: int | None,
    resume: bool,
    progress: bool | None,
    title: str = "",
) -> TuningResult:
    store = TuningDatabase()

    def begin(device_info: DeviceInfo) -> Search:
        key = _migrated(job, device_info.hardware, store)
        if not resume:
            store.forget_trials(key)
        return Search(job, key, device_info, budget, store)

    pool: LocalPool | DaskPool
    if executor is None:
        pool = LocalPool(_pickled(job), device, workers)
    else:
        pool = DaskPool(_pickled(job), device, executor)
    coordinator = Coordinator(pool, begin, budget.trial_timeout)
    try:
        with closing(Progress(f"Tuning {title or job.problem.kernel.name}", progress)) as bar:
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


def key_of(job: Job, hardware: Hardware) -> Key:
    return job.problem.key(hardware, job.space.name, code_digest(job.space.digest(), job.reference))


def _migrated(job: Job, hardware: Hardware, store: TuningDatabase) -> Key:
    """The search's key. One that is stored under the digest of its recipe's lists gets it too."""
    key = key_of(job, hardware)
    old = replace(key, recipe_digest=code_digest(job.space.former_digest(), job.reference))
    if old != key and store.has(old) and not store.has(key):
        try:
            store.refile(old, key.recipe_digest)
        except TuningError:
            # A database that is read-only still has its winner.
            return old
    return key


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
