"""One run's ledger, as producers, monitors and commands use it."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.raw_status import status_from
from shardfleet.spec.compat import StrEnum
from shardfleet.spec.failure import Failure
from shardfleet.spec.fleet_report import FleetReport
from shardfleet.spec.pool import Hindrance, Ticket
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import DURATION_BUCKETS, MAX_FAILURES_SHOWN, ConsumerStatus, RunState, RunStatus
from shardfleet.spec.steps import StepPlace
from shardfleet.spec.timeline import SLOWEST_KEPT, Lane, Timeline
from shardfleet.text.redaction import redact

BATCH = 1000  # shards per script call; Lua's stack allows about 8,000 values
_BUCKET_NAMES = [*map(str, DURATION_BUCKETS), "inf"]
_compact = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class Mark(StrEnum):
    DONE = "d"
    UNCOUNTED = "u"  # done, but its receipt has not been read
    FAILED = "f"
    QUEUED = "q"
    LEASED = "l"
    NONE = "-"


class Finished(NamedTuple):
    shard: str
    generation: int
    counts: Mapping[str, float] | None = None  # None when the output is someone else's
    seconds: float | None = None
    input_bytes: int = 0
    log: str = ""


class Outlook(NamedTuple):
    reconcile: bool
    quiet: bool  # shards remain, yet no consumer holds or runs one
    done: int


class Followed(NamedTuple):
    mark: str  # of the source, at the last pass
    is_resting: bool
    is_old: bool


class Order(NamedTuple):
    step: str  # "wait", "supervisor", "provider" or "given_up"
    at: float


class Silent(NamedTuple):
    consumer: ConsumerStatus
    overdue: float
    order: Order | None
    restarts: list[float]  # when its slot was restarted before


class RollCall(NamedTuple):
    now: float
    silent: list[Silent]
    consumers: int
    state: RunState | None
    output: str | None
    stale_after: float


def _counts_json(counts: Mapping[str, float] | None) -> str:
    if counts is None:
        return ""
    return _compact(counts) if counts else "{}"


def _duration_bucket(seconds: float | None) -> str:
    return "" if seconds is None else _BUCKET_NAMES[bisect_left(DURATION_BUCKETS, seconds)]


class RunLedger:
    def __init__(self, ledger: Ledger, run_id: str) -> None:
        self.ledger = ledger
        self.run_id = run_id

    def script(self, name: str, /, **arguments: object) -> Any:
        return self.ledger.script(name, self.run_id, **arguments)

    def key(self, name: str) -> str:
        return f"shardfleet:{self.run_id}:{name}"

    def lock(self, name: str, wait: float = 0) -> AbstractContextManager[str | None]:
        return self.ledger.lock(f"{self.run_id}:lock:{name}", wait)

    def status(self, failures: int = MAX_FAILURES_SHOWN, events: int = 50) -> RunStatus | None:
        """Return the run's status, or None until a reconcile has told this Redis about the run."""
        return status_from(self.run_id, self.script("status", failures=failures, events=events))

    def timeline(self) -> Timeline:
        answer = self.script("timeline")
        slowest = list(answer["slowest"])  # each shard is followed by its seconds
        lanes = []
        for record, until in answer["lanes"]:
            lane = Lane.model_validate_json(record)
            lane.until = float(until) / 1000
            lanes.append(lane)
        return Timeline(lanes=lanes, slowest=list(zip(slowest[::2], slowest[1::2], strict=True)))

    def claim_news(self) -> bool:
        """Claim the right to announce the run's end. One caller gets it each time that the run ends."""
        return bool(self.script("claim_news"))

    def consumers(self) -> list[ConsumerStatus]:
        """Return each consumer's last heartbeat, whether or not the run has been published."""
        records = self.ledger.command("HVALS", self.key("consumers"))
        return [ConsumerStatus.model_validate_json(record) for record in records]

    def state(self) -> RunState | None:
        state = self.ledger.command("HGET", self.key("meta"), "state")
        return RunState(state) if state else None

    def row_counts(self) -> tuple[float, float]:
        """The rows that the committed shards have read, and those of them that failed."""
        read, failed = self.ledger.command("HMGET", self.key("counts"), "rows_in", "rows_failed")
        return float(read or 0), float(failed or 0)

    def output(self) -> str | None:
        """Return the output location that the last reconcile recorded."""
        location: str | None = self.ledger.command("HGET", self.key("meta"), "output")
        return location

    def has_its_queue_in_redis(self) -> bool:
        """As the last reconcile had it."""
        return bool(self.ledger.command("HGET", self.key("meta"), "broker") == "Redis")

    def log(self, kind: Literal["shard", "consumer"], name: str) -> str | None:
        text: str | None = self.ledger.command("HGET", self.key("logs"), f"{kind}:{name}")
        return text

    def consumers_with_logs(self) -> list[str]:
        """Return the ids of the consumers that have left a log, oldest first."""
        names = self.ledger.command("ZRANGE", self.key("log_ages"), 0, -1)
        return [name.removeprefix("consumer:") for name in names if name.startswith("consumer:")]

    def record_event(
        self, kind: str, message: str, consumer: str | None = None, stat: str | None = None
    ) -> None:
        self.script("note", kind=kind, message=redact(message)[-8000:], consumer=consumer, stat=stat)

    def report_fleet(self, report: FleetReport) -> None:
        self.script("report_fleet", report=report.model_dump_json())

    def set_state(self, state: RunState, reason: str | None = None) -> None:
        self.script("set_state", state=state, reason=None if reason is None else redact(reason))

    def arrive(self) -> None:
        """Record that a command has taken up the run. If nobody was working on it, earlier events become old."""
        self.script("arrive")

    def leave(self) -> None:
        """Record that a command which was to see the run through has been stopped."""
        self.script("leave")

    def lift_quarantines(self) -> None:
        self.ledger.command("DEL", self.key("quarantine"), self.key("suspects"))

    def note_retry(self, shards: int) -> None:
        self.ledger.command("HSET", self.key("meta"), "retried", shards)

    def clear_histories(self) -> None:
        self.ledger.command("UNLINK", self.key("history"), self.key("losses"), self.key("suspects"))

    # Steps and cards

    def mark(self) -> str:
        """Return a text that differs whenever the run's outputs or its state may have."""
        return str(self.script("mark"))

    def followed(self) -> Followed:
        return Followed(**self.script("followed"))

    def leased(self) -> set[str]:
        return set(self.ledger.command("HKEYS", self.key("leases")))

    def note_followed(self, mark: str, rest: float) -> None:
        """Record the source's mark as the step's list now has it. The next pass waits `rest` seconds."""
        self.script("followed", mark=mark, rest_ms=round(rest * 1000))

    def note_lent(self, host: str, seats: int, most: int, life: float) -> None:
        """Record how many seats a host gives the run, and how many it could, for the next `life` seconds."""
        self.script("lend", host=host, seats=seats, most=most, life_ms=round(life * 1000))

    # A pool

    def set_ticket(self, ticket: Ticket | None) -> None:
        self.script("set_ticket", ticket=ticket and ticket.model_dump_json())

    def note_hindrance(self, host: str, hindrance: Hindrance | None, life: float) -> None:
        """Record why a host does not serve the run, for the next `life` seconds."""
        text = hindrance and redact(hindrance.text)[:2000]
        kind = hindrance and hindrance.kind
        self.script("hinder", host=host, kind=kind, text=text, life_ms=round(life * 1000))

    # Reconcile

    def outlook(self) -> Outlook:
        return Outlook(**self.script("outlook"))

    def request_reconcile(self) -> None:
        self.script("request_reconcile")

    def open(
        self,
        name: str,
        output: str,
        stale_after: float,
        step: StepPlace | None = None,
        *,
        brand_new: bool,
        broker: str = "RabbitMQ",
        ticket: Ticket | None = None,
    ) -> list[str]:
        """Start a reconcile. Returns the parked shards that a quarantine has refunded."""
        meta = {"name": name, "output": output, "stale_ms": round(stale_after * 1000), "broker": broker}
        if step:
            meta["step"] = step.model_dump_json()
        if ticket:
            meta["ticket"] = ticket.model_dump_json()
        return list(self.script("open", meta=meta, brand_new=brand_new)["refunded"])

    def register(self, shards: Sequence[ShardSpec]) -> str:
        """Make shards known; answers with one `Mark` for each."""
        generations = [shard.generation for shard in shards]
        return str(self.script("register", shards=[shard.id for shard in shards], generations=generations))

    def mark_queued(self, shards: Sequence[str]) -> None:
        for start in range(0, len(shards), BATCH):
            self.script("mark_queued", shards=shards[start : start + BATCH])

    def distrust_queued(self) -> None:
        self.ledger.command("UNLINK", self.key("queued"))

    def mark_failed(self, failure: Failure) -> None:
        self.script("mark_failed", shard=failure.shard, failure=failure.model_dump_json())

    def forget(self, shards: Sequence[str]) -> None:
        for start in range(0, len(shards), BATCH):
            self.script("forget", shards=shards[start : start + BATCH])

    def finish(
        self, batch: Sequence[Finished], consumer: str | None = None, instance: str | None = None
    ) -> bool:
        """Record outputs that are durably in the store. True if a reconcile is now due."""
        due = self.script(
            "finish",
            consumer=consumer,
            instance=instance,
            shards=[item.shard for item in batch],
            generations=[item.generation for item in batch],
            counts=[_counts_json(item.counts) for item in batch],
            seconds=[item.seconds or 0 for item in batch],
            buckets=[_duration_bucket(item.seconds) for item in batch],
            sizes=[item.input_bytes for item in batch],
            slowest=SLOWEST_KEPT,
            logs={item.shard: item.log for item in batch if item.log},
        )
        return bool(due)

    def close(
        self,
        token: str,
        *,
        state: RunState,
        reason: str | None,
        total: int,
        held: int,
        counts: Mapping[str, float] | None,
        rest: float,
        allowed: int | None = None,
        allowed_rows: int | None = None,
        is_open: bool = False,
    ) -> Literal["closed", "again", "lost"]:
        """End a reconcile; the next unforced one waits `rest` seconds.

        Past `allowed` failed shards, or `allowed_rows` failed rows, no shard starts. While the list `is_open`,
        running out of shards is no end.
        """
        exact = None if counts is None else {name: repr(amount) for name, amount in counts.items()}
        outcome: Literal["closed", "again", "lost"] = self.script(
            "close", token=token, state=state, reason=reason, total=total, held=held, counts=exact,
            rest_ms=round(rest * 1000), allowed=allowed, allowed_rows=allowed_rows, is_open=is_open,
        )  # fmt: skip
        return outcome

    # Stale consumers

    def roll_call(self) -> RollCall:
        answer = self.script("silent")
        silent = [
            Silent(
                ConsumerStatus.model_validate_json(row["record"]),
                row["overdue"],
                Order(*json.loads(row["order"])) if "order" in row else None,
                json.loads(row.get("restarts", "[]")),
            )
            for row in answer["silent"]
        ]
        return RollCall(
            now=answer["now"] / 1000,
            silent=silent,
            consumers=answer["consumers"],
            state=answer.get("state"),
            output=answer.get("output"),
            stale_after=answer.get("stale_ms", 30_000) / 1000,
        )

    def order(
        self,
        consumer: ConsumerStatus,
        order: Order,
        message: str | None,
        restarts: Sequence[float] | None = None,
    ) -> bool:
        """Free a stale consumer's shards and record the next step. False if it has come back or gone."""
        given = self.script(
            "order",
            consumer=consumer.id,
            slot=consumer.slot,
            order=json.dumps(order),
            kind="stale",
            message=message,
            restarts=None if restarts is None else json.dumps(restarts),
        )
        return bool(given)

    def restart_orders(self, consumers: Iterable[str]) -> list[str]:
        """Those of `consumers` that the monitor wants restarted."""
        ids = list(consumers)
        orders = self.ledger.command("HMGET", self.key("orders"), *ids) if ids else []
        return [
            consumer
            for consumer, order in zip(ids, orders, strict=True)
            if order and Order(*json.loads(order)).step in ("supervisor", "provider")
        ]

    def retire(self, consumer: str, restart: str | None = None, *, blameless: bool = False) -> None:
        """Forget a consumer whose process has gone. `restart` says why it is being replaced."""
        self.script("retire", consumer=consumer, restart=restart, blameless=blameless)
