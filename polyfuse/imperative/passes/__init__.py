"""From the statements as they were recorded to loops over scalars. Each pass edits the block."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from polyfuse.imperative.ir.statements import Block, listing
from polyfuse.imperative.passes.accumulators import find_accumulators
from polyfuse.imperative.passes.dead_code import remove_dead_code
from polyfuse.imperative.passes.dependences import DependenceTest
from polyfuse.imperative.passes.extrema import find_extrema
from polyfuse.imperative.passes.index_arrays import check_index_arrays
from polyfuse.imperative.passes.inlining import inline_temporaries
from polyfuse.imperative.passes.jamming import jam_recurrences
from polyfuse.imperative.passes.lifetimes import add_releases
from polyfuse.imperative.passes.parallel import share_loops
from polyfuse.imperative.passes.raising import raise_loops
from polyfuse.imperative.passes.scalarization import scalarize
from polyfuse.imperative.passes.splitting import split_interiors
from polyfuse.imperative.passes.tiling import tile_recurrences
from polyfuse.imperative.passes.versioning import version_checked_loops
from polyfuse.imperative.values.builder import Builder


def optimise(body: Block, build: Builder, add_launches: Callable[[Block], None]) -> None:
    dependences, numbers = DependenceTest(build.prover, build.numbers), build.numbers
    passes: list[tuple[str, Callable[[Block], None]]] = [
        ("inlining", lambda block: inline_temporaries(block, dependences)),
        ("extrema", find_extrema),
        ("accumulators", find_accumulators),
        ("dead_code", remove_dead_code),
        ("raising", lambda block: raise_loops(block, dependences, numbers)),
        ("launches", add_launches),
        ("tiling", lambda block: tile_recurrences(block, build.prover, numbers)),
        ("jamming", lambda block: jam_recurrences(block, numbers)),
        ("scalarization", lambda block: scalarize(block, numbers)),
        ("index_arrays", lambda block: check_index_arrays(block, numbers)),
        ("versioning", lambda block: version_checked_loops(block, numbers)),
        ("splitting", lambda block: split_interiors(block, numbers, {})),
        ("parallel", lambda block: share_loops(block, dependences, numbers)),
        ("lifetimes", add_releases),
    ]
    for name, run in passes:
        run(body)
        if os.environ.get("POLYFUSE_PRINT_PASSES", "0") != "0":
            print(f"# after {name}\n{listing(body)}\n", file=sys.stderr)
