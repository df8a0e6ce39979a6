"""From the parts of the step before to a row handler's shards.

A part is one shard, or several if it is large. Their ids sort as the parts do, so the rows keep their order whichever
part comes first. Besides the fields that `reader` lists, such a shard has:

    part    the name of the part that it reads
    among   about how many shards its own step has
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import PurePosixPath

from shardfleet.inputs.rows.reader import RowReader
from shardfleet.inputs.rows.recut import NO_ROWS, Fields
from shardfleet.inputs.rows.survey import SHARDS_WANTED, per_shard_for
from shardfleet.output.parts import Part
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.storage.parallel import ordered_map
from shardfleet.tables.base import BLOCK_ROWS, Table

_MOST_PIECES = 5000  # of one part. Its ids have four digits, and a cut may come early
_SLACK = 1.5  # a part is left whole up to this many times a shard's rows


def part_id(number: int) -> str:
    return f"part-{number:08}"


def shards_of_rows(
    run: Run, reader: RowReader, parts: Sequence[Part], known: Iterable[ShardSpec]
) -> Iterator[ShardSpec]:
    """A part that has not changed keeps its shards, and is not read."""
    assert run.step is not None
    depth = run.step.row_steps_before
    known_by_part: dict[str, list[ShardSpec]] = defaultdict(list)
    for shard in sorted(known, key=lambda shard: shard.id):
        known_by_part[shard.fields["part"]].append(shard)
    first_ids = _first_ids(parts, known_by_part, depth)

    def shards_of(part: Part) -> list[ShardSpec]:
        before = known_by_part.get(part.name, [])
        if before and before[0].id == first_ids[part.name] and before[0].inputs == part.files:
            return [_in_full(shard) for shard in before]
        # While a part is made again its shards keep their places, and so do those that are made from them.
        pieces: list[Fields] = [{"about": 0}] * max(len(before), 1)
        if not part.is_awaited:
            pieces = _pieces_of(run, reader, part)
        shared = {"part": part.name, "among": part.among * len(pieces)}
        return [
            ShardSpec(_piece_id(first_ids[part.name], number, depth), part.files, fields | shared)
            for number, fields in enumerate(pieces)
        ]

    in_order = sorted(parts, key=lambda part: first_ids[part.name])
    for shards in ordered_map(shards_of, in_order, 16 if reader.sources.remote else 1):
        yield from shards


def _in_full(shard: ShardSpec) -> ShardSpec:
    """As it was before a trial cut it short."""
    return shard._replace(fields={key: value for key, value in shard.fields.items() if key != "head"})


def _first_ids(parts: Sequence[Part], known: dict[str, list[ShardSpec]], depth: int) -> dict[str, str]:
    """By part. After a row step, parts are named by such ids already. Any others are numbered as they are met."""
    if depth:
        return {part.name: PurePosixPath(part.name).name.partition(".")[0] for part in parts}
    ids = {name: shards[0].id.partition("_")[0] for name, shards in known.items()}
    numbers = count(max((int(one.removeprefix("part-")) for one in ids.values()), default=-1) + 1)
    return {part.name: ids.get(part.name) or part_id(next(numbers)) for part in parts}


def _piece_id(first_id: str, number: int, depth: int) -> str:
    """Each row step has its own place in the id, so that pieces of pieces neither clash nor sort out of turn."""
    if not number:
        return first_id
    skipped = max(depth - first_id.count("_"), 0)
    return first_id + "_0000" * skipped + f"_{number:04}"


def _pieces_of(run: Run, reader: RowReader, part: Part) -> list[Fields]:
    first = part.files[0]
    file = reader.file(first.path, among_tables=False)
    if file.format == "files" or len(part.files) > 1:
        return [{"about": len(part.files) if file.format == "files" else BLOCK_ROWS}]
    if not first.size:
        return [NO_ROWS]
    # A part that cannot be read fails its own shard, which says why. One that has gone will be listed again.
    with suppress(UsageError, FileNotFoundError), closing(reader.open(file)) as table:
        return _cut(run, table, part.among, can_be_cut=not file.compression)
    return [{"about": BLOCK_ROWS}]


def _cut(run: Run, table: Table, parts: int, *, can_be_cut: bool) -> list[Fields]:
    rows = table.rows
    if rows is None:
        rows = sum(span.rows or 0 for span in table.cut(BLOCK_ROWS))
    if not rows:
        return [NO_ROWS]
    per_shard = max(per_shard_for(run, rows * min(parts, SHARDS_WANTED)), math.ceil(rows / _MOST_PIECES))
    is_small = rows <= per_shard * (1 if run.rows.per_shard else _SLACK)
    if is_small or not can_be_cut:
        return [{"about": rows}]
    spans = list(table.cut(per_shard))
    settled = {"table": table.settled_keys} if table.settled_keys else {}
    return [{"span": list(span), "about": span.rows or per_shard, **settled} for span in spans]
