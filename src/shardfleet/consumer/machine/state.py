"""All that a consumer knows. One thread owns it, and only `machine.step` changes it."""

import math
import random
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from shardfleet.consumer.machine.attempt import MOVES, READY, SETTLING, Attempt, Call, Care, Outcome, Phase
from shardfleet.consumer.machine.events import GpuClaim, Obstacle
from shardfleet.consumer.machine.instructions import Instruction, Say
from shardfleet.consumer.machine.pacing import Rates
from shardfleet.consumer.machine.unconfirmed import UnconfirmedFailures
from shardfleet.consumer.spec import ConsumerSpec
from shardfleet.handler.wire import CallRequest, LoadFailed
from shardfleet.spec.busy import SlotTime
from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.failure import Fault
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.receipt import Counts
from shardfleet.spec.status import RunState
from shardfleet.spec.timeline import LaneRecorder


class Stage(Enum):
    LOADING = auto()
    SERVING = auto()
    DRAINING = auto()  # to be replaced once its calls have ended
    ENDING = auto()


@dataclass
class Process:
    number: int
    since: float
    stage: Stage = Stage.LOADING
    cancellable: bool = False
    running: dict[int, tuple[Attempt, Call]] = field(default_factory=dict)  # by call, oldest first
    queued: deque[tuple[Attempt, Call]] = field(default_factory=deque)  # the rest of a batch
    finished: list[Attempt] = field(default_factory=list)  # its start, to be committed as a group
    deadline: float = 0  # for starting the rest
    abandoned: dict[int, tuple[CallRequest, float]] = field(
        default_factory=dict
    )  # unwanted calls that still run
    used: bool = False
    heard_at: float = 0
    baseline_memory: int | None = None
    flagged: bool = False  # for a slow load

    @property
    def slots_taken(self) -> int:
        return sum(not call.made_way for _, call in self.running.values())


@dataclass
class Loads:
    """The handler processes so far."""

    count: int = 0
    signalled: int | None = None  # the last that had a SIGTERM
    failure: tuple[LoadFailed, bool] | None = None  # and whether the process was killed
    failures: int = 0  # in a row
    failing_since: float | None = None
    not_before: float = 0
    room: tuple[int, float] | None = None  # free GPU memory to wait for, and until when
    room_patience: float = 1
    first_loaded: float | None = None
    seconds: float | None = None  # that the last one took to load


@dataclass
class Pace:
    concurrency: int
    overlap: int = 0  # the most calls that have run on after making way
    upsets: int = 0  # times that the process failed when full, with no shard failing alone since
    calm: int = 0  # successes since the last of those
    shard_seconds: float | None = None  # recent handler time; rises at once and falls slowly
    batch: int = 1
    downloads: bool = False
    window: int = 0
    token: int = 0
    lease_after: float = 0
    busy_at: float = 0  # when it last had a shard to run
    changed_at: float = 0  # when a slot last came free

    def is_backed_up(self, uncommitted: int) -> bool:
        return uncommitted > 2 * max(self.batch, self.concurrency + self.overlap)


@dataclass
class Standing:
    """How this seat is doing."""

    done: int = 0
    failed: int = 0
    streak: int = 0  # failures since its last success
    suspects: list[str] = field(default_factory=list)
    tried: dict[str, int] = field(default_factory=dict)  # attempts that failed here before any success
    last: tuple[str, Fault] | None = None
    process_cleared: bool = False  # the streak has gone on in a fresh process
    rest_until: float = 0
    quarantine: str | None = None
    vetted: bool = False  # a heartbeat has said whether the seat is quarantined


@dataclass
class Readings:
    cards: Sequence[Gpu] = ()
    staging: Path | None = None
    disk_free: int | None = None
    largest_output: int = 0
    holding: int = 0
    broker_trouble: ShardfleetError | None = None
    broker_seen: float = 0
    pause: tuple[str, float] = ("", 0)  # why inputs cannot be fetched, and until when
    counted: Counts = field(default_factory=dict)
    rates: Rates = field(default_factory=Rates)
    slot_time: SlotTime = field(default_factory=SlotTime)
    trace: LaneRecorder = field(default_factory=LaneRecorder)
    spent: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("fetch", "handle", "commit", "idle", "backup"), 0.0)
    )


