"""Matching rows with old ones by their hashes, each old row once at most. No I/O.

It works in Arrow, on a share of the hashes at a time, so that tens of millions take seconds and little memory.
"""

from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from shardfleet.output.row_records import HASH_BYTES

_ROWS_AT_ONCE = 200_000
_MOST_SHARES = 4096


def as_array(hashes: bytes | bytearray) -> pa.Array:
    return pa.Array.from_buffers(
        pa.binary(HASH_BYTES), len(hashes) // HASH_BYTES, [None, pa.py_buffer(hashes)]
    )


def matches(new: pa.Array, old: pa.Array) -> pa.Array:
    """For each new row, the position of the old row that serves it, or null.

    Among rows with one hash, the first new one gets the first old one, the second the second, and so on.
    """
    shares = 1
    while shares < _MOST_SHARES and max(len(new), len(old)) > shares * _ROWS_AT_ONCE:
        shares *= 2
    in_new = _shares_of(new, shares)
    in_old = _shares_of(old, shares)
    found = []
    for new_rows, old_rows in zip(in_new, in_old, strict=True):
        found.append(old_rows.take(_matches(new.take(new_rows), old.take(old_rows))))
    del in_old
    _give_back_memory()
    return pa.concat_arrays(found).take(pc.sort_indices(pa.concat_arrays(in_new)))


def _give_back_memory() -> None:
    """Arrow's allocator keeps what is freed, and the steps' large arrays would add up."""
    pa.default_memory_pool().release_unused()


def _shares_of(hashes: pa.Array, shares: int) -> list[pa.Array]:
    """The rising positions of the hashes in each share. A hash's first bytes say which it is in."""
    width = HASH_BYTES // 2
    words = pa.Array.from_buffers(pa.uint16(), len(hashes) * width, [None, hashes.buffers()[1]])
    first_words = pc.list_element(pa.FixedSizeListArray.from_arrays(words, width), 0)
    share_of = pc.bit_wise_and(first_words, pa.scalar(shares - 1, pa.uint16()))
    in_order = pc.sort_indices(share_of).cast(pa.uint32())
    sizes = {one["values"]: one["counts"] for one in pc.value_counts(share_of).to_pylist()}
    _give_back_memory()
    edges = accumulate((sizes.get(share, 0) for share in range(shares)), initial=0)
    return [in_order[start:end] for start, end in pairwise(edges)]


def _matches(new: pa.Array, old: pa.Array) -> pa.Array:
    numbers = pa.concat_arrays([old, new]).dictionary_encode().indices.cast(pa.int64())
    return pc.index_in(_made_unique(numbers[len(old) :]), _made_unique(numbers[: len(old)]))


def _made_unique(numbers: pa.Array) -> pa.Array:
    """Join each number with the count of equal ones before it."""
    before = pc.subtract(pc.rank(numbers, tiebreaker="first"), pc.rank(numbers, tiebreaker="min"))
    return pc.add(pc.shift_left(numbers, 32), before.cast(pa.int64()))
