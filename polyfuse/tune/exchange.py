"""Winners as a JSON file, for a user's repository."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from polyfuse.errors import TuningError
from polyfuse.ir.documents import read_json, require_format, write_whole
from polyfuse.loopy_io.from_loopy import as_kernel, unwrapped
from polyfuse.program.winners.digests import kernel_digest, undeclared_layouts
from polyfuse.program.winners.lookup import note_new_winners
from polyfuse.program.winners.records import Winner
from polyfuse.program.winners.serialization import from_record, to_record
from polyfuse.program.winners.store import TuningDatabase

FORMAT = "polyfuse-winners"
FORMAT_VERSION = 1


def export_winners(path: str | os.PathLike[str], kernels: Any = None) -> int:
    """Write the stored winners of a kernel, a list of them, or all. Return how many there were.

    A jitted function, a program or a pipeline stands for the kernels of its latest call.

    The winners of other searches that are in the file already, such as other devices', stay.
    """
    _require_path(path)
    winners = TuningDatabase().winners()
    if kernels is not None:
        chosen = kernels if isinstance(kernels, list | tuple | set) else [kernels]
        wanted = {identity for each in chosen for identity in _identities(each)}
        winners = [w for w in winners if (w.key.kernel, w.key.kernel_digest) in wanted]
    earlier = _load(path) if os.path.exists(path) and os.path.getsize(path) else []
    merged = sorted(_by_search([*earlier, *winners]).items())
    records = ",".join(f"\n    {_format(to_record(winner))}" for _, winner in merged)
    header = f'{{\n  "format": "{FORMAT}",\n  "version": {FORMAT_VERSION},\n  "winners": ['
    write_whole(path, f"{header}{records}\n  ]\n}}\n", TuningError)
    return len(winners)


def _identities(subject: Any) -> Iterator[tuple[str, str]]:
    # `import polyfuse` leaves the views out.
    from polyfuse.display.programs.reports import NOT_RUN, is_whole_call, report_of

    if not is_whole_call(subject):
        kernel = as_kernel(unwrapped(subject))
        yield kernel.name, kernel_digest(kernel)
        return
    report = report_of(subject)
    if NOT_RUN in report.heading:
        raise TuningError(f"Call {report.name} first. Its kernels depend on its arguments.")
    for step in (launch.step for launch in report.launches if launch.step):
        kernel, signature = step.variants.kernel, step.launcher.variant.signature
        yield kernel.name, kernel_digest(kernel, undeclared_layouts(kernel, signature))


def import_winners(path: str | os.PathLike[str]) -> int:
    """Add a file's winners to the database, all or none. Return how many the file has.

    A stored winner of the same search stays if it came from more trials. The file holds data only:
    nothing that it names is run or imported, and each step is proved again before it is used.
    """
    _require_path(path)
    winners, store = _load(path), TuningDatabase()
    stored = _by_search(store.winners())
    news = [
        winner
        for search, winner in _by_search(winners).items()
        if search not in stored
        or (winner != stored[search] and winner.trials >= stored[search].trials)
    ]
    if news:
        store.add_winners(news)
        note_new_winners()
    return len(winners)


def _require_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TuningError(f"Expected the path of a JSON file, not a {type(path).__name__}.")


def _by_search(winners: Iterable[Winner]) -> dict[tuple[str, ...], Winner]:
    return {
        tuple(json.dumps(part, sort_keys=True) for part in asdict(winner.key).values()): winner
        for winner in winners
    }


def _format(record: dict[str, Any]) -> str:
    """A line for each field, so that a diff of the file can be read."""
    lines = (f'      "{name}": {json.dumps(value)}' for name, value in record.items())
    return "{\n" + ",\n".join(lines) + "\n    }"


def _load(path: str | os.PathLike[str]) -> list[Winner]:
    return read_json(path, _read_document, "winners", TuningError)


def _read_document(document: Any) -> list[Winner]:
    require_format(document, FORMAT, FORMAT_VERSION)
    if not isinstance(document.get("winners"), list):
        raise ValueError('it lacks a list of "winners"')
    winners = []
    for number, record in enumerate(document["winners"], 1):
        try:
            winners.append(from_record(record))
        except ValueError as error:
            raise ValueError(f"{error} (entry {number})") from error
    return winners
