"""A run at one moment. `status --json` prints this; fields and states may be added."""

from collections.abc import Mapping
from enum import auto

from pydantic import BaseModel, Field

from shardfleet.spec.compat import StrEnum
from shardfleet.spec.errors import ExitStatus
from shardfleet.spec.failure import Failure
from shardfleet.spec.fleet_report import FleetReport
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.pool import Hindrance, PoolStanding, Ticket
from shardfleet.spec.steps import StepPlace


class RunState(StrEnum):
    RUNNING = auto()
    PAUSED = auto()
    PARTIAL = auto()  # all that `--limit` or `--head` let through is settled
    COMPLETE = auto()
    COMPLETE_WITH_FAILURES = auto()  # no more than `max_failed`
    FAILED = auto()
    CANCELLED = auto()
    BLOCKED = auto()
    INCOMPLETE = auto()  # unfinished, and interrupted or not on the servers
    UNPUBLISHED = auto()


class ConsumerState(StrEnum):
    LOADING = auto()
    IDLE = auto()
    BUSY = auto()
    WAITING = auto()
    STOPPING = auto()
    QUARANTINED = auto()
    DOWN = auto()
    STALE = auto()


ENDED = {
    RunState.COMPLETE: ExitStatus.OK,
    RunState.COMPLETE_WITH_FAILURES: ExitStatus.OK,
    RunState.FAILED: ExitStatus.FAILED,
    RunState.CANCELLED: ExitStatus.STOPPED,
    RunState.BLOCKED: ExitStatus.STOPPED,
}
UNFIT_STATES = (ConsumerState.QUARANTINED, ConsumerState.DOWN)
DURATION_BUCKETS = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 43200)
MAX_FAILURES_SHOWN = 100
MOST_NAMED = 50  # shards, in a refusal or a summary

Amounts = dict[str, int | float]


class ShardTally(BaseModel):
    total: int = 0
    done: int = 0
    running: int = 0
    queued: int = 0
    failed: int = 0
    held: int = 0  # kept back by `publish --limit`, or until the step before has made their inputs


class ConsumerStatus(BaseModel):
    id: str
    host: str
    pid: int
    state: ConsumerState
    detail: str | None = None  # why it takes no shard
    shard: str | None = None  # the oldest that it runs, which the next two describe
    shard_seconds: float | None = None
    progress: float | None = None  # 0 to 1
    shards: list[str] = []  # all that it runs, oldest first
    shard_progress: dict[str, float] = {}  # of those that report it
    gpus: list[Gpu] = []
    rates: dict[str, float] = {}  # the handler's counts, per second
    slot_shares: dict[str, float] = {}  # of its recent time: in the handler's call, and by what it waited for
    disk_free: int | None = None  # bytes, where outputs are built
    load_seconds: float | None = None  # that its handler took to load
    heartbeat_age: float = 0
    stale_after: float = 30
    seat: str | None = None
    slot: str = ""  # its place under its supervisor, which a replacement inherits
    instance: str | None = None  # the rented machine
    pid_space: str = ""  # equal where pids mean the same
    done: int = 0
    failed: int = 0
    streak: int = 0  # failures since its last success
    holding: int = 0  # deliveries


class RunEvent(BaseModel):
    at: float  # seconds since the epoch
    kind: str
    message: str
    consumer: str | None = None


class MachineTally(BaseModel):
    shards: int = 0
    counts: Amounts = {}


class Caveats(BaseModel):
    """How the output differs from what a fresh run would make."""

    orphans: int = 0  # outputs whose inputs are gone
    orphan_ids: list[str] = []  # at most MOST_NAMED
    code_versions: int = 0
    adopted: int = 0
    strays: int = 0
    skipped_lines: int = 0  # titles, blank lines and repeated headers
    kept_changed: int = 0
    old_code: int | None = None  # outputs that other code made. None if that is not known
    former_steps: list[str] = []  # whose folders are still in a pipeline's output
    # Only the command that published the run knows the rest.
    dropped: int = 0
    rows_reused: int = 0  # from outputs that it replaced
    second_names: int = 0  # links to inputs that were taken under another name


