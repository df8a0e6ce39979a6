"""All that surrounds a consumer's state machine, as plain values: a broker, a ledger, a store and a handler.

An instruction becomes a pending job, and a test chooses which of them happens next, and how it turns out.
"""

import itertools
from collections import Counter, deque
from pathlib import Path

from shardfleet import Run
from shardfleet.consumer.io.leases import admission
from shardfleet.consumer.machine import events
from shardfleet.consumer.machine import instructions as do
from shardfleet.consumer.machine.attempt import (
    AlreadyDone,
    Attempt,
    Committed,
    Failed,
    HandedBack,
    Inputs,
    Lease,
)
from shardfleet.consumer.machine.presence import next_tick
from shardfleet.consumer.machine.state import State
from shardfleet.consumer.machine.step import step
from shardfleet.consumer.spec import ConsumerSpec
from shardfleet.handler import wire
from shardfleet.queue.ledger.consumer_ledger import Grants, Pulse
from shardfleet.queue.ledger.evidence import Scene
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.failure import Fault
from shardfleet.spec.shard_spec import ShardSpec

LANES = {do.Load: "process", do.Unload: "process", do.DumpStack: "process"}


class Delivery:
    live = True

    def __init__(self, shard):
        self.shard = shard
        self.settled = 0


class Engine:
    """A handler process. `behave(engine, task)` gives "done", "hang", "crash", or the text of an exception."""

    def __init__(self, number):
        self.number, self.loaded, self.alive, self.broken = number, False, True, False
        self.slots = []  # each a deque of tasks, with its deadline
        self.cancelled, self.made_way = set(), set()


