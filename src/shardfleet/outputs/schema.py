"""The column types of a row handler's run, and the shards that wait for them.

Each version is a new numbered file, so that of two writers one wins and the other looks again.
"""

from pathlib import PurePath

from pydantic import BaseModel

from shardfleet.model.job import PRIVATE, Job
from shardfleet.outputs.records import Records, key_of

_VERSIONS = f"{PRIVATE}/schema"
_WAITING = f"{PRIVATE}/untyped"


class Agreement(BaseModel):
    types: str  # an Arrow schema, in base64
    has_rows: bool
    open: list[str] = []  # columns that have had no value
    settled: bool = False  # only then are outputs committed, and it changes no more


def _mark(job: Job) -> str:
    return f"{_WAITING}/{key_of(job.id)}.{job.generation}"


class SharedSchema:
    def __init__(self, records: Records) -> None:
        self._records = records

    def latest(self) -> tuple[int, Agreement | None]:
        store = self._records.store
        name = max((entry.name for entry in store.list(_VERSIONS)), default=None)
        data = name and store.read(name)
        return (int(PurePath(name).stem), Agreement.model_validate_json(data)) if name and data else (0, None)

    def succeed(self, version: int, agreement: Agreement) -> bool:
        """False if another has got there first."""
        return self._records.store.create(
            f"{_VERSIONS}/{version + 1:06}.json", agreement.model_dump_json().encode()
        )

    def note_waiting(self, job: Job) -> None:
        self._records.store.write(_mark(job), b"")

    def still_waiting(self, jobs: list[Job]) -> set[str]:
        """The ids of those that must go on waiting. When no other shard is left to show a type, the wait ends."""
        records = self._records
        version, agreement = self.latest()
        if agreement is None or agreement.settled:
            return set()
        if not (waiting := {job.id for job in jobs if records.store.stat(_mark(job))}):
            return waiting
        marks = {entry.name for entry in records.store.list(_WAITING)}
        failed, released = records.failure_keys(), records.released()
        wanted = (job for job in records.shards() if released is None or job.id in released)
        if all(_mark(job) in marks or key_of(job.id) in failed for job in wanted):
            # A shard notes its types before its mark, so read them after the marks.
            version, agreement = self.latest()
            if agreement and (
                agreement.settled or self.succeed(version, agreement.model_copy(update={"settled": True}))
            ):
                return set()
        return waiting

    def drop(self, *, marks_only: bool = False) -> None:
        store = self._records.store
        folders = [_WAITING] if marks_only else [_WAITING, _VERSIONS]
        store.delete([entry.name for folder in folders for entry in store.list(folder)])
