"""`tune` and its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

from polyfuse.errors import TuningError
from polyfuse.tune.budget import Budget

if TYPE_CHECKING:
    from polyfuse.tune.call_result import CallTuningResult
    from polyfuse.tune.result import TuningResult


def tune(
    kernel: Any,
    recipe: Any = None,
    parameters: Any = None,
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
) -> TuningResult | CallTuningResult:
    """Find the values of a recipe's parameters that make a kernel fastest, and store the winner.

    Without a recipe, the parameters are those of the rules that apply. `parameters` holds every
    size, and any scalars and arrays that should not be random. No trial starts after `trials` of
    them, or after `timeout` seconds. Ctrl-C returns the best so far, and the same call goes on from
    there. `executor` is a Dask client. `reference` is a NumPy function to check against, in place
    of the kernel as it is written.

    For a jitted function, a program or a pipeline, `parameters` holds the arguments of a call. The
    trials go to its launches in proportion to their times. `recipe` may then be a dict, such as
    `{2: blocked}`, with the launches to tune, as `explain` numbers them.
    """
    # Most programs never search, so `import polyfuse` leaves the search out.
    from polyfuse.display.programs.reports import is_whole_call
    from polyfuse.tune.calls import tune_call
    from polyfuse.tune.driver import run
    from polyfuse.tune.problem import Problem
    from polyfuse.tune.spaces import as_space
    from polyfuse.tune.worker import Job

    _require_count("trials", trials, 1)
    _require_count("workers", workers, 1)
    _require_count("seed", seed, 0, optional=False)
    budget = Budget.of(trials, timeout, trial_timeout)
    if executor is not None and workers is not None:
        raise TuningError("With executor=, the cluster has the workers. Leave workers= out.")
    options: dict[str, Any] = {"device": device, "executor": executor, "workers": workers}
    options |= {"resume": resume, "progress": progress}
    if is_whole_call(kernel):
        if reference is not None:
            raise TuningError("Each launch is checked against its own loops. Leave reference= out.")
        if parameters is None and isinstance(recipe, Mapping | tuple) and not _has_numbers(recipe):
            # As for `profile`, the arguments may come second.
            recipe, parameters = None, recipe
        return tune_call(kernel, recipe, parameters, budget, int(seed), **options)
    space, problem = as_space(recipe), Problem.of(kernel, {} if parameters is None else parameters)
    return run(Job(problem, space, reference, int(seed)), budget, **options)


def _has_numbers(recipes: Any) -> bool:
    return isinstance(recipes, Mapping) and any(isinstance(key, Integral) for key in recipes)


def _require_count(name: str, value: Any, least: int, *, optional: bool = True) -> None:
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
    if not (is_count or (optional and value is None)):
        raise TuningError(f"{name} must be an integer of {least} or more, not {value!r}.")
