"""`polyfuse tune` and `polyfuse winners`."""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from typing import Any

import numpy as np

import polyfuse as pf
from polyfuse.analysis.sizes import default_sizes
from polyfuse.cli.loading import Loader
from polyfuse.cli.options import (
    add_call_options,
    add_shape_option,
    examples,
    loaded_kernel,
    natural_number,
)
from polyfuse.errors import first_line
from polyfuse.extras import require
from polyfuse.formatting import counted, format_seconds
from polyfuse.program.winners.lookup import why_unused
from polyfuse.program.winners.store import TuningDatabase
from polyfuse.tune.problem import with_input_dtypes


def add_commands(commands: Any) -> None:
    summary = "search a recipe's or the rules' parameters, and store the winner"
    parser = commands.add_parser("tune", help=summary, description=f"{summary.capitalize()}.")
    parser.set_defaults(command=_tune, usage_error=parser.error, steps=None, set=[])
    add = parser.add_argument
    add("kernel", metavar="FILE.py[:kernel]")
    add("--recipe", metavar="FILE[:name]", help="the default is the rules that apply")
    add_call_options(parser, "a size, of which a kernel needs each, or an integer argument")
    add_shape_option(parser)
    add("--trials", type=_trials, default=40, metavar="N|all", help="at most (default: 40)")
    add("--timeout", type=float, metavar="SECONDS", help="start no trial after this time")
    add("--trial-timeout", type=float, metavar="SECONDS", help="after which a candidate has hung")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--workers", type=natural_number, metavar="N", help="processes on this machine")
    where("--scheduler", metavar="ADDRESS", help="of a Dask cluster to run the trials on")
    add("--restart", action="store_true", help="discard the stored trials of this search")
    add("--seed", type=natural_number, default=0, help="of the search and the random inputs")
    add("--export", metavar="FILE.json", help="add the kernel's winners to this file")

    parser = commands.add_parser("winners", help="list, export or import the stored winners")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    actions.add_parser("list", help="show them all").set_defaults(command=_list)
    for name, command, summary in (
        ("export", _export, "add them all to a JSON file"),
        ("import", _import, "add those of a JSON file to the database"),
    ):
        action = actions.add_parser(name, help=summary)
        action.add_argument("file", metavar="FILE.json")
        action.set_defaults(command=command)


def _trials(text: str) -> int | None:
    return None if text == "all" else natural_number(text)


def _function(options: argparse.Namespace, loader: Loader) -> tuple[Any, dict[str, Any]]:
    """Its floats are random, and its other arrays are zeros, which are valid as indices."""
    arguments, generator = examples(options), np.random.default_rng(options.seed)
    for array in (x for x in arguments.values() if isinstance(x, np.ndarray)):
        array[...] = generator.random(array.shape) * (array.dtype.kind in "fc")
    return loader.function(options.kernel), arguments


def _kernel(options: argparse.Namespace, loader: Loader) -> tuple[Any, dict[str, Any]]:
    kernel, sizes = with_input_dtypes(*loaded_kernel(options, loader)), dict(options.size)
    if missing := sorted(kernel.nest.sizes - sizes.keys() - default_sizes(kernel.entry).keys()):
        wanted = " ".join(f"--size {name}=..." for name in missing)
        options.usage_error(f"the best schedule depends on the sizes, so give {wanted}")
    return kernel, sizes


def _tune(options: argparse.Namespace) -> None:
    loader = Loader()
    kernel, parameters = (_function if options.shape else _kernel)(options, loader)
    recipe = loader.recipe(options.recipe) if options.recipe else None
    with _client(options.scheduler) if options.scheduler else nullcontext() as client:
        result = pf.tune(
            kernel,
            recipe,
            parameters,
            options.trials,
            options.timeout,
            trial_timeout=options.trial_timeout,
            device=options.device,
            executor=client,
            workers=options.workers,
            resume=not options.restart,
            seed=options.seed,
        )
    print(result)
    if not result.is_final:
        raise KeyboardInterrupt
    if options.export:
        _write_winners(options.export, kernel)


def _client(address: str) -> Any:
    distributed = require("distributed", extra="dask", purpose="--scheduler")
    try:
        return distributed.Client(address)
    except (OSError, ValueError) as error:
        raise pf.TuningError(f"Can't reach the scheduler {address}: {first_line(error)}") from error


def _list(_: argparse.Namespace) -> None:
    store = TuningDatabase()
    winners = store.winners()
    print(f"{counted(len(winners), 'winner')} in {store.path}")
    for winner in sorted(winners, key=lambda winner: (str(winner.key), winner.seconds)):
        print(f"{winner.key}\n  {winner}: {format_seconds(winner.seconds)}")
        if reason := why_unused(winner):
            print(f"  pf.jit doesn't use it: {reason}")


def _export(options: argparse.Namespace) -> None:
    _write_winners(options.file)


def _write_winners(path: str, kernel: Any = None) -> None:
    print(f"Exported {counted(pf.export_winners(path, kernel), 'winner')} to {path}.")


def _import(options: argparse.Namespace) -> None:
    count = pf.import_winners(options.file)
    print(f"Imported {counted(count, 'winner')} into {TuningDatabase().path}.")
