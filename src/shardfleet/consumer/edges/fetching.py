"""Decoding deliveries, skipping what is done, and getting the inputs of the rest."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from shardfleet.broker import message
from shardfleet.broker.subscription import Delivery
from shardfleet.consumer.attempt import AlreadyDone, Attempt, Deferred, Inputs, Outcome
from shardfleet.consumer.edges.leasing import Leaser
from shardfleet.consumer.edges.wiring import Wiring
from shardfleet.consumer.events import Arrived, Fetched
from shardfleet.consumer.instructions import Fetch
from shardfleet.inputs.fetching import Held, InputError, NoRoomError
from shardfleet.inputs.witnesses import Witnesses
from shardfleet.model.blame import DEFER_DELAY
from shardfleet.model.errors import StoreError
from shardfleet.model.failure import Fault
from shardfleet.model.job import Job
from shardfleet.outputs.committed import UnmendedError
from shardfleet.storage.parallel import ordered_map

T = TypeVar("T")
_NO_JOB = Job("", (), {})


def _each(action: Callable[[Attempt], T], attempts: Sequence[Attempt], parallel: bool) -> Iterable[T]:
    return ordered_map(action, attempts, min(len(attempts), 8) if parallel else 1)


class Fetcher:
    def __init__(self, wiring: Wiring, leaser: Leaser) -> None:
        self.inputs = wiring.inputs
        self.witnesses = Witnesses(self.inputs, wiring.records.shards, wiring.records.shards_version)
        self._wiring, self._leaser = wiring, leaser

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """Called on the broker connection's thread, so it waits for nothing."""
        attempts, invalid, wiring = [], [], self._wiring
        for delivery in deliveries:
            try:
                job = message.decode(wiring.spec.run_id, delivery.body)
                if not self.inputs.allows(job):
                    raise message.InvalidMessageError("malformed: an input path leaves the input folder")
                attempts.append(Attempt(job, delivery.body, delivery, wiring.new_folder()))
            except message.InvalidMessageError as error:
                invalid.append((Attempt(_NO_JOB, delivery.body, delivery, ""), str(error)))
        wiring.post(Arrived(attempts, invalid))

    def fetch(self, fetch: Fetch) -> Fetched:
        results: dict[Attempt, Inputs | Outcome] = {}  # kept from one try to the next
        self._wiring.persist(lambda: self._prepare(fetch, results))
        return Fetched([(attempt, results[attempt]) for attempt in fetch.attempts])

    def _prepare(self, fetch: Fetch, results: dict[Attempt, Inputs | Outcome]) -> None:
        wiring, store = self._wiring, self._wiring.store

        def undecided() -> list[Attempt]:
            return [attempt for attempt in fetch.attempts if attempt not in results]

        wiring.confirm()
        generations = wiring.records.generations()
        results |= {
            one: AlreadyDone(False)
            for one in undecided()
            if one.job.generation < generations.get(one.job.id, 0)
        }
        attempts = undecided()
        found = zip(attempts, _each(self._already_made, attempts, store.remote), strict=True)
        if done := {attempt: outcome for attempt, outcome in found if outcome}:
            store.make_durable(one.job.output_name(wiring.naming) for one in done)
            results |= done
        # A shard that cannot start here yet comes round every second. Do not download it each time.
        if copied := [attempt for attempt in undecided() if self.inputs.needs_copy(attempt.job)]:
            results |= self._leaser.foresee(copied, fetch.seat, fetch.suspects)
        if attempts := undecided():
            checkpointed = wiring.checkpoints.among(attempt.job.id for attempt in attempts)
            fetched = _each(lambda one: self._get(one, one.job.id in checkpointed), attempts, bool(copied))
            results.update(zip(attempts, fetched, strict=True))

    def _already_made(self, attempt: Attempt) -> Outcome | None:
        wiring = self._wiring
        try:
            return (
                AlreadyDone(True) if wiring.committed.finish(attempt.job.output_name(wiring.naming)) else None
            )
        except UnmendedError:
            wiring.site.ledger.request_reconcile()
            return Deferred(DEFER_DELAY)

    def _get(self, attempt: Attempt, checkpointed: bool) -> Inputs | Outcome:
        """Raises only for an outage."""
        job = self._merge() if self._wiring.run.files_per_shard == "all" else attempt.job
        folder = Path(attempt.folder) if self.inputs.needs_copy(job) else None
        try:
            try:
                held = self._copy(job, folder)
            except InputError as error:
                if error.certain:
                    raise
                self.witnesses.rule_out_outage(error)
                held = self._copy(job, folder)  # one may have just ended
            return Inputs(held.paths, folder is not None, checkpointed, seen=held.seen)
        except InputError as error:
            self.witnesses.rule_out_outage(error)
            fault: StoreError = error
        except NoRoomError as error:
            if self._will_have_room(job, error):
                return Deferred(DEFER_DELAY)
            fault = error
        return Inputs(fault=Fault(cause="input", error=str(fault)))

    def _merge(self) -> Job:
        """With all its inputs, of which its message has only the first."""
        records = self._wiring.records
        for job in records.shards():
            return job
        raise StoreError(f"The shard list of {records.store.location} has gone.", "Publish again.")

    def _copy(self, job: Job, folder: Path | None) -> Held:
        try:
            return self.inputs.fetch(job, folder)
        except StoreError:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def _will_have_room(self, job: Job, error: NoRoomError) -> bool:
        """Once our other shards are done. A disk that has room for no shard at all is an outage."""
        scratch = self._wiring.spec.scratch
        total, _, room = shutil.disk_usage(scratch)
        for path in scratch.rglob("*"):
            with suppress(OSError):
                room += path.stat().st_size if path.is_file() else 0
        if job.size <= total and room < self.witnesses.smallest_shard():
            raise error
        return job.size <= room
