"""A copy of an output folder has its run's id, and must get its own before it meets the servers.

A folder is a copy if the run is still at another place that it was published to, and that place is not this folder
under another name. So a folder that has been moved stays the same run.
"""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress

from shardfleet.output.records import Records, RunRecord
from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage import open_store
from shardfleet.storage.base import Store


def original_of(records: Records, record: RunRecord, places: Iterable[str | None]) -> str | None:
    """The place of which this folder is a copy, among the record's home and `places`."""
    for place in filter(None, {record.home, *places} - {records.store.location}):
        with suppress(ShardfleetError):  # a place that cannot be reached from here is no rival
            there = Records(open_store(place))
            theirs = there.run()
            if theirs and theirs.run_id == record.run_id and not _is_one_folder(records.store, there.store):
                return place
    return None


def _is_one_folder(ours: Store, theirs: Store) -> bool:
    with suppress(OSError):
        if not (ours.remote or theirs.remote) and os.path.samefile(ours.location, theirs.location):
            return True
    # Two mounts of one network folder have different device numbers, so see whether a new file shows in both.
    probe = f"{PRIVATE}/tmp/probe-{secrets.token_hex(8)}"
    ours.write(probe, b"")
    try:
        return theirs.stat(probe) is not None
    finally:
        ours.delete([probe])


def make_own(records: Records, record: RunRecord, run_id: str) -> RunRecord:
    """Give a copied folder its own id. Two commands may do this at once, and the first one's id stands."""
    successor = f"{PRIVATE}/copied-from-{record.run_id}"
    records.store.create(successor, run_id.encode())
    run_id = (records.store.read(successor) or b"").decode() or run_id
    record = record.model_copy(update={"run_id": run_id, "home": records.store.location, "ticket": None})
    records.update_run(record)
    return record
