"""Counts the seeds that reach each optimisation between a checked kernel and its result.

No result shows that one ran, so this looks inside polyfuse.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from polyfuse.codegen.generate import generate
from polyfuse.codegen.library.work_stealing import fresh_counters
from polyfuse.codegen.vector.load_reuse import LoadReuse
from polyfuse.lowering import passes
from polyfuse.lowering.guard_elimination import GuardElimination
from polyfuse.lowering.recomputation import recomputed_scalars
from tests.property.harness import TALLY


def _returns_something(result, *arguments):
    return result is not None and not (isinstance(result, dict) and not result)


def _rewrites(result, nest, *arguments):
    return result.statements != nest.statements


PATHS = {
    "built": (generate, _returns_something),
    "guard elimination": (GuardElimination._whole_tile, _returns_something),
    "load reuse": (LoadReuse.opened, _returns_something),
    "recomputation": (recomputed_scalars, _returns_something),
    "work stealing": (fresh_counters, _returns_something),
}
"""A function, and what tells from its result and its arguments that it had an effect."""
PASSES = {
    "parallel_reductions": "partial accumulators",
    "register_accumulators": "register accumulators",
}


def _holders(function):
    """The method's class, or each module that has imported the function."""
    if owner := function.__qualname__.rpartition(".")[0]:
        return [getattr(sys.modules[function.__module__], owner)]
    modules = [module for name, module in sys.modules.items() if name.startswith("polyfuse.")]
    return [module for module in modules if vars(module).get(function.__name__) is function]


def _counting(label, function, has_effect):
    def counted(*args, **kwargs):
        result = function(*args, **kwargs)
        if has_effect(result, *args):
            TALLY[label] = 1
        return result

    return counted


@contextmanager
def counting_paths():
    with ExitStack() as stack:
        for label, (function, has_effect) in PATHS.items():
            counted = _counting(label, function, has_effect)
            for holder in _holders(function):
                stack.enter_context(mock.patch.object(holder, function.__name__, counted))
        counted_passes = [
            passes.Pass(name, _counting(PASSES[name], run, _rewrites) if name in PASSES else run)
            for name, run in passes.PASSES
        ]
        stack.enter_context(mock.patch.object(passes, "PASSES", counted_passes))
        yield
