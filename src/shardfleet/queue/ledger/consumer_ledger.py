"""One run's ledger, as a consumer uses it."""

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardfleet.queue.ledger.evidence import Peer, ProgressTally, Scene
from shardfleet.queue.ledger.raw_status import samples_from
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.errors import Cause
from shardfleet.spec.failure import Failure, History
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import ConsumerStatus, RunState
from shardfleet.spec.timeline import MOST_LANES, Lane, Point

Verdict = Literal["granted", "held", "unwanted", "unknown", "wait"]
STRAGGLER_FLOOR = 3.0


class Grants(NamedTuple):
    verdicts: Sequence[Verdict]
    histories: Mapping[str, History]  # only for shards that have been started before
    losses: Mapping[str, int]


class Evidence(NamedTuple):
    scene: Scene
    suspects_done_elsewhere: int


class Straggler(NamedTuple):
    body: bytes
    elapsed: float
    progress: float


class SpareWork(NamedTuple):
    waiting: bytes | None
    stragglers: list[Straggler]
    samples: list[tuple[float, int]]


@dataclass
class Beat:
    record: ConsumerStatus
    token: int = 0  # the newest one used so far
    in_hand: Sequence[str] = ()  # shards whose leases must be left as they are
    running: Sequence[tuple[str, int, int]] = ()  # (shard, token, generation) to reassert
    waiting: Mapping[str, bytes] = field(default_factory=dict)  # messages that idle consumers may take
    passed_over: Sequence[str] = ()  # offers that it took, and is now too busy for
    stragglers: Sequence[tuple[str, bytes, float]] = ()  # (shard, message, seconds so far)
    claims: Sequence[str] = ()
    places: Sequence[str] = ()
    quarantine: str | None = None
    suspects: Sequence[str] | None = None
    spent: Mapping[str, float] = field(default_factory=dict)  # seconds per phase, since the consumer began
    log: str | None = None
    points: list[Point] | None = None


class Pulse(NamedTuple):
    state: RunState | None
    reconcile: bool
    revoked: Sequence[str]  # done, failed or redone elsewhere
    outranked: Sequence[str]  # leased to another live consumer
    quarantine: str | None


def _supervisor_of(slot: str) -> str:
    return slot.rpartition("/")[0]


