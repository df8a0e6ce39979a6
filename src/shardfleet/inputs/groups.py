"""`files_per_shard`: small files in groups that keep their members from one publish to the next."""

import posixpath
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice
from operator import itemgetter
from string import ascii_lowercase

from shardfleet.host.stamps import portable
from shardfleet.spec.errors import StoreError
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.base import Entry

Namer = Callable[[int], str]


def numbered_id(number: int) -> str:
    return f"shard_{number:05}"


def number_of(shard_id: str) -> int:
    return int(shard_id.lstrip(f"{ascii_lowercase}_-"))


def _likeness(source: Source) -> tuple[str, int, str]:
    return posixpath.basename(source.path), source.size, portable(source.version)


def moves(gone: Iterable[Source], new: Iterable[Source]) -> dict[str, Source]:
    """Files that now lie in another folder, by old path. They keep their shards, or would be there twice."""
    old_paths: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for source in sorted(gone, reverse=True):
        old_paths[_likeness(source)].append(source.path)
    if not old_paths:
        return {}
    moved = {}
    for source in new:
        if alike := old_paths.get(_likeness(source)):
            moved[alike.pop()] = source
    return moved


def grouped(
    files: Iterable[Entry], size: int, known: Iterable[ShardSpec], id_of: Namer = numbered_id
) -> Iterator[ShardSpec]:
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


def _new_groups(sources: Iterator[Source], size: int, number: int, id_of: Namer) -> Iterator[ShardSpec]:
    while members := tuple(islice(sources, size)):
        yield ShardSpec(id_of(number), members, {})
        number += 1


def _regrouped(
    database: sqlite3.Connection, files: Iterable[Entry], size: int, known: Iterable[ShardSpec], id_of: Namer
) -> Iterator[ShardSpec]:
    database.execute(
        "CREATE TABLE known (path TEXT PRIMARY KEY, size, version, number, position) WITHOUT ROWID"
    )
    database.execute("CREATE TABLE found (path TEXT, size, version)")
    highest = -1
    for shard in known:
        number = number_of(shard.id)
        highest = max(highest, number)
        members = ((*source[:3], number, position) for position, source in enumerate(shard.inputs))
        database.executemany("INSERT OR IGNORE INTO known VALUES (?, ?, ?, ?, ?)", members)
    database.executemany("INSERT INTO found VALUES (?, ?, ?)", files)

    def only_in(table: str, other: str) -> Iterator[Source]:
        query = f"SELECT path, size, version FROM {table} WHERE path NOT IN (SELECT path FROM {other})"
        return (
            Source(*row) for row in database.execute(query + (" ORDER BY rowid" if table == "found" else ""))
        )

    moved = moves(only_in("known", "found"), only_in("found", "known"))
    database.executemany(
        "UPDATE known SET path = ? WHERE path = ?", ((new.path, old) for old, new in moved.items())
    )
    kept = database.execute(
        "SELECT number, path, found.size, found.version FROM found CROSS JOIN known USING (path)"
        " ORDER BY number, position"
    )
    for number, rows in groupby(kept, key=itemgetter(0)):
        yield ShardSpec(id_of(number), tuple(Source(*row[1:]) for row in rows), {})
    yield from _new_groups(only_in("found", "known"), size, highest + 1, id_of)
