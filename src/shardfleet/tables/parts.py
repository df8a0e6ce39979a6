"""The Parquet files that a row handler's run makes, and their types in a form that can be stored."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet.tables import casts
from shardfleet.tables.arrays import type_of
from shardfleet.tables.base import for_width
from shardfleet.tables.value_types import TableType, ValueType, is_text, widened_table

_DATASETS = b"huggingface"  # the key of a schema's metadata under which `datasets` lists features
_FEATURE = b"shardfleet:feature"  # the label that holds one, while a column is on its way
_EXTENSION = b"ARROW:extension:"  # begins the labels of a type that this process does not know
_GROUP_BYTES = 32 * 1024**2
_GROUP_ROWS = 32 * 1024
_DICTIONARY_BYTES = 64 * 1024  # enough for labels, and soon given up for texts that do not repeat
_NO_COLUMNS = pa.schema({"empty": pa.string()})  # Parquet needs one, even for a part with no rows

Labels = tuple[tuple[bytes, bytes], ...]


def labels_in(schema: pa.Schema) -> dict[str, Labels]:
    """Return the metadata that says more of a column than its type does, for each column that has any."""
    features: dict[str, Any] = {}
    with suppress(KeyError, TypeError, ValueError):
        features = dict(json.loads(schema.metadata[_DATASETS])["info"]["features"])
    found = {}
    for field in schema:
        labels = {
            key: value
            for key, value in (field.metadata or {}).items()
            if key.startswith((_EXTENSION, _FEATURE))
        }
        if field.name in features:
            labels[_FEATURE] = json.dumps(features[field.name]).encode()
        if labels:
            found[field.name] = tuple(sorted(labels.items()))
    return found


def labels_for(feature: dict[str, Any]) -> Labels:
    """Those of a column that `datasets` is to open as this feature."""
    return ((_FEATURE, json.dumps(feature).encode()),)


def types_in(table: pa.RecordBatch) -> TableType:
    labels = labels_in(table.schema)
    return {
        name: type_of(column)._replace(labels=labels.get(name, ()))
        for name, column in zip(table.schema.names, table.columns, strict=True)
    }


def schema_for(types: TableType) -> pa.Schema:
    fields = []
    features = {}
    for name, column in types.items():
        labels = dict(column.labels)
        if _FEATURE in labels:
            features[name] = json.loads(labels.pop(_FEATURE))
        fields.append(pa.field(name, casts.storable(column.arrow), metadata=labels or None))
    metadata = {_DATASETS: json.dumps({"info": {"features": features}})} if features else None
    return pa.schema(fields, metadata) if fields else _NO_COLUMNS


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def write_part(path: Path, tables: Iterable[pa.RecordBatch], types: TableType) -> TableType:
    """Cast the rows to `types`, and return the types that the file then has.

    With no rows it has no row group, which is the one form that every reader opens.
    """
    schema = schema_for(types)
    written = types_in(no_rows(schema)) if types else {}
    # A dictionary of numbers such as embeddings costs more than all the rest of the writing.
    texts = [field.name for field in schema if is_text(field.type)]
    most = for_width(_GROUP_BYTES, len(schema), enough_for=4096)
    with pq.ParquetWriter(
        path,
        schema,
        use_dictionary=texts,
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_page_checksum=True,
    ) as writer:
        group = []
        size = rows = 0
        for table in tables:
            for piece in _small_pieces(table, most):
                conformed = _conformed(piece, schema)
                group.append(conformed)
                written = widened_table(written, types_in(conformed))
                size += piece.nbytes
                rows += piece.num_rows
                if size > most or rows > _GROUP_ROWS:
                    writer.write_table(pa.Table.from_batches(group))
                    group = []
                    size = rows = 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
    return written


def _small_pieces(table: pa.RecordBatch, most_bytes: int) -> Iterator[pa.RecordBatch]:
    """Cut a table into pieces of at most `most_bytes`, since a Parquet page holds at most 2 GiB."""
    half = table.num_rows // 2
    if half and table.nbytes > most_bytes:
        yield from _small_pieces(table.slice(0, half), most_bytes)
        yield from _small_pieces(table.slice(half, table.num_rows - half), most_bytes)
    elif table.num_rows:
        yield table


def _conformed(table: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    given = dict(zip(table.schema.names, table.columns, strict=True))
    nulls = pa.nulls(table.num_rows)
    columns = [casts.cast(given.get(field.name, nulls), field.type) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def read_part(file: IO[bytes] | Path) -> Iterator[pa.RecordBatch]:
    """Yield an empty batch that has the part's schema, and then its rows, a row group at a time."""
    with pq.ParquetFile(file) as part:
        yield no_rows(part.schema_arrow)
        for number in range(part.num_row_groups):
            yield from part.read_row_group(number, use_threads=False).to_batches()


def encode_types(types: TableType) -> bytes:
    def tree(kind: ValueType) -> list[Any]:
        return [sorted(kind.facts), isinstance(kind.arrow, pa.BaseExtensionType), *map(tree, kind.children)]

    fields = [pa.field(name, kind.arrow, metadata=dict(kind.labels) or None) for name, kind in types.items()]
    schema = base64.b64encode(pa.schema(fields).serialize()).decode()
    return json.dumps(
        {"schema": schema, "facts": [*map(tree, types.values())]}, separators=(",", ":")
    ).encode()


def decode_types(data: bytes) -> TableType:
    """Read what `encode_types` wrote. Raises ValueError if it is damaged."""

    def with_facts(empty: ValueType, tree: list[Any]) -> ValueType:
        facts, was_extension, *children = tree
        is_extension = isinstance(empty.arrow, pa.BaseExtensionType)
        if was_extension and not is_extension:  # this process knows only its storage
            return with_facts(empty, children[0])
        if is_extension and not was_extension:
            children = [tree]
        return ValueType(empty.arrow, frozenset(facts), tuple(map(with_facts, empty.children, children)))

    stored = json.loads(data)
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored["schema"])))
    labels = labels_in(schema)
    types = {}
    for field, tree in zip(schema, stored["facts"], strict=True):
        column = with_facts(type_of(pa.nulls(0, field.type)), tree)
        types[field.name] = column._replace(labels=labels.get(field.name, ()))
    return types