class World:
    def __init__(
        self, shards, behave=lambda engine, request: "done", *, cancellable=False, seconds=0.05, **keys
    ):
        self.run = Run(handler="h.py:f", input="in", output="out", **{"retry_delay": 0} | keys)
        spec = ConsumerSpec("me", "host/1/0", self.run, "run", ServerUrls("", ""), Path("/scratch"), 10**12)
        self.now = 1000.0
        self.state = State(spec, 1, self.now)
        self.behave, self.cancellable, self.seconds = behave, cancellable, seconds
        self.shards = [f"s{number:03}" for number in range(shards)]
        self.queue, self.delayed = deque(self.shards), []
        self.deliveries, self.counted, self.window = [], [], 0
        self.leases, self.histories, self.parked, self.outputs, self.finished = {}, {}, {}, set(), set()
        self.revoked, self.run_state, self.cards = set(), "running", []
        self.engine, self.load_errors = None, deque()
        self.lanes, self.said, self.exit = {}, [], None
        self.starts, self.charges, self.loads, self.most_at_once = Counter(), Counter(), 0, 0
        self._calls = itertools.count()
        self.tick(0)

    # What a test does

    def post(self, event):
        self.now += 0.0001
        if self.exit is None:
            for instruction in step(self.state, event, self.now):
                self._receive(instruction)

    def tick(self, seconds=0.1):
        self.now += seconds
        self.queue.extendleft(shard for due, shard in self.delayed if due <= self.now)
        self.delayed = [(due, shard) for due, shard in self.delayed if due > self.now]
        self.post(events.Tick(self.now, self.cards))

    def choices(self):
        """All that could happen next without time passing."""
        found = [lambda lane=lane: lane.popleft()() for lane in self.lanes.values() if lane]
        if self.queue and sum(not one.settled for one in self.counted) < self.window:
            found.append(self._deliver)
        engine = self.engine
        for slot in engine.slots if engine and engine.alive else ():
            if self.run.by_rows and slot[0][0].call not in engine.made_way and len(engine.slots) < 5:
                found.append(lambda call=slot[0][0].call: self._make_way(engine, call))
            if slot[2] != "hang" or slot[0][0].call in engine.cancelled:
                found.append(lambda slot=slot: self._end_call(engine, slot))
        return found if self.exit is None else []

    def play(self, until=None, seconds=600):
        """In the plainest order, until every shard is settled."""
        until = until or (lambda: len(self.finished | self.parked.keys()) == len(self.shards))
        deadline = self.now + seconds
        while not until() and self.exit is None:
            assert self.now < deadline, (
                f"stuck, with {[(p.name, len(a)) for p, a in self.state.phases.items()]}"
            )
            for _ in range(200):
                if until() or not (found := self.choices()):
                    break
                found[0]()
            self.tick(next_tick(self.state, self.now) - self.now)
        return self

    def kill_handler(self, code=-9):
        if self.engine and self.engine.alive:
            self.engine.alive = False
            self.post(events.Died(self.engine.number, code))

    def finish_elsewhere(self, shard):
        self.outputs.add(shard)
        self.finished.add(shard)
        self.revoked.add(shard)
        self.leases.pop(shard, None)

    # The other side of each instruction

    def _receive(self, instruction):
        match instruction:
            case do.Subscribe(window):
                self.window, self.counted = window, []
            case do.Send(wire.Start(tasks, deadline)) if self.engine:
                self.engine.slots.append([deque(tasks), deadline, self._begin_call(self.engine, tasks[0])])
                self.most_at_once = max(self.most_at_once, len(self.engine.slots))
                taken = [slot for slot in self.engine.slots if slot[0][0].call not in self.engine.made_way]
                assert len(taken) <= self.run.shard_slots + 1  # one may be about to skip its batch
            case do.Send(wire.Cancel(call)):
                self.engine.cancelled.add(call)
            case do.Say(text):
                self.said.append(text)
            case do.Exit():
                self.exit = instruction
            case do.Discard() | do.KeepCheckpoint() | do.Send():
                pass
            case _:
                answer = getattr(self, f"_on_{type(instruction).__name__}")
                lane = self.lanes.setdefault(LANES.get(type(instruction), type(instruction)), deque())
                lane.append(lambda: (event := answer(instruction)) is not None and self.post(event))

    def _deliver(self):
        count = min(len(self.queue), self.window - sum(not one.settled for one in self.counted))
        deliveries = [Delivery(self.queue.popleft()) for _ in range(count)]
        self.deliveries += deliveries
        self.counted += deliveries
        self.post(events.Arrived([Attempt(ShardSpec(one.shard, (), {}), b"", one, "") for one in deliveries]))

    def _begin_call(self, engine, request):
        assert request.id in self.leases or request.id in self.revoked, "started with no lease"
        self.starts[request.id] += 1
        return self.behave(engine, request)

    def _make_way(self, engine, call):
        engine.made_way.add(call)
        self.post(events.Heard(engine.number, [wire.MadeWay(call)]))

    def _end_call(self, engine, slot):
        tasks, deadline, result = slot
        request = tasks.popleft()
        if result == "crash":
            return self.kill_handler(-11)
        if result == "done" and request.call not in engine.cancelled:
            reports = [wire.Done(request.call, self.seconds, {"rows": 1})]
            if tasks and self.now <= deadline:
                slot[2] = self._begin_call(engine, tasks[0])
                return self.post(events.Heard(engine.number, reports))
            reports += [wire.Skipped(tasks[0].call)] if tasks else []
        else:
            reports = [wire.Raised(request.call, "oom" if result == "oom" else "exception", result)]
        engine.slots.remove(slot)
        return self.post(events.Heard(engine.number, reports))

    def _scene(self, suspects=()):
        return Scene(self.now, "seat", suspects, [], {})

    def _on_SendBeat(self, asked):
        beat = asked.beat
        revoked = [shard for shard, _, _ in beat.running if shard in self.finished]
        return events.Pulsed(
            Pulse(self.run_state, False, revoked, [], None), beat.token, None, bool(beat.places)
        )

    def _on_ClaimSeat(self, _):
        return events.GpuClaim("seat", ["seat"], ["seat"], {}, [])

    def _on_Inspect(self, _):
        return events.Inspected(Path("/staging"))

    def _on_LookForWork(self, _):
        return events.Found(None)

    def _on_Review(self, _):
        return events.Reviewed()

    def _on_Load(self, asked):
        self.loads += 1
        self.engine = Engine(asked.process)
        if not self.load_errors:
            return events.Heard(asked.process, [wire.Loaded(self.cancellable)])
        if (error := self.load_errors.popleft()) == "hang":
            return None
        if isinstance(error, int):
            return events.Died(asked.process, error)
        return events.Heard(asked.process, [wire.LoadFailed(error, "Mend it.", False)])

    def _on_Unload(self, _):
        self.engine = None
        return events.Unloaded(self.cards)

    def _on_DumpStack(self, asked):
        self.said.append("a stack")
        return asked.fault and events.Overdue(asked.call, asked.fault)

    def _on_Fetch(self, asked):
        results = [
            (one, AlreadyDone(True) if one.shard.id in self.outputs else Inputs()) for one in asked.attempts
        ]
        return events.Fetched(results)

    def _on_Begin(self, asked):
        results = []
        for attempt in asked.attempts:
            shard = attempt.shard.id
            verdict = "unwanted" if shard in self.finished or shard in self.parked else "granted"
            verdict = verdict if self.run_state == "running" else "wait"
            grants = Grants([verdict], self.histories, {})
            lease, outcome = admission(self.run, attempt, verdict, grants, asked.token, self._scene)
            if isinstance(lease, Lease):
                self.leases[shard] = asked.token
                request = wire.CallRequest(
                    next(self._calls), shard, [], "", "", {}, lease.number, 0, None, {}
                )
                outcome = request if outcome is None else outcome
            results.append((attempt, lease, outcome))
        return events.Leased(results, asked.process, "code")

    def _on_Diagnose(self, asked):
        holder = self.leases.get(asked.attempt.shard.id) == asked.token
        scene = self._scene(asked.suspects) if holder else None
        return events.Diagnosed(asked.attempt, asked.fault.cause, scene, self.cards)

    def _on_Commit(self, asked):
        results = [
            (one, AlreadyDone(True) if one.shard.id in self.outputs else Committed(call))
            for one, call in asked.calls
        ]
        self.outputs |= {attempt.shard.id for attempt, _ in asked.calls}
        return events.Stored(results)

    def _on_Settle(self, asked):
        """It does as each settlement says, and checks the promises as it goes."""
        for plan in asked.settlements:
            attempt, outcome, shard = plan.attempt, plan.outcome, plan.attempt.shard.id
            if plan.finished:
                assert shard in self.outputs, "finished before its commit"
                self.finished.add(shard)
                self.leases.pop(shard, None)
            if attempt.lease and self.leases.get(shard) == attempt.lease.token:
                del self.leases[shard]
                if isinstance(outcome, Failed | HandedBack) and outcome.history:
                    self.histories[shard] = outcome.history
                if plan.failure:
                    self.parked[shard] = Fault(cause=plan.failure.cause, error=plan.failure.error)
            self.charges[shard] += isinstance(outcome, Failed)
            attempt.delivery.settled += 1
            if plan.give_back:
                self.queue.appendleft(shard)
            elif plan.retry_in is not None:
                self.delayed.append((self.now + min(plan.retry_in, 30), shard))
            else:
                assert shard in self.finished or shard in self.parked, "acked with no output and no successor"
        return events.Settled([plan.attempt for plan in asked.settlements])
