"""Hashing Arrow columns without turning their values into Python's."""

import pickle
from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardfleet.tables import arrays
from shardfleet.tables.value_types import is_list


def is_number(arrow: pa.DataType) -> bool:
    return bool(
        pa.types.is_primitive(arrow) and not pa.types.is_boolean(arrow) and not pa.types.is_null(arrow)
    )


def bytes_of(numbers: pa.Array) -> Any:
    """Of an array with no nulls."""
    width = numbers.type.bit_width // 8
    return numbers.buffers()[1].slice(numbers.offset * width, len(numbers) * width) if len(numbers) else b""


class ColumnDigest:
    """The hash of some columns. It does not depend on how their rows were cut into batches."""

    def __init__(self) -> None:
        self._streams: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add(self, name: str, column: pa.Array) -> None:
        column = arrays.decoded(column)
        if isinstance(column, pa.ExtensionArray):
            column = arrays.decoded(column.storage)
        arrow = column.type
        self._add_numbers(f"{name}\0valid", column.is_valid().cast(pa.uint8()))
        values = column.drop_null() if column.null_count else column
        if is_number(arrow):
            self._add_numbers(name, values)
        elif pa.types.is_boolean(arrow):
            self._add_numbers(name, values.cast(pa.uint8()))
        elif pa.types.is_struct(arrow):
            for field, child in zip(arrow, values.flatten(), strict=True):
                self.add(f"{name}\0.{field.name}", child)
        elif is_list(arrow):
            self._add_numbers(f"{name}\0lengths", arrays.lengths_of(values).cast(pa.int64()))
            self.add(f"{name}\0items", values.flatten())
        elif arrow in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            self._add_texts(name, values.cast(pa.large_binary()))
        else:
            for value in values.to_pylist():
                self._streams[name].update(pickle.dumps(value, 4))

    def _add_numbers(self, name: str, numbers: pa.Array) -> None:
        self._streams[name].update(bytes_of(numbers))

    def _add_texts(self, name: str, texts: pa.Array) -> None:
        lengths = pc.binary_length(texts)
        self._add_numbers(f"{name}\0lengths", lengths)
        size = pc.sum(lengths).as_py()
        stream = self._streams[name]
        if size:
            start = memoryview(texts.buffers()[1]).cast("B").cast("q")[texts.offset]
            stream.update(texts.buffers()[2].slice(start, size))

    def digest(self) -> bytes:
        return b"".join(stream.digest() for _, stream in sorted(self._streams.items()))
