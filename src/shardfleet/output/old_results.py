"""Taking some rows' results out of a previous part. Each selection is an Arrow stream, and a file holds several."""

import tempfile
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet.output.records import Records
from shardfleet.output.reuse_maps import PartRows, ReuseMap
from shardfleet.output.row_records import RowRecord, RowRecords, pack, unpack
from shardfleet.spec.iterables import batched
from shardfleet.storage.base import digest_of
from shardfleet.tables.tar_writing import ID, samples_in

LINE = "line"  # the one column of a part that is JSON Lines

_SAMPLES_AT_ONCE = 16
_ABOUT = b"shardfleet:rows"


class OldResults(NamedTuple):
    """Of some input rows of one part."""

    hashes: bytes
    outputs: list[int]  # how many rows of `table` each has
    columns: list[str]  # that the handler returned
    are_lines: bool
    table: pa.Table


def _batches_of(path: Path, columns: list[str]) -> Iterator[pa.RecordBatch]:
    if path.suffix == ".jsonl":
        with path.open("rb") as file:
            for lines in batched(file):
                yield pa.record_batch({LINE: pa.array(lines, pa.large_binary())})
        return
    if path.suffix == ".tar":
        schema = pa.schema({name: pa.string() if name == ID else pa.large_binary() for name in columns})
        for samples in batched(samples_in(path), _SAMPLES_AT_ONCE) if columns else ():
            yield pa.RecordBatch.from_pylist(samples, schema)
        return
    with pq.ParquetFile(path) as part:
        for number in range(part.num_row_groups if columns else 0):
            yield from part.read_row_group(number, columns=columns, use_threads=False).to_batches()


def _streams_in(path: Path) -> Iterator[pa.Table]:
    """They are mapped, so a part may be larger than memory."""
    source = pa.memory_map(str(path))
    while source.tell() < source.size():
        yield pa.ipc.open_stream(source).read_all()


def _append(path: Path, batches: Iterator[pa.RecordBatch], about: bytes = b"") -> None:
    first = next(batches, pa.record_batch({}))
    with (
        path.open("ab") as file,
        pa.ipc.new_stream(file, first.schema.with_metadata({_ABOUT: about})) as stream,
    ):
        for batch in chain([first], batches):
            stream.write_batch(batch)


def _taken(part: pa.Table, positions: "array[int]") -> Iterator[pa.RecordBatch]:
    """Yield the rows at rising `positions`."""
    start = 0
    for batch in part.to_batches():
        end = start + batch.num_rows
        here = positions[bisect_left(positions, start) : bisect_left(positions, end)]
        if len(here) == batch.num_rows:
            yield batch
        elif here:
            yield batch.take(pa.array([position - start for position in here]))
        start = end


def _copy_rows(records: Records, wanted: Sequence[tuple[PartRows, Path]]) -> None:
    """Append rows of one part to each of some files. A part that has gone or is damaged adds nothing."""
    source, a_target = wanted[0]
    record = RowRecords(records).read(source.record)
    if record is None:
        return
    with tempfile.TemporaryDirectory(prefix="shardfleet-", dir=a_target.parent) as folder:
        part = _results_in(records, source, record, Path(folder))
        if part is None:
            return
        starts = array("q", accumulate((max(count, 0) for count in record.outputs), initial=0))
        for (*_, rows), target in wanted:
            outputs = [record.outputs[row] for row in rows]
            about = pack([record.hashes_of(rows), outputs, record.results, source.place.endswith(".jsonl")])
            positions = array("q", chain.from_iterable(range(starts[row], starts[row + 1]) for row in rows))
            _append(target, _taken(part, positions), about)


def _results_in(records: Records, source: PartRows, record: RowRecord, folder: Path) -> pa.Table | None:
    copy = folder / f"part{Path(source.place).suffix}"
    try:
        records.store.download(source.place, copy)
    except FileNotFoundError:
        return None
    with copy.open("rb") as file:
        if digest_of(file)[1] != source.sha256:
            return None
    _append(folder / "decoded", _batches_of(copy, record.results))
    return next(_streams_in(folder / "decoded"))


def gather(records: Records, maps: Iterable[ReuseMap]) -> None:
    """Store each map's results in one file, reading each part once. Otherwise every shard would read every part."""
    with tempfile.TemporaryDirectory(prefix="shardfleet-") as folder:
        files = {found.gathered_name: (found, Path(folder, found.key)) for found in maps}
        by_part = defaultdict(list)
        for found, file in files.values():
            file.touch()
            for part in found.parts:
                by_part[part.place].append((part, file))
        for wanted in by_part.values():
            _copy_rows(records, wanted)
        for name, (_, file) in files.items():
            records.store.write(name, file)


def old_results(records: Records, found: ReuseMap, file: Path) -> Iterator[OldResults]:
    """Yield the results that a map names. They stay in `file`, which may then be unlinked."""
    file.touch()
    if found.is_gathered:
        with suppress(FileNotFoundError):
            records.store.download(found.gathered_name, file)
    else:
        for part in found.parts:
            _copy_rows(records, [(part, file)])
    for table in _streams_in(file) if file.stat().st_size else ():
        hashes, outputs, columns, are_lines = unpack(table.schema.metadata[_ABOUT])
        yield OldResults(hashes, outputs, columns, are_lines, table)
