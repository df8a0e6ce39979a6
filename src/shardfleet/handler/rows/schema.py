"""Agreeing on a run's one set of column types."""

import base64
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from shardfleet.handler.rows import arrays
from shardfleet.handler.rows.arrays import UNFIT, Types
from shardfleet.model.errors import CallError
from shardfleet.model.rows import Rows, Survey
from shardfleet.outputs.schema import Agreement, SharedSchema


def _decoded(text: str) -> Types:
    return {field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))}


def _encoded(types: Types) -> str:
    return base64.b64encode(pa.schema(types).serialize()).decode()


def input_types(survey: Survey, rows: Rows) -> Types:
    """Of the kept columns, so that one which only later shards have is there from the first."""
    found = [_decoded(text) for text in survey.schemas]
    for name, value in survey.example.items():
        with suppress(*UNFIT):
            found.append({name: pa.array([value]).type})
    types: Types = {}
    for more in found:
        kept = {
            name: kind.value_type if pa.types.is_dictionary(kind) else kind
            for name, kind in more.items()
            if rows.keeps(name, is_bytes_or_path=arrays.holds_bytes(kind)) and name not in rows.types
        }
        types = arrays.merged(types, kept)
    return types


def open_columns(types: Types) -> list[str]:
    return [name for name, kind in types.items() if arrays.closed(kind) != kind]


def final(types: Types) -> Types:
    """Parquet needs a column, even for a run that has dropped every row."""
    return {name: arrays.closed(kind) for name, kind in types.items()} or {"empty": pa.string()}


def proposal(
    before: Agreement | None, inputs: Types, mine: Types, declared: Types, has_rows: bool
) -> Agreement:
    """`inputs` has the kept columns that no result replaces. Nothing is committed until it is settled."""
    types = _decoded(before.types) if before else {}
    types = arrays.merged(dict.fromkeys([*inputs, *types], pa.null()) | types, mine)
    if has_rows:
        types = arrays.merged(types, inputs)
    has_rows = has_rows or bool(before and before.has_rows)
    types |= declared
    return Agreement(
        types=_encoded(types),
        has_rows=has_rows,
        open=[name for name in open_columns(types) if has_rows],
        settled=has_rows and not open_columns(types),
    )


def agree(shared: SharedSchema, propose: Callable[[Agreement | None], Agreement]) -> Agreement:
    while True:
        version, before = shared.latest()
        if before and before.settled:
            return before
        after = propose(before)
        if after == before or shared.succeed(version, after):
            return after


def types_of(agreement: Agreement, inputs: Types, mine: Types) -> Types:
    """Raises CallError if the shard has a column that the run's other files lack."""
    types = _decoded(agreement.types)
    types = final(types if agreement.has_rows else types | inputs)
    for name in mine.keys() - types.keys():
        if not pa.types.is_null(mine[name]):
            raise new_column(name, mine[name])
    return types


def new_column(name: str, kind: pa.DataType) -> CallError:
    return arrays.type_error(
        name, "is new in this shard, and the run's other files lack it", arrays.closed(kind)
    )
