"""Giving all the parts of a row handler's run one schema, which is what readers need. No model is called."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardfleet.output.part_types import PartTypes
from shardfleet.output.records import Records
from shardfleet.spec.errors import StoreError
from shardfleet.spec.receipt import Receipt
from shardfleet.storage.base import Staged, digest_of
from shardfleet.storage.parallel import ordered_map
from shardfleet.tables import parts, value_types


class Leftovers(NamedTuple):
    misfits: list[str]  # shards whose types clash with an earlier part's, so that no cast will do
    altered: list[Receipt]


def widen_parts(records: Records, receipts: Sequence[Receipt]) -> Leftovers:
    """Call it under the run's lock. Each part is replaced together with its receipt, so a kill loses nothing."""
    notes = PartTypes(records)
    groups = notes.by_types(receipts)
    widest = value_types.first_that_fit(types for types, _ in groups)
    misfits = [
        one["id"] for types, group in groups if not value_types.tables_fit(widest, types) for one in group
    ]
    if misfits:
        return Leftovers(misfits, [])
    in_row_order = sorted(groups, key=lambda group: group[1][0]["output"])
    widest = {name: widest[name] for types, _ in in_row_order for name in types}
    schema = parts.schema_for(widest)
    store = records.store
    narrower = [
        receipt
        for types, group in groups
        if not parts.schema_for(types).equals(schema, check_metadata=True)
        for receipt in group
    ]

    def rewrite(receipt: Receipt) -> bool:
        """False if the part is not its receipt's. A new receipt would hide that."""
        with tempfile.TemporaryDirectory(prefix="shardfleet-") as folder:
            old = Path(folder, "old")
            new = Path(folder, "new")
            store.download(receipt["output"], old)
            if _content_of(old) != (receipt["bytes"], receipt["sha256"]):
                return False
            widened = receipt.copy()
            widened["types"] = notes.note(parts.write_part(new, parts.read_part(old), widest))
            widened["bytes"], widened["sha256"] = _content_of(new)
            store.replace(Staged(str(new), widened))
            return True

    try:
        rewritten = list(ordered_map(rewrite, narrower, 4 if store.remote else 1))
    except OSError as error:
        raise StoreError(
            f"Cannot give the run's parts one schema: {error.strerror or error}.",
            "If the temporary folder is full, free some space there or set TMPDIR.",
        ) from None
    return Leftovers(
        [], [receipt for receipt, is_done in zip(narrower, rewritten, strict=True) if not is_done]
    )


def _content_of(path: Path) -> tuple[int, str]:
    with path.open("rb") as file:
        return digest_of(file)