class RunStatus(BaseModel):
    run_id: str | None = None
    name: str
    output: str
    state: RunState
    reason: str | None = None
    shards: ShardTally = ShardTally()
    counts: Amounts = {}
    spent: Amounts = {}  # of what [quota] or [llm] counts, with failed and repeated calls
    caveats: Caveats = Caveats()
    rates: dict[str, float] = {}
    shards_per_second: float | None = None
    eta_seconds: float | None = None
    median_shard_seconds: float | None = None
    busy: float | None = None  # the share of time inside the handler's call: recent, or overall once ended
    bottleneck: str | None = None  # an activity; for a pipeline, the name of a step
    consumers: list[ConsumerStatus] = []
    failures: list[Failure] = []  # at most MAX_FAILURES_SHOWN
    events: list[RunEvent] = []  # oldest first
    machines: dict[str, MachineTally] = {}
    fleet: FleetReport | None = None
    pool: PoolStanding | None = None
    retries: dict[str, int] = {}  # by cause
    restarts: int = 0
    dead_letters: int = 0
    backups: int = 0
    backup_seconds: float = 0
    phase_seconds: dict[str, float] = {}
    steps: dict[str, "RunStatus"] = {}  # of a pipeline, whose own figures are the sums of these
    spend_only: set[str] = Field(default=set(), exclude=True)  # the counts that come from `spent`
    step: StepPlace | None = Field(default=None, exclude=True)
    is_list_open: bool = Field(default=False, exclude=True)  # the step before is still at work
    # Unlike a heartbeat, this is never out of date.
    lease_holders: set[str] = Field(default=set(), exclude=True)
    lent: dict[str, int] = Field(default={}, exclude=True)  # the seats that each host gives it
    ticket: Ticket | None = Field(default=None, exclude=True)
    hindrances: dict[str, Hindrance] = Field(default={}, exclude=True)  # by host
    seats: int = Field(default=1, exclude=True)  # that it could have, on all hosts
    # Committed shards by the upper bound of their handler time (not cumulative), and that time's sum.
    duration_buckets: dict[float, int] = Field(default={}, exclude=True)
    duration_sum: float = Field(default=0, exclude=True)
    slot_seconds: dict[str, float] = Field(default={}, exclude=True)

    def take_spend(self, totals: Mapping[str, float]) -> None:
        """What no receipt counts, such as dollars, shows among the counts too."""
        committed = {name: amount for name, amount in self.counts.items() if name not in self.spend_only}
        self.spent = {
            name: round(amount) if amount == round(amount) else float(f"{amount:.12g}")
            for name, amount in sorted(totals.items())
            if not name.startswith("_")  # those are for the plan's price
        }
        self.spend_only = self.spent.keys() - committed.keys()
        self.counts = committed | {name: self.spent[name] for name in sorted(self.spend_only)}

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def live_consumers(self) -> list[ConsumerStatus]:
        return [consumer for consumer in self.consumers if consumer.state != ConsumerState.STALE]

    @property
    def cards(self) -> int:
        return len({gpu.uuid for consumer in self.live_consumers for gpu in consumer.gpus})

    @property
    def seconds_a_shard(self) -> float | None:
        """Of a consumer's time, without its waits for work. Shards of rows overlap, so their own times say less."""
        seconds = sum(amount for activity, amount in self.slot_seconds.items() if activity != "queue")
        measured = sum(self.duration_buckets.values()) or self.shards.done
        return seconds / measured if seconds and measured else self.median_shard_seconds

    @property
    def exit_status(self) -> int:
        return ENDED.get(self.state, ExitStatus.FAILED if self.shards.failed else ExitStatus.OK)