class ConsumerLedger:
    def __init__(self, run: RunLedger, consumer: str) -> None:
        self.run = run
        self.consumer = consumer

    def beat(self, beat: Beat) -> Pulse:
        gpu = ", ".join(card.name or f"GPU {card.index}" for card in beat.record.gpus) or None
        lane = None
        if beat.points:
            lane = Lane.model_construct(consumer=self.consumer, gpu=gpu, points=beat.points).model_dump_json()
        answer = self.run.script(
            "beat",
            consumer=self.consumer,
            record=beat.record.model_dump_json(exclude_none=True),
            stale_ms=round(beat.record.stale_after * 1000),
            token=beat.token,
            in_hand=beat.in_hand,
            running=beat.running,
            waiting={shard: b64encode(body).decode() for shard, body in beat.waiting.items()},
            passed_over=beat.passed_over,
            stragglers=[
                (shard, b64encode(body).decode(), 1000 * age) for shard, body, age in beat.stragglers
            ],
            claims=beat.claims,
            places=beat.places,
            seat=beat.record.seat,
            quarantine=beat.quarantine,
            suspects=None if beat.suspects is None else json.dumps(beat.suspects),
            spent=beat.spent,
            log=beat.log,
            lane=lane,
            most_lanes=MOST_LANES,
        )
        return Pulse(
            state=answer.get("state"),
            reconcile=answer["reconcile"],
            revoked=list(answer["revoked"]),
            outranked=list(answer["outranked"]),
            quarantine=answer.get("quarantine"),
        )

    def claim(
        self, groups: Sequence[Sequence[tuple[str, str]]], count: int, *, prefer_healthy: bool
    ) -> list[str]:
        """Claim `count` names from one group of (name, place) options, or none."""
        arguments = {"groups": groups, "count": count, "prefer_healthy": prefer_healthy}
        return list(self.run.script("claim", consumer=self.consumer, **arguments))

    def suspects_of(self, seat: str) -> list[str]:
        return list(json.loads(self.run.ledger.command("HGET", self.run.key("suspects"), seat) or "[]"))

    def begin(self, shards: Sequence[ShardSpec], token: int, *, peek: bool = False) -> Grants:
        """Lease the shards that are free. With `peek`, only say what would happen."""
        answer = self.run.script(
            "begin",
            consumer=self.consumer,
            token=token,
            peek=peek,
            shards=[spec.id for spec in shards],
            generations=[spec.generation for spec in shards],
        )
        if "verdicts" not in answer:
            return Grants(["wait"] * len(shards), {}, {})
        histories = {
            shard: History.model_validate_json(row) for shard, row in dict(answer["histories"]).items()
        }
        return Grants(answer["verdicts"], histories, dict(answer["losses"]))

    def holds(self, shard: str, token: int) -> bool:
        lease: str | None = self.run.ledger.command("HGET", self.run.key("leases"), shard)
        return lease == f"{self.consumer} {token}"

    def release(
        self,
        shards: Sequence[str],
        token: int,
        *,
        history: History | None = None,
        cause: Cause | None = None,
        failure: Failure | None = None,
        log: str | None = None,
    ) -> bool:
        """End leases with no output. True if a reconcile is now due."""
        answer = self.run.script(
            "release",
            consumer=self.consumer,
            token=token,
            shards=shards,
            history=None if history is None else history.model_dump_json(),
            cause=cause,
            failure=None if failure is None else failure.model_dump_json(),
            log=log,
        )
        return bool(answer["reconcile"])

    def attempts_on(self, shards: Sequence[str]) -> list[float]:
        """Failed attempts on each shard; infinite for one that is parked."""
        histories = self.run.ledger.command("HMGET", self.run.key("history"), *shards)
        parked = self.run.ledger.command("HMGET", self.run.key("failed"), *shards)
        return [
            math.inf if failure else len(History.model_validate_json(history or "{}").charges)
            for history, failure in zip(histories, parked, strict=True)
        ]

    def pardon_losses(self, shard: str) -> None:
        """Forget how often the shard's host was lost, since a shard that saves checkpoints makes progress."""
        self.run.ledger.command("HDEL", self.run.key("losses"), shard)

    def evidence(self, seat: str, slot: str, suspects: Sequence[str]) -> Evidence:
        answer = self.run.script("scene", consumer=self.consumer, seat=seat, suspects=suspects)
        peers = [
            Peer(peer_seat, streak, done, failed, _supervisor_of(peer_slot))
            for peer_seat, streak, done, failed, peer_slot in answer["peers"]
        ]
        scene = Scene(
            now=answer["now"] / 1000,
            seat=seat,
            suspects=[shard for shard in suspects if shard not in answer["failed_elsewhere"]],
            peers=peers,
            host=_supervisor_of(slot),
            refunds={other: int(at) / 1000 for other, at in dict(answer["refunds"]).items()},
        )
        return Evidence(scene, answer["done_elsewhere"])

    def tally(self) -> ProgressTally:
        return ProgressTally(*self.run.script("tally"))

    def quarantine(self, seat: str, places: Sequence[str], suspects: Sequence[str], reason: str) -> None:
        self.run.script(
            "quarantine", consumer=self.consumer, seat=seat, places=places, suspects=suspects, reason=reason
        )

    def spare_work(self, reserve: float, *, backups: bool) -> SpareWork:
        answer = self.run.script(
            "spare_work", reserve_ms=round(reserve * 1000), backups=backups, floor_ms=STRAGGLER_FLOOR * 1000
        )
        return SpareWork(
            b64decode(answer["waiting"]) if "waiting" in answer else None,
            [Straggler(b64decode(offer), *rest) for offer, *rest in answer.get("stragglers", ())],
            samples_from(answer.get("samples", ())),
        )

    def claim_backup(self, shard: str) -> bool:
        return bool(self.run.script("claim_backup", consumer=self.consumer, shard=shard))
