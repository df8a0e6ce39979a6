"""Gathering the evidence on a failure: about the machine, the seat and the recipe."""

import os
from collections.abc import Mapping
from contextlib import suppress

from shardfleet.broker import message
from shardfleet.consumer.attempt import Attempt, Care
from shardfleet.consumer.edges.fetching import Fetcher
from shardfleet.consumer.edges.seat import Usher
from shardfleet.consumer.edges.settling import discard
from shardfleet.consumer.edges.wiring import Wiring
from shardfleet.consumer.events import Diagnosed, Reviewed, RunChanged
from shardfleet.consumer.instructions import Diagnose, Review
from shardfleet.host.machine import disk_free
from shardfleet.inputs.fetching import InputError
from shardfleet.ledger.consumer_ledger import Evidence
from shardfleet.model import blame
from shardfleet.model.errors import Cause, StoreError, UnreachableError
from shardfleet.model.job import Job
from shardfleet.model.sampling import spread
from shardfleet.model.status import RunState

_FULL_BELOW = 64 * 1024
_PROBES = 4


class Examiner:
    def __init__(self, wiring: Wiring, usher: Usher, fetcher: Fetcher) -> None:
        self._wiring, self._usher, self._fetcher = wiring, usher, fetcher
        self._example_seen = False
        self._probes: list[Job] | None = None

    def _evidence(self, asked: Diagnose | Review) -> Evidence:
        evidence = self._wiring.ledger.evidence(asked.seat.name, self._wiring.spec.slot, asked.suspects)
        self._example_seen |= blame.sets_an_example(evidence.scene.peers)
        return evidence

    def diagnose(self, asked: Diagnose) -> Diagnosed:
        """An exception may be only the symptom of a lost card, a full disk or a vanished folder."""
        wiring, job, cause = self._wiring, asked.attempt.job, asked.fault.cause
        cards = self._usher.cards(fresh=True)
        if not all(card.up for card in cards):
            cause = "gpu_lost"
        elif asked.task and cause not in ("gpu_lost", "terminated"):
            cause = self._trouble_with_files(asked.attempt, os.path.dirname(asked.task.output)) or cause
        discard(asked.task)  # only now: its files may be what fills the disk
        holder = wiring.persist(lambda: wiring.ledger.holds(job.id, asked.token))
        scene = wiring.persist(lambda: self._evidence(asked)).scene if holder else None
        if cause == "recipe" and holder:
            wiring.persist(lambda: self._block(f"{asked.fault.error}\nThat was in {job.id}."))
        return Diagnosed(asked.attempt, cause, scene, cards)

    def _trouble_with_files(self, attempt: Attempt, staging: str) -> Cause | None:
        try:
            self._wiring.confirm()
            try:
                if not attempt.inputs.copied:
                    self._fetcher.inputs.fetch(attempt.job, None)
            except InputError as error:
                self._fetcher.witnesses.rule_out_outage(error)
                return "input"
        except StoreError:
            return "storage"
        room = (disk_free(staging), disk_free(self._wiring.spec.scratch))
        sound = os.path.isdir(staging) and all(free is None or free >= _FULL_BELOW for free in room)
        return None if sound else "storage"

    def review(self, asked: Review) -> Reviewed:
        with suppress(UnreachableError):  # it is asked again with the next failure
            evidence = self._evidence(asked)
            if blame.should_quarantine(evidence.suspects_done_elsewhere, self._example_seen):
                reason = (
                    f"{asked.seat.name} failed {len(asked.suspects)} shards in a row, and other consumers have "
                    f"completed {evidence.suspects_done_elsewhere} of them. {asked.last[1].summary}"
                ).strip()
                self._wiring.ledger.quarantine(asked.seat.name, asked.seat.places, asked.suspects, reason)
                return Reviewed(quarantine=reason)
            if asked.tried is not None:
                return Reviewed(probe=self._test_recipe(asked, asked.tried, evidence.scene))
        return Reviewed()

    def _test_recipe(self, asked: Review, tried: Mapping[str, int], scene: blame.Scene) -> Attempt | None:
        """Stop a run that fails everywhere. First try its far corners, and one shard twice: it may have begun
        with a cluster of bad files, or the handler may be merely flaky."""
        wiring, tally = self._wiring, self._wiring.ledger.tally()
        if not blame.recipe_looks_broken(tally, len(tried), scene.peers):
            return None
        self._probes = self._probes or self._spread_of_shards()
        attempts = wiring.ledger.attempts_on([job.id for job in self._probes]) if self._probes else []
        for position, (job, charged) in enumerate(zip(self._probes, attempts, strict=True)):
            if max(charged, tried.get(job.id, 0)) < (1 if position else min(2, wiring.run.max_attempts)):
                body = message.encode(wiring.spec.run_id, job.in_brief(wiring.run.recipe))
                return Attempt(job, body, None, wiring.new_folder(), "probe", care=Care.ALONE)
        shard, fault = asked.last
        reason = (
            f"{max(tally.charged, len(tried))} shards failed and none has succeeded"
            f"{' since the consumers started' if tally.done else ''}, so the handler or its params are the "
            f"likely cause. The last was {shard}:\n{fault.log[-2000:]}{fault.error}"
        )
        self._block(reason)
        return None

    def _block(self, reason: str) -> None:
        wiring = self._wiring
        wiring.records.set_stop(RunState.BLOCKED, reason)
        wiring.site.ledger.set_state(RunState.BLOCKED, reason)
        wiring.site.ledger.request_reconcile()
        wiring.reconcile_due.set()
        wiring.post(RunChanged())

    def _spread_of_shards(self) -> list[Job]:
        records, naming = self._wiring.records, self._wiring.naming
        released, outputs = records.released(), records.outputs()
        jobs = (job for job in records.shards() if released is None or job.id in released)
        sample = spread(job for job in jobs if job.output_name(naming) not in outputs)[::-1]
        return sample[:: -(-len(sample) // _PROBES) or 1]
