"""The ledger's scripts on real Redis, against a plain model, in orders that no directed test would try."""

import uuid

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.consumer_ledger import Beat, ConsumerLedger
from shardfleet.queue.ledger.run_ledger import Finished, Order, RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.failure import Failure
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import ConsumerStatus

SHARDS = ["a", "b", "c", "d"]
CONSUMERS = ["one", "two", "three"]
STALE_AFTER = 100_000  # so long that only `pass_time` makes anyone stale

shards = st.sampled_from(SHARDS)
some_shards = st.lists(shards, min_size=1, max_size=3, unique=True)
consumers = st.sampled_from(CONSUMERS)
repeats = st.sampled_from([1, 2])  # a call that timed out may still have run


def record_of(consumer):
    return ConsumerStatus(id=consumer, host="h", pid=1, state="busy", stale_after=STALE_AFTER, slot=consumer)


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, server):
        super().__init__()
        self.server = server
        self.run = RunLedger(server, uuid.uuid4().hex)
        self.ledgers = {consumer: ConsumerLedger(self.run, consumer) for consumer in CONSUMERS}
        # What outlives Redis: the store, and what each consumer believes that it runs.
        self.generations = dict.fromkeys(SHARDS, 0)
        self.outputs = {}  # shard -> counts
        self.parked = set()
        self.tokens = dict.fromkeys(CONSUMERS, 0)
        self.running = {consumer: {} for consumer in CONSUMERS}  # shard -> (token, generation)
        self._expect_empty_ledger()

    def _expect_empty_ledger(self):
        self.synced = False
        self.beats_left = {}  # consumer -> steps of time until it is stale
        self.leases = {}  # shard -> (consumer, token)
        self.losses = {}
        self.done = {}  # shard -> counts, or None while its receipt is unread
        self.failed = set()

    def _alive(self, consumer):
        return self.beats_left.get(consumer, 0) > 0

    def _lose(self, shard):
        del self.leases[shard]
        self.losses[shard] = self.losses.get(shard, 0) + 1

    def _leased_to(self, consumer):
        return [shard for shard, (holder, _) in self.leases.items() if holder == consumer]

    def _jobs(self, names):
        return [ShardSpec(name, (), {}, self.generations[name]) for name in names]

    def _under_way(self):
        return [(consumer, shard) for consumer in CONSUMERS for shard in self.running[consumer]]

    def _settle(self, shard, counts):
        self.done[shard] = counts or self.done.get(shard)
        self.leases.pop(shard, None)
        self.losses.pop(shard, None)
        self.failed.discard(shard)

    def _expect_forgotten(self, shard):
        self.outputs.pop(shard, None)
        self.parked.discard(shard)
        self.done.pop(shard, None)
        self.failed.discard(shard)
        self.losses.pop(shard, None)

    @initialize()
    def start(self):
        self.reconcile(1)
        for consumer in CONSUMERS:
            self.beat(consumer, 1)

    @precondition(lambda self: not self.synced)
    @rule(times=repeats)
    def reconcile(self, times):
        for _ in range(times):
            with self.run.lock("reconcile") as token:
                self.run.open("run", "out", STALE_AFTER, brand_new=False)
                self.run.register(self._jobs(SHARDS))
                for shard, counts in self.outputs.items():
                    self.run.finish([Finished(shard, self.generations[shard], counts, 1.0)])
                    self._settle(shard, counts)
                for shard in self.parked - self.outputs.keys():
                    self.run.mark_failed(Failure(shard=shard, attempts=1, cause="exception", error="bad"))
                    self.failed.add(shard)
                closing = {"state": "running", "reason": None, "held": 0, "counts": None, "rest": 0}
                assert self.run.close(token, total=len(SHARDS), **closing) == "closed"
        self.server.command("HDEL", self.run.key("meta"), "grants_after")  # owners have had their time
        self.synced = True

    @rule(consumer=consumers, names=some_shards, times=repeats)
    def begin(self, consumer, names, times):
        self.tokens[consumer] += 1
        token = self.tokens[consumer]
        expected = [self._verdict(consumer, shard) for shard in names]
        for _ in range(times):
            assert list(self.ledgers[consumer].begin(self._jobs(names), token).verdicts) == expected
        for shard in (shard for shard, verdict in zip(names, expected, strict=True) if verdict == "granted"):
            if self.leases.get(shard, (consumer,))[0] != consumer:
                self._lose(shard)
            self.leases[shard] = (consumer, token)
            self.running[consumer][shard] = (token, self.generations[shard])

    def _verdict(self, consumer, shard):
        if not self.synced or not self._alive(consumer):
            return "wait"
        if shard in self.done or shard in self.failed:
            return "unwanted"
        holder = self.leases.get(shard, (consumer,))[0]
        return "held" if holder != consumer and self._alive(holder) else "granted"

    @precondition(_under_way)
    @rule(data=st.data(), park=st.booleans(), times=repeats)
    def release(self, data, park, times):
        consumer, shard = data.draw(st.sampled_from(self._under_way()))
        token, _ = self.running[consumer].pop(shard)
        failure = Failure(shard=shard, attempts=1, cause="exception", error="bad") if park else None
        for _ in range(times):
            self.ledgers[consumer].release([shard], token, failure=failure)
        if self.leases.get(shard) == (consumer, token):
            del self.leases[shard]
            if park:
                self.parked.add(shard)
                self.failed.add(shard)

    @precondition(_under_way)
    @rule(data=st.data(), rows=st.integers(1, 10**12), times=repeats)
    def finish(self, data, rows, times):
        """The first commit wins, with or without a lease. One from before a redo must not count."""
        consumer, shard = data.draw(st.sampled_from(self._under_way()))
        _, generation = self.running[consumer].pop(shard)
        current = generation == self.generations[shard]
        if not current and not self.synced:
            return  # only the store can refuse this one
        counts = None if current and shard in self.outputs else {"rows": rows, f"by_{consumer}": 1}
        for _ in range(times):
            self.run.finish([Finished(shard, generation, counts, counts and 1.0)], consumer)
        if current:
            self.outputs.setdefault(shard, counts)
            self._settle(shard, counts)

    @rule(consumer=consumers, times=repeats)
    def beat(self, consumer, times):
        running = self.running[consumer]
        self.beats_left[consumer] = 2
        for shard in set(self._leased_to(consumer)) - running.keys():
            del self.leases[shard]
        revoked, outranked = [], []
        for shard, (token, generation) in running.items():
            holder = self.leases.get(shard, (None,))[0]
            redone = self.synced and generation < self.generations[shard]
            if shard in self.done or shard in self.failed or redone:
                revoked.append(shard)
            elif not self._alive(holder):
                if holder:
                    self._lose(shard)
                self.leases[shard] = (consumer, token)
            elif holder != consumer:
                outranked.append(shard)
        claimed = [(shard, *held) for shard, held in running.items()]
        beat = Beat(record_of(consumer), self.tokens[consumer], list(running), claimed)
        for _ in range(times):
            pulse = self.ledgers[consumer].beat(beat)
            assert (pulse.revoked, pulse.outranked) == (revoked, outranked)

    @rule(consumer=consumers, blameless=st.booleans(), times=repeats)
    def retire(self, consumer, blameless, times):
        for _ in range(times):
            self.run.retire(consumer, blameless=blameless)
        for shard in self._leased_to(consumer):
            self.leases.pop(shard) if blameless else self._lose(shard)
        self.beats_left.pop(consumer, None)
        self.running[consumer].clear()

    @rule(consumer=consumers, times=repeats)
    def order(self, consumer, times):
        stale = consumer in self.beats_left and not self._alive(consumer)
        for _ in range(times):
            assert self.run.order(record_of(consumer), Order("supervisor", 0), "Stale.") == stale
        assert self.run.restart_orders([consumer]) == [consumer] * stale
        for shard in self._leased_to(consumer) if stale else ():
            self._lose(shard)

    @precondition(lambda self: self.synced)
    @rule(shard=shards, times=repeats)
    def register_a_redo(self, shard, times):
        self.generations[shard] += 1
        for _ in range(times):
            assert self.run.register(self._jobs([shard])) == "-"
        self._expect_forgotten(shard)
        self.leases.pop(shard, None)

    @rule(shard=shards, times=repeats)
    def forget(self, shard, times):
        for _ in range(times):
            self.run.forget([shard])
        self._expect_forgotten(shard)

    @rule()
    def pass_time(self):
        self.server.command("HINCRBY", self.run.key("meta"), "clock", STALE_AFTER * 600)
        self.beats_left = {consumer: left - 1 for consumer, left in self.beats_left.items()}

    @precondition(lambda self: self.synced and self.leases)
    @rule()
    def flush(self):
        self.server.command("FLUSHALL")
        self._expect_empty_ledger()

    def _hash(self, name):
        return self.server.command("HGETALL", self.run.key(name))

    @invariant()
    def each_shard_has_the_one_expected_holder(self):
        assert self._hash("leases") == {
            shard: f"{who} {token}" for shard, (who, token) in self.leases.items()
        }
        for shard, (holder, _) in self.leases.items():
            assert self.server.command("SISMEMBER", self.run.key(f"held:{holder}"), shard)

    @invariant()
    def totals_are_the_sum_over_done_shards(self):
        totals = {name: float(amount) for name, amount in self._hash("counts").items() if float(amount)}
        counted = [counts for counts in self.done.values() if counts]
        assert totals == {name: sum(c.get(name, 0) for c in counted) for name in set().union(*counted)}

    @invariant()
    def a_shard_is_done_or_failed_and_never_both(self):
        done, failed = self._hash("done").keys(), self._hash("failed").keys()
        assert (done, failed) == (self.done.keys(), self.failed)
        assert done.isdisjoint(failed)

    @invariant()
    def each_loss_counts_once(self):
        assert {shard: int(count) for shard, count in self._hash("losses").items()} == self.losses


@pytest.mark.slow
def test_the_scripts_agree_with_the_model(own_redis):
    settings = hypothesis.settings(max_examples=100, stateful_step_count=40)
    with Ledger(ServerUrls("", own_redis.url)) as server:
        run_state_machine_as_test(lambda: LedgerMachine(server), settings=settings)
