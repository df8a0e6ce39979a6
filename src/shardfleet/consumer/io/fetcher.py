"""Decoding deliveries, skipping what is done, and getting the inputs of the rest."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.io.input_files import FetchedFiles, InputError, NoRoomError
from shardfleet.consumer.io.leases import Leaser
from shardfleet.consumer.io.outage_check import OutageCheck
from shardfleet.consumer.machine.attempt import AlreadyDone, Attempt, Deferred, Inputs, Outcome
from shardfleet.consumer.machine.blame import DEFER_DELAY
from shardfleet.consumer.machine.events import Arrived, Fetched
from shardfleet.consumer.machine.instructions import Fetch
from shardfleet.output.committed import UnmendedError
from shardfleet.queue import message
from shardfleet.queue.base import Delivery
from shardfleet.spec.errors import StoreError
from shardfleet.spec.failure import Fault
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.storage.parallel import ordered_map

T = TypeVar("T")
_NO_SHARD = ShardSpec("", (), {})


def _each(action: Callable[[Attempt], T], attempts: Sequence[Attempt], parallel: bool) -> Iterable[T]:
    return ordered_map(action, attempts, min(len(attempts), 8) if parallel else 1)


class Fetcher:
    def __init__(self, context: ConsumerContext, leaser: Leaser) -> None:
        self.inputs = context.inputs
        self.outage_check = OutageCheck(self.inputs, context.records.shards, context.records.shards_version)
        self._context = context
        self._leaser = leaser

    def receive(self, deliveries: Sequence[Delivery]) -> None:
        """Called on the broker connection's thread, so it waits for nothing."""
        context = self._context
        attempts = []
        invalid = []
        for delivery in deliveries:
            try:
                shard = message.decode(context.spec.run_id, delivery.body)
                if not self.inputs.allows(shard):
                    raise message.InvalidMessageError("malformed: an input path leaves the input folder")
                attempts.append(Attempt(shard, delivery.body, delivery, context.new_folder()))
            except message.InvalidMessageError as error:
                invalid.append((Attempt(_NO_SHARD, delivery.body, delivery, ""), str(error)))
        context.post(Arrived(attempts, invalid))

    def fetch(self, fetch: Fetch) -> Fetched:
        results: dict[Attempt, Inputs | Outcome] = {}  # kept from one try to the next
        self._context.persist(lambda: self._prepare(fetch, results))
        return Fetched([(attempt, results[attempt]) for attempt in fetch.attempts])

    def _prepare(self, fetch: Fetch, results: dict[Attempt, Inputs | Outcome]) -> None:
        context, store = self._context, self._context.store

        def undecided() -> list[Attempt]:
            return [attempt for attempt in fetch.attempts if attempt not in results]

        context.confirm()
        generations = context.records.generations()
        results |= {
            one: AlreadyDone(False)
            for one in undecided()
            if one.shard.generation < generations.get(one.shard.id, 0)
        }
        attempts = undecided()
        found = zip(attempts, _each(self._already_made, attempts, store.remote), strict=True)
        if done := {attempt: outcome for attempt, outcome in found if outcome}:
            store.make_durable(one.shard.output_name(context.naming) for one in done)
            results |= done
        # A shard that cannot start here yet comes round every second. Do not download it each time.
        if copied := [attempt for attempt in undecided() if self.inputs.needs_copy(attempt.shard)]:
            results |= self._leaser.foresee(copied, fetch.seat, fetch.suspects)
        if attempts := undecided():
            checkpointed = context.checkpoints.among(attempt.shard.id for attempt in attempts)
            fetched = _each(lambda one: self._get(one, one.shard.id in checkpointed), attempts, bool(copied))
            results.update(zip(attempts, fetched, strict=True))

    def _already_made(self, attempt: Attempt) -> Outcome | None:
        context = self._context
        try:
            return (
                AlreadyDone(True)
                if context.committed.finish(attempt.shard.output_name(context.naming))
                else None
            )
        except UnmendedError:
            context.stores.ledger.request_reconcile()
            return Deferred(DEFER_DELAY)

    def _get(self, attempt: Attempt, checkpointed: bool) -> Inputs | Outcome:
        """Fetch one shard's inputs. It raises only for an outage."""
        shard = self._merge() if self._context.run.files_per_shard == "all" else attempt.shard
        folder = Path(attempt.folder) if self.inputs.needs_copy(shard) else None
        try:
            try:
                held = self._copy(shard, folder)
            except InputError as error:
                if self.inputs.will_be_relisted(error):
                    return Deferred(DEFER_DELAY)
                if error.certain:
                    raise
                self.outage_check.rule_out_outage(error)
                held = self._copy(shard, folder)  # one may have just ended
            return Inputs(held.paths, folder is not None, checkpointed, seen=held.seen, hash=held.hash)
        except InputError as error:
            self.outage_check.rule_out_outage(error)
            fault: StoreError = error
        except NoRoomError as error:
            if self._will_have_room(shard, error):
                return Deferred(DEFER_DELAY)
            fault = error
        return Inputs(fault=Fault(cause="input", error=str(fault)))

    def _merge(self) -> ShardSpec:
        """A merge's one shard with all its inputs, of which its message has only the first."""
        records = self._context.records
        for shard in records.shards():
            return shard
        raise StoreError(f"The shard list of {records.store.location} has gone.", "Publish again.")

    def _copy(self, shard: ShardSpec, folder: Path | None) -> FetchedFiles:
        try:
            return self.inputs.hashed(shard, self.inputs.fetch(shard, folder))
        except StoreError:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            raise

    def _will_have_room(self, shard: ShardSpec, error: NoRoomError) -> bool:
        """Whether it will fit once our other shards are done. A disk that has room for no shard at all is an outage."""
        scratch = self._context.spec.scratch
        total, _, room = shutil.disk_usage(scratch)
        for path in scratch.rglob("*"):
            with suppress(OSError):
                room += path.stat().st_size if path.is_file() else 0
        if shard.size <= total and room < self.outage_check.smallest_shard():
            raise error
        return shard.size <= room
