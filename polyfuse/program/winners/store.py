"""The results database: one SQLite file that any number of processes may share."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from polyfuse.errors import TuningError, first_line
from polyfuse.ir.documents import require_version
from polyfuse.program.winners.records import STATUSES, Key, Point, Trial, Winner
from polyfuse.program.winners.serialization import from_record, to_record

VERSION = 1
APPLICATION_ID = int.from_bytes(b"plyf")
_BUSY_SECONDS = 30
_KEY = ", ".join(each.name for each in fields(Key))
_TRIAL = [each.name for each in fields(Trial) if each.name != "values"]
_SCHEMA = (
    f"""CREATE TABLE searches (
        id INTEGER PRIMARY KEY, kernel TEXT NOT NULL, kernel_digest TEXT NOT NULL,
        sizes TEXT NOT NULL, dtypes TEXT NOT NULL, device TEXT NOT NULL, driver TEXT NOT NULL,
        recipe TEXT NOT NULL, recipe_digest TEXT NOT NULL, winner TEXT, UNIQUE ({_KEY}))""",
    f"""CREATE TABLE trials (
        search INTEGER NOT NULL REFERENCES searches, point TEXT NOT NULL,
        status TEXT NOT NULL CHECK (status IN {STATUSES}), detail TEXT NOT NULL, seconds REAL,
        spread REAL, calls INTEGER NOT NULL, final_seconds REAL, code TEXT, time_limit REAL,
        UNIQUE (search, point))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_SEARCH_ID = f"SELECT id FROM searches WHERE ({_KEY}) = ({', '.join('?' * len(fields(Key)))})"


def database_path() -> Path:
    chosen = os.environ.get("POLYFUSE_TUNING_DB")
    if not chosen:
        return _default_path(os.environ.get("XDG_DATA_HOME"), os.environ.get("HOME"))
    return Path(os.path.abspath(os.path.expanduser(chosen)))


@cache
def _default_path(*settings: str | None) -> Path:
    """Each launch of each new plan asks, and platformdirs takes longer than the rest of that."""
    return Path(platformdirs.user_data_dir("polyfuse"), "tuning.sqlite")


class TuningDatabase:
    """Each method is one transaction. Reading never creates or changes the file."""

    def __init__(self) -> None:
        self.path = database_path()

    def trials(self, key: Key) -> dict[Point, Trial]:
        query = f"SELECT point, {', '.join(_TRIAL)} FROM trials WHERE search = ({_SEARCH_ID})"
        with self._explained():
            return {
                tuple(sorted(dict(json.loads(point)).items())): _trial(rest)
                for point, *rest in self._read(f"{query} ORDER BY rowid", _columns(key))
            }

    def winner(self, key: Key) -> Winner | None:
        return next(iter(self._winners(f"id = ({_SEARCH_ID})", _columns(key))), None)

    def winners(self, kernel: str | None = None) -> list[Winner]:
        """Those of the kernels with this name, or all."""
        return self._winners("?1 IS NULL OR kernel = ?1", [kernel])

    def _winners(self, condition: str, values: list[Any]) -> list[Winner]:
        query = f"SELECT winner FROM searches WHERE winner IS NOT NULL AND ({condition})"
        with self._explained():
            return [from_record(json.loads(text)) for (text,) in self._read(query, values)]

    def save(self, key: Key, trials: Mapping[Point, Trial], winner: Winner | None = None) -> None:
        updates = ", ".join(f"{name} = excluded.{name}" for name in _TRIAL)
        statement = (
            f"INSERT INTO trials (search, point, {', '.join(_TRIAL)}) "
            f"VALUES (?, ?{', ?' * len(_TRIAL)}) "
            f"ON CONFLICT (search, point) DO UPDATE SET {updates}"
        )
        with self._writing() as database:
            search = _search_id(database, key)
            for point, trial in trials.items():
                row = [search, json.dumps(dict(point)), *(getattr(trial, n) for n in _TRIAL)]
                database.execute(statement, row)
            if winner is not None:
                _set_winner(database, search, winner)

    def add_winners(self, winners: Iterable[Winner]) -> None:
        with self._writing() as database:
            for winner in winners:
                _set_winner(database, _search_id(database, winner.key), winner)

    def hardware(self) -> list[tuple[str, str]]:
        """Each device that has a search, with its driver."""
        with self._explained():
            return self._read("SELECT DISTINCT device, driver FROM searches", [])

    def has(self, key: Key) -> bool:
        with self._explained():
            return bool(self._read(_SEARCH_ID, _columns(key)))

    def refile(self, old: Key, recipe_digest: str) -> None:
        """Give a search, with its trials and its winner, another digest."""
        update = f"""UPDATE OR IGNORE searches
            SET recipe_digest = ?, winner = json_set(winner, '$.recipe_digest', ?)
            WHERE id = ({_SEARCH_ID})"""
        with self._writing() as database:
            database.execute(update, [recipe_digest, recipe_digest, *_columns(old)])

    def forget_trials(self, key: Key) -> None:
        """And the winner, which would otherwise stand for trials that are gone."""
        with self._writing() as database:
            search = _search_id(database, key)
            database.execute("DELETE FROM trials WHERE search = ?", [search])
            database.execute("UPDATE searches SET winner = NULL WHERE id = ?", [search])

    def _read(self, query: str, values: list[Any]) -> list[Any]:
        if not self.path.exists():
            return []
        # "ro" could not roll back what a killed writer left. "rw" opens a read-only file too.
        with self._connect("rw") as database:
            database.execute("BEGIN")
            return database.execute(query, values).fetchall() if _has_tables(database) else []

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._connect("rwc") as database:
                database.execute("BEGIN IMMEDIATE")
                for statement in () if _has_tables(database) else _SCHEMA:
                    database.execute(statement)
                yield database
                database.execute("COMMIT")

    def _connect(self, mode: str) -> closing[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode={mode}"
        return closing(sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, TypeError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise TuningError(
                f"Can't use the tuning database {self.path}: {cause}. It was left as it is. Set "
                "POLYFUSE_TUNING_DB to another file to go on without it."
            ) from error


def _has_tables(database: sqlite3.Connection) -> bool:
    """False for a new database. Raises for one that this release must not touch."""
    application, version, tables = (
        database.execute(query).fetchone()[0]
        for query in (
            "PRAGMA application_id",
            "PRAGMA user_version",
            "SELECT count(*) FROM sqlite_master",
        )
    )
    if not (application or version or tables):
        return False
    if application != APPLICATION_ID:
        raise ValueError("it belongs to another program")
    require_version(version, VERSION)
    return True


def _trial(row: list[Any]) -> Trial:
    """SQLite lets an editor put text into a column of numbers."""
    trial = Trial(*row)
    for value in (trial.seconds, trial.spread, trial.final_seconds, trial.time_limit):
        if isinstance(value, str | bytes):
            raise ValueError(f"a trial has {value!r} in place of a number")
    return trial


def _columns(key: Key) -> list[str]:
    values = asdict(key).values()
    return [v if isinstance(v, str) else json.dumps(v, sort_keys=True) for v in values]


def _search_id(database: sqlite3.Connection, key: Key) -> int:
    columns = _columns(key)
    marks = ", ".join("?" * len(columns))
    database.execute(f"INSERT OR IGNORE INTO searches ({_KEY}) VALUES ({marks})", columns)
    return database.execute(_SEARCH_ID, columns).fetchone()[0]


def _set_winner(database: sqlite3.Connection, search: int, winner: Winner) -> None:
    text = json.dumps(to_record(winner))
    database.execute("UPDATE searches SET winner = ? WHERE id = ?", [text, search])
