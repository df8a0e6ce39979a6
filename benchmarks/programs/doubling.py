"""Handlers that cost nothing."""

from typing import Any


def double_row(row: dict[str, Any]) -> dict[str, int]:
    return {"double": row["number"] * 2}


def double_batch(batch: Any) -> dict[str, Any]:
    import pyarrow.compute as pc

    return {"double": pc.multiply(batch["number"], 2)}
