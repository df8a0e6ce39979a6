"""Each row of an Arrow batch as one string of bytes to hash. Rows get the same bytes just when their values agree.

A value is a tag for its kind, and then bytes that say where they end. The width of a number or of an offset does not
count, so that a file which another program has rewritten keeps its hashes.
"""

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.tables import arrays
from shardfleet.tables.digests import bytes_of, is_number
from shardfleet.tables.to_python import columns_of
from shardfleet.tables.value_types import is_list, is_text

_BYTES = pa.large_binary()
_NULL = b"\xc0"  # as in msgpack, which has no use for the next
_TAG = b"\xc1"
_ROWS_AT_ONCE = (
    1024  # as Python's objects. With more, it keeps asking the system for memory and giving it back
)

Pack = Callable[[Any], bytes]


def rows_as_bytes(batch: pa.RecordBatch, pack: Pack) -> Iterator[bytes]:
    """`pack` is msgpack's, for the values that Arrow cannot give as bytes."""
    pieces = [piece for column in batch.columns for piece in _column_as_bytes(column, pack)]
    if not pieces:
        return repeat(b"", len(batch))
    rows = _joined(pieces)
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    return chain.from_iterable(rows.slice(start, _ROWS_AT_ONCE).to_pylist() for start in starts)


def _joined(pieces: list[Any]) -> pa.Array:
    return pc.binary_join_element_wise(*pieces, pa.scalar(b"", _BYTES))


def _column_as_bytes(column: pa.Array, pack: Pack) -> list[Any]:
    """Scalars and arrays, which give each value's bytes when they are joined."""
    column = arrays.decoded(column)
    found = _kind_and_pieces(column)
    if found is None:
        return [_packed(column, pack)]
    kind, pieces = found
    tagged = [pa.scalar(_TAG + kind.encode() + b"\0", _BYTES), *pieces]
    return [_joined(tagged).fill_null(_NULL)] if column.null_count else tagged


def _kind_and_pieces(column: pa.Array) -> tuple[str, list[pa.Array]] | None:
    arrow = column.type
    if pa.types.is_uint64(arrow):
        return "u", [_fixed(column)]
    if pa.types.is_integer(arrow):
        return "i", [_fixed(column.cast(pa.int64()))]
    if pa.types.is_floating(arrow):
        return "f", [_fixed(column.cast(pa.float64()))]
    if pa.types.is_boolean(arrow):
        return "b", [_fixed(column.cast(pa.uint8()))]
    if is_number(arrow):  # a time or a date
        return str(arrow), [_fixed(column)]
    if is_text(arrow):
        return "s", _with_lengths(column.cast(_BYTES))
    if pa.types.is_binary(arrow) or pa.types.is_large_binary(arrow):
        return "y", _with_lengths(column.cast(_BYTES))
    if is_list(arrow) and is_number(arrow.value_type) and not column.flatten().null_count:
        return f"[{arrow.value_type}", _with_lengths(_vectors(column))
    return None


def _fixed(numbers: pa.Array) -> pa.Array:
    return numbers.view(pa.binary(numbers.type.bit_width // 8)).cast(_BYTES)


def _with_lengths(values: pa.Array) -> list[pa.Array]:
    return [_fixed(pc.binary_length(values)), values]


def _vectors(column: pa.Array) -> pa.Array:
    """Lists of numbers as one string of bytes each."""
    numbers = column.flatten()
    sizes = pc.multiply(arrays.lengths_of(column).fill_null(0), numbers.type.bit_width // 8)
    offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(sizes)])
    buffers = [None, offsets.buffers()[1], pa.py_buffer(bytes_of(numbers))]
    vectors = pa.Array.from_buffers(_BYTES, len(column), buffers)
    return pc.if_else(column.is_valid(), vectors, pa.scalar(None, _BYTES)) if column.null_count else vectors


def _packed(column: pa.Array, pack: Pack) -> pa.Array:
    batch = pa.record_batch([column], ["value"])
    columns, unreadable = columns_of(batch)
    packed = list(map(pack, columns["value"]))
    for at in unreadable:
        packed[at] = pack(batch.take([at]).serialize().to_pybytes())
    return pa.array(packed, _BYTES)
