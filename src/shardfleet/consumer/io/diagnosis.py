"""Gathering the evidence on a failure: about the machine, the seat and the recipe."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.io.fetcher import Fetcher
from shardfleet.consumer.io.gpu_claims import GpuClaimer
from shardfleet.consumer.io.input_files import InputError
from shardfleet.consumer.io.settlement import discard
from shardfleet.consumer.machine import blame
from shardfleet.consumer.machine.attempt import Attempt, Care
from shardfleet.consumer.machine.events import Diagnosed, Reviewed, RunChanged
from shardfleet.consumer.machine.instructions import Diagnose, Review
from shardfleet.host.machine import disk_free
from shardfleet.queue import message
from shardfleet.queue.ledger.consumer_ledger import Evidence
from shardfleet.queue.ledger.evidence import Scene
from shardfleet.spec.errors import Cause, StoreError, UnreachableError
from shardfleet.spec.iterables import spread
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import RunState

_FULL_BELOW = 64 * 1024
_PROBES = 4


class Diagnoser:
    def __init__(self, context: ConsumerContext, claimer: GpuClaimer, fetcher: Fetcher) -> None:
        self._context = context
        self._claimer = claimer
        self._fetcher = fetcher
        self._example_seen = False
        self._probes: list[ShardSpec] | None = None

    def _evidence(self, asked: Diagnose | Review) -> Evidence:
        evidence = self._context.ledger.evidence(asked.seat.name, self._context.spec.slot, asked.suspects)
        self._example_seen |= blame.sets_an_example(evidence.scene.peers)
        return evidence

    def diagnose(self, asked: Diagnose) -> Diagnosed:
        """An exception may be only the symptom of a lost card, a full disk or a vanished folder."""
        context = self._context
        shard = asked.attempt.shard
        cause = asked.fault.cause
        cards = self._claimer.cards(fresh=True)
        if not all(card.up for card in cards):
            cause = "gpu_lost"
        elif asked.request and cause not in ("gpu_lost", "terminated"):
            cause = self._trouble_with_files(asked.attempt, os.path.dirname(asked.request.output)) or cause
        discard(asked.request)  # only now: its files may be what fills the disk
        holder = context.persist(lambda: context.ledger.holds(shard.id, asked.token))
        scene = context.persist(lambda: self._evidence(asked)).scene if holder else None
        if cause == "recipe" and holder:
            where = shard.inputs[0].shown if context.run.by_rows and shard.inputs else shard.id
            context.persist(lambda: self._block(f"{asked.fault.error}\nThat was in {where}."))
        if cause == "quota" and holder:
            context.persist(lambda: self._block(asked.fault.error))
        return Diagnosed(asked.attempt, cause, scene, cards)

    def _trouble_with_files(self, attempt: Attempt, staging: str) -> Cause | None:
        try:
            self._context.confirm()
            try:
                if not attempt.inputs.copied:
                    self._fetcher.inputs.fetch(attempt.shard, None)
            except InputError as error:
                if self._fetcher.inputs.will_be_relisted(error):
                    return "handed_back"
                self._fetcher.outage_check.rule_out_outage(error)
                return "input"
        except StoreError:
            return "storage"
        room = (disk_free(staging), disk_free(self._context.spec.scratch))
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
                self._context.ledger.quarantine(asked.seat.name, asked.seat.places, asked.suspects, reason)
                return Reviewed(quarantine=reason)
            if asked.tried is not None:
                return Reviewed(probe=self._test_recipe(asked, asked.tried, evidence.scene))
        return Reviewed()

    def _test_recipe(self, asked: Review, tried: Mapping[str, int], scene: Scene) -> Attempt | None:
        """Block a run that fails everywhere, or return a shard to try before that.

        Shards from across the run are tried first, since it may have begun with a cluster of bad files. One of them
        is tried twice, since the handler may be merely flaky.
        """
        context = self._context
        tally = context.ledger.tally()
        if not blame.recipe_looks_broken(tally, len(tried), scene.peers):
            return None
        if probe := self._next_probe(tried):
            body = message.encode(context.spec.run_id, probe.in_brief(context.run.recipe))
            return Attempt(probe, body, None, context.new_folder(), "probe", care=Care.ALONE)
        shard_id, fault = asked.last
        since = " since the consumers started" if tally.done else ""
        last = (
            "The last error" if context.run.by_rows else f"The last was {shard_id}"
        )  # a row's error names its place
        self._block(
            f"{max(tally.charged, len(tried))} shards failed and none has succeeded{since}, so the handler or its "
            f"params are the likely cause. {last}:\n{fault.log[-2000:]}{fault.error}"
        )
        return None

    def _next_probe(self, tried: Mapping[str, int]) -> ShardSpec | None:
        context = self._context
        self._probes = self._probes or self._spread_of_shards()
        if not self._probes:
            return None
        attempts = context.ledger.attempts_on([shard.id for shard in self._probes])
        for shard, charged in zip(self._probes, attempts, strict=True):
            wanted = min(2, context.run.max_attempts) if shard is self._probes[0] else 1
            if max(charged, tried.get(shard.id, 0)) < wanted:
                return shard
        return None

    def _block(self, reason: str) -> None:
        context = self._context
        context.records.set_stop(RunState.BLOCKED, reason)
        context.stores.ledger.set_state(RunState.BLOCKED, reason)
        context.stores.ledger.request_reconcile()
        context.reconcile_due.set()
        context.post(RunChanged())

    def _spread_of_shards(self) -> list[ShardSpec]:
        """A few unfinished shards from across the run, the last first."""
        records = self._context.records
        released = records.released()
        outputs = records.outputs()
        shards = (shard for shard in records.shards() if released is None or shard.id in released)
        shards = (shard for shard in shards if not shard.is_awaited)
        sample = spread(shard for shard in shards if shard.output_name(self._context.naming) not in outputs)
        sample.reverse()
        return sample[:: max(math.ceil(len(sample) / _PROBES), 1)]
