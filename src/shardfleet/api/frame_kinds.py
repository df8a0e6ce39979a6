"""The kinds of frame that `apply` takes. None of their libraries is imported unless the user's data is of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardfleet.spec.errors import UsageError
from shardfleet.tables.arrays import ARROW_ERRORS
from shardfleet.tables.base import doubled
from shardfleet.text.display import one_line


class Frame(ABC):
    def __init__(self, data: Any) -> None:
        self._data = data

    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def as_arrow(self, names: Sequence[str]) -> pa.Table: ...

    @abstractmethod
    def joined(self, rows: pa.Array, results: pa.Table) -> Any:
        """The data's rows at these positions, with the results' columns added or in place of their own."""


def frame_of(data: object) -> Frame:
    classes = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(data).__mro__}
    kinds: dict[str, type[Frame]] = {
        "pandas.DataFrame": PandasFrame,
        "polars.DataFrame": PolarsFrame,
        "pyarrow.Table": ArrowFrame,
        "datasets.Dataset": DatasetFrame,
    }
    for name in classes & kinds.keys():
        return kinds[name](data)
    raise UsageError(
        "`apply` takes a pandas or Polars DataFrame, a pyarrow Table or a datasets.Dataset, "
        f"not a {type(data).__name__}.",
        "Collect a lazy frame, choose one split, or make a frame of a series. For files, use `execute`.",
    )


def _with_results(table: pa.Table, results: pa.Table) -> pa.Table:
    for field, column in zip(results.schema, results.columns, strict=True):
        position = table.schema.get_field_index(field.name)
        table = (
            table.append_column(field, column) if position < 0 else table.set_column(position, field, column)
        )
    return table


class ArrowFrame(Frame):
    @property
    def names(self) -> list[str]:
        return list(self._data.column_names)

    def as_arrow(self, names: Sequence[str]) -> pa.Table:
        return self._data.select(names)

    def joined(self, rows: pa.Array, results: pa.Table) -> Any:
        is_whole = rows.equals(pa.array(range(len(self._data)), rows.type))
        return _with_results(self._data if is_whole else self._data.take(rows), results)


class PolarsFrame(Frame):
    @property
    def names(self) -> list[str]:
        return list(self._data.columns)

    def as_arrow(self, names: Sequence[str]) -> pa.Table:
        return self._data[list(names)].to_arrow()

    def joined(self, rows: pa.Array, results: pa.Table) -> Any:
        import polars as pl

        columns = [pl.Series(name, results[name]) for name in results.column_names]
        return self._data[pl.Series(rows)].with_columns(columns)


class PandasFrame(Frame):
    """The index is no column, so the handler does not see it and a new one costs no call."""

    @property
    def names(self) -> list[str]:
        return [str(label) for label in self._data.columns]

    def as_arrow(self, names: Sequence[str]) -> pa.Table:
        positions = {name: position for position, name in enumerate(self.names)}
        columns = {}
        for name in names:
            try:
                columns[name] = pa.array(self._data.iloc[:, positions[name]])
            except ARROW_ERRORS as error:
                raise UsageError(
                    f"The column `{one_line(name)}` cannot be sent to the handler: {one_line(str(error))[:200]}.",
                    'Give it one type, or name the columns that the handler needs, as in rows={"columns": ["text"]}.',
                ) from None
        return pa.table(columns)

    def joined(self, rows: pa.Array, results: pa.Table) -> Any:
        import pandas as pd

        frame = self._data.take(rows.to_numpy())
        labels = dict(zip(self.names, frame.columns, strict=True))
        for name in results.column_names:
            column = results[name]
            if pa.types.is_integer(column.type) and column.null_count:  # floats would round large ones
                values = pd.array(
                    column.to_pylist(), str(column.type).replace("uint", "UInt").replace("int", "Int")
                )
            else:
                values = column.to_pandas(integer_object_nulls=True).array
            frame[labels.get(name, name)] = values
        return frame


class DatasetFrame(Frame):
    @property
    def names(self) -> list[str]:
        return list(self._data.column_names)

    def as_arrow(self, names: Sequence[str]) -> pa.Table:
        from datasets.table import embed_table_storage

        chosen = self._data.with_format("arrow").select_columns(list(names))
        table = chosen[:].replace_schema_metadata(chosen.features.arrow_schema.metadata)
        return embed_table_storage(table)  # an image that is only a path is then known by its bytes

    def joined(self, rows: pa.Array, results: pa.Table) -> Any:
        from datasets import Dataset, Features

        data = self._data
        own = ArrowFrame(data.with_format("arrow")[:])
        features = Features.from_arrow_schema(results.schema)
        table = own.joined(rows, results).replace_schema_metadata()
        info = data.info.copy()
        info.features = Features({**data.features, **features})
        joined = Dataset(table, info, data.split)
        format = data.format
        columns = list(dict.fromkeys([*format["columns"], *results.column_names]))
        return joined.with_format(
            format["type"], columns, format["output_all_columns"], **format["format_kwargs"]
        )


def require_distinct_names(frame: Frame) -> None:
    if (name := doubled(frame.names)) is not None:
        raise UsageError(f"The data has two columns called `{one_line(name)}`.", "Rename one.")