class State:
    def __init__(self, spec: ConsumerSpec, pid: int, now: float) -> None:
        self.spec, self.run, self.pid, self.now = spec, spec.run, pid, now
        self.random = random.Random(spec.id)
        self.run_state: RunState | None = None
        self.phases: dict[Phase, OrderedDict[Attempt, None]] = {phase: OrderedDict() for phase in Phase}
        self.begun: dict[str, Attempt] = {}  # by shard id: those that may hold its lease
        self.trial: Attempt | None = None  # shows whether a fresh process does better
        self.trial_kind = ""  # how it failed in the last one
        self.backup: Attempt | None = None  # the last straggler that it has raced
        self.first: Attempt | None = None  # what the first handler process reads while it loads
        self.process: Process | None = None
        self.seat: GpuClaim | None = None
        self.loads, self.pace, self.standing = Loads(), Pace(spec.run.shard_slots, busy_at=now), Standing()
        self.unconfirmed, self.readings = UnconfirmedFailures(), Readings(broker_seen=now)
        self.obstacles: dict[str, tuple[Obstacle, float]] = {}  # and since when
        self.hand_back_at: float | None = None  # set once it is stopping
        self.stops_at_a_checkpoint = False
        self.error: BaseException | None = None
        self.asked: set[type] = set()  # kinds of instruction that await their answer
        self.due: dict[type, float] = {}  # when each of those that repeat is next given
        self.instructions: list[Instruction] = []
        self.endings: list[tuple[Attempt, Outcome]] = []

    def tell(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)

    def ask(self, instruction: Instruction) -> None:
        """Give an instruction of a kind that goes one at a time."""
        self.asked.add(type(instruction))
        self.due[type(instruction)] = math.inf
        self.tell(instruction)

    def answered(self, kind: type, again_in: float = math.inf) -> None:
        self.asked.discard(kind)
        self.due[kind] = min(self.due.get(kind, math.inf), self.now + again_in)

    def is_due(self, kind: type) -> bool:
        return kind not in self.asked and self.now >= self.due.get(kind, 0)

    def hasten(self, kind: type) -> None:
        self.due[kind] = 0

    def move(self, attempt: Attempt, phase: Phase) -> None:
        if attempt.phase is SETTLING or not (phase is SETTLING or phase in MOVES[attempt.phase]):
            raise RuntimeError(f"{attempt.shard.id!r} cannot go from {attempt.phase.name} to {phase.name}.")
        del self.phases[attempt.phase][attempt]
        self.phases[phase][attempt] = None
        attempt.phase, attempt.since = phase, self.now

    def again(self, attempt: Attempt, care: Care = Care.NONE) -> None:
        """To the front of those that are ready, keeping its lease."""
        self.move(attempt, READY)
        self.phases[READY].move_to_end(attempt, last=False)
        attempt.care, attempt.case = max(attempt.care, care), None

    def end(self, attempt: Attempt, outcome: Outcome) -> None:
        """The only way out. The step's endings go to `settle` together."""
        self.move(attempt, SETTLING)
        self.endings.append((attempt, outcome))
        if attempt is self.trial:
            self.trial = None

    def obstruct(self, obstacle: Obstacle) -> None:
        before, since = self.obstacles.pop(obstacle.who, (None, self.now))
        if obstacle.error is not None:
            known = [before, *(other for other, _ in self.obstacles.values())]
            if not any(one and one.error and one.error.cause == obstacle.error.cause for one in known):
                self.tell(Say(f"Taking no new shard. {obstacle.error.cause}"))
            self.obstacles[obstacle.who] = (obstacle, since)

    def stop(self, grace: float, error: BaseException | None = None) -> None:
        self.hand_back_at = min(
            self.now + grace, math.inf if self.hand_back_at is None else self.hand_back_at
        )
        self.error = self.error or error

    @property
    def stopping(self) -> bool:
        return self.hand_back_at is not None

    @property
    def has_free_slot(self) -> bool:
        return self.process is None or self.process.slots_taken < self.pace.concurrency

    @property
    def lost_card(self) -> Gpu | None:
        return next((card for card in self.readings.cards if not card.up), None)
