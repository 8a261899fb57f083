"""Runs seeds of the generators, and prints the tallies and a script for each kind of failure."""

import argparse
import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import polyfuse as pf
from tests.property.harness import Fault
from tests.property.seeds import GENERATORS, MIX, reduced, reproducer, run_script, script_for

SEEDS_PER_PROCESS = 1000
"""Bounds the memory that caches and loaded kernels take."""


def cpu_seconds():
    """With those of the compilers that this process has waited for."""
    return sum(os.times()[:4])


def start_timers(limit):
    """Either signal ends the process, even inside isl. The second is for a deadlock."""
    signal.setitimer(signal.ITIMER_PROF, limit)
    signal.setitimer(signal.ITIMER_REAL, 10 * limit)


def work(name, seeds, limit, connection):
    for seed in seeds:
        start = cpu_seconds()
        start_timers(limit)
        fault, tally = run_script(script_for(name, seed))
        outcome = {"tally": tally, "seconds": cpu_seconds() - start}
        connection.send(outcome | ({"kind": fault.kind, "detail": fault.detail} if fault else {}))


def work_on_reduction(name, seed, limit, connection):
    start_timers(limit)
    parts = script_for(name, seed)
    fault, _ = run_script(parts)
    if fault:
        connection.send(reproducer(*reduced(parts, fault)))


def answers(function, *arguments):
    """What a child process sends, and last its exit code. This process never opens a device."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=function, args=(*arguments, theirs))
    child.start()
    theirs.close()
    try:
        while True:
            yield ours.recv()
    except EOFError:
        child.join()
        yield child.exitcode
    finally:
        child.kill()


def outcomes(name, seeds, limit):
    """A record for each seed. After a crash or a hang, a new process takes the next one."""
    while seeds:
        batch = seeds[:SEEDS_PER_PROCESS]
        for answer in answers(work, name, batch, limit):
            if answer in (-signal.SIGPROF, -signal.SIGALRM):
                answer = {"kind": "no end", "detail": f"in {limit} s", "seconds": limit}
            elif isinstance(answer, int):
                answer = {"kind": "crash", "detail": f"exit code {answer}", "seconds": 0}
            if batch:
                yield {"generator": name, "seed": batch.pop(0), "tally": {}} | answer
                seeds = seeds[1:]


def script_of(record, options):
    name, seed = record["generator"], record["seed"]
    if options.reduce and record["kind"] not in ("no end", "crash"):
        script = next(answers(work_on_reduction, name, seed, options.limit))
        if isinstance(script, str):
            return script
    return reproducer(script_for(name, seed), Fault(record["kind"], record["detail"]))


def summary(records):
    built = sum("built" in record["tally"] for record in records)
    return (
        f"{len(records)} seeds ({built} built for a device, {len(records) - built} not), "
        f"{sum('kind' in record for record in records)} failed, "
        f"{sum(record['seconds'] for record in records):.0f} CPU-seconds"
    )


def report(name, records, options):
    tally, failed = Counter(), {}
    for record in records:
        tally.update(record["tally"])
        if "kind" in record:
            failed.setdefault(record["kind"], []).append(record)
    del tally["built"]
    print(f"{name}: {summary(records)}")
    print(f"  {', '.join(f'{count} {what}' for what, count in sorted(tally.items()))}", flush=True)
    for kind, each in failed.items():
        print(f"  FAILED, {kind}: {len(each)} seeds, from {[r['seed'] for r in each[:20]]}")
        for record in each[: options.show]:
            print(f"# {name}, seed {record['seed']}\n{script_of(record, options)}\n", flush=True)


def run(name, seeds, options):
    """The seeds' records: those that the log has, and the rest by running them."""
    logged = map(json.loads, options.log.read_text().splitlines())
    records = {r["seed"]: r for r in logged if r["generator"] == name and r["seed"] in seeds}
    with options.log.open("a") as log:
        for record in outcomes(name, [s for s in seeds if s not in records], options.limit):
            print(json.dumps(record), file=log, flush=True)
            records[record["seed"]] = record
    return [records[seed] for seed in seeds]


def parse_options():
    listing = "\n".join(f"  {name}: {each.__doc__}" for name, each in GENERATORS.items())
    parser = argparse.ArgumentParser(
        "python -m tests.property",
        description=f"{__doc__}\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("generators", nargs="*", help="by default, all")
    parser.add_argument("--seeds", type=int, default=200, help="shared among the generators")
    parser.add_argument("--first", type=int, default=0, help="each generator's first seed")
    parser.add_argument("--log", type=Path, default=os.devnull, help="to resume from, and add to")
    parser.add_argument("--limit", type=float, default=60, help="CPU seconds for one seed")
    parser.add_argument("--show", type=int, default=2, help="scripts for each kind of failure")
    parser.add_argument("--reduce", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    if unknown := set(options.generators) - GENERATORS.keys():
        parser.error(f"unknown generators {sorted(unknown)}: choose from {', '.join(GENERATORS)}")
    return options


def main():
    options, everything = parse_options(), []
    options.log.open("a").close()
    pf.set_caching_enabled(False)
    print(f"# testing {Path(pf.__file__).parent}", flush=True)
    shares = {name: MIX[GENERATORS[name]] for name in options.generators or GENERATORS}
    for name, share in shares.items():
        count = -(-options.seeds * share // sum(shares.values()))
        records = run(name, range(options.first, options.first + count), options)
        report(name, records, options)
        everything += records
    print(f"In all: {summary(everything)}")
    return int(any("kind" in record for record in everything))


if __name__ == "__main__":
    sys.exit(main())
