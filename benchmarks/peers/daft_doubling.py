"""Doubling a column in Daft, with a Python function for each row or for each batch."""

import sys
from typing import Any

import daft


def double_value(number: int) -> int:
    return number * 2


def double_series(numbers: Any) -> Any:
    import pyarrow.compute as pc

    return pc.multiply(numbers.to_arrow(), 2)


def main(form: str, file: str, output: str) -> None:
    if form == "row":
        double = daft.func(double_value)
    else:
        double = daft.func.batch(return_dtype=daft.DataType.int64())(double_series)
    daft.read_parquet(file).with_column("double", double(daft.col("number"))).write_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
