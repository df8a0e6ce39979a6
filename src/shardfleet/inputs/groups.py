"""`files_per_shard`: small files in groups that keep their members from one publish to the next."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice
from operator import itemgetter
from string import ascii_lowercase

from shardfleet.model.errors import StoreError
from shardfleet.model.job import Job, Source
from shardfleet.storage.base import Entry

Namer = Callable[[int], str]


def numbered_id(number: int) -> str:
    return f"shard_{number:05}"


def number_of(shard_id: str) -> int:
    return int(shard_id.lstrip(f"{ascii_lowercase}_-"))


def grouped(
    files: Iterable[Entry], size: int, known: Iterable[Job], id_of: Namer = numbered_id
) -> Iterator[Job]:
    """Known groups never take in a file, since their outputs may exist. New files form new groups."""
    known = iter(known)
    first = next(known, None)
    if first is None:
        yield from _new_groups((Source(*file) for file in files), size, 0, id_of)
        return
    try:
        # An unnamed database spills to a temporary file, so millions of names need little memory.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            yield from _regrouped(database, files, size, chain([first], known), id_of)
    except sqlite3.OperationalError as error:
        raise StoreError(
            f"Cannot sort the input files into their groups: {error}.", "Set TMPDIR to a folder with room."
        ) from error


def _new_groups(sources: Iterator[Source], size: int, number: int, id_of: Namer) -> Iterator[Job]:
    while members := tuple(islice(sources, size)):
        yield Job(id_of(number), members, {})
        number += 1


def _regrouped(
    database: sqlite3.Connection, files: Iterable[Entry], size: int, known: Iterable[Job], id_of: Namer
) -> Iterator[Job]:
    database.execute("CREATE TABLE known (path TEXT PRIMARY KEY, number, position) WITHOUT ROWID")
    database.execute("CREATE TABLE found (path TEXT, size, version)")
    highest = -1
    for job in known:
        number = number_of(job.id)
        highest = max(highest, number)
        members = ((source.path, number, position) for position, source in enumerate(job.inputs))
        database.executemany("INSERT OR IGNORE INTO known VALUES (?, ?, ?)", members)
    database.executemany("INSERT INTO found VALUES (?, ?, ?)", files)

    kept = database.execute(
        "SELECT number, path, size, version FROM found CROSS JOIN known USING (path)"
        " ORDER BY number, position"
    )
    for number, rows in groupby(kept, key=itemgetter(0)):
        yield Job(id_of(number), tuple(Source(*row[1:]) for row in rows), {})
    added = database.execute("SELECT * FROM found WHERE path NOT IN (SELECT path FROM known) ORDER BY rowid")
    yield from _new_groups((Source(*row) for row in added), size, highest + 1, id_of)
