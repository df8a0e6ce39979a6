"""All that the state machine can ask for, and the event that answers each."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardfleet.consumer.machine.attempt import Attempt, Call, Outcome
from shardfleet.consumer.machine.events import GpuClaim
from shardfleet.handler import wire
from shardfleet.queue.ledger.consumer_ledger import Beat
from shardfleet.queue.ledger.run_ledger import Finished
from shardfleet.spec.failure import Failure, Fault
from shardfleet.spec.shard_spec import ShardSpec


class Subscribe(NamedTuple):
    """Take up to `window` deliveries, besides any that are held now. Arrived."""

    window: int


class LookForWork(NamedTuple):
    """Found."""

    backups: bool
    in_hand: Collection[str]


class Fetch(NamedTuple):
    """Fetched."""

    attempts: Sequence[Attempt]
    seat: str
    suspects: Sequence[str]


class Begin(NamedTuple):
    """Leased."""

    attempts: Sequence[Attempt]
    token: int
    process: int
    staging: Path
    seat: str
    suspects: Sequence[str]


class Send(NamedTuple):
    """To the handler process. Heard."""

    order: wire.Order


class KeepCheckpoint(NamedTuple):
    """CheckpointKept."""

    request: wire.SaveCheckpoint
    shard: ShardSpec | None
    token: int
    process: int
    code_hash: str
    holder: bool  # as of the last heartbeat
    ask_ledger: bool


class DumpStack(NamedTuple):
    """Overdue, if it is about a call. Otherwise the stack is only logged."""

    call: int | None = None
    fault: Fault | None = None


class Diagnose(NamedTuple):
    """Diagnosed."""

    attempt: Attempt
    fault: Fault
    token: int
    request: wire.CallRequest | None
    seat: GpuClaim
    suspects: Sequence[str]


class Commit(NamedTuple):
    """Stored."""

    calls: Sequence[tuple[Attempt, Call]]
    gpu: str | None
    gpu_model: str | None


class Settlement(NamedTuple):
    """What an outcome comes to. The ledger is told first, then the broker gets any successor, and the ack is last."""

    attempt: Attempt
    outcome: Outcome
    finished: Finished | None = None  # its output is in the store, which ends the lease
    failure: Failure | None = None  # parks the shard
    retry_in: float | None = None  # a successor, on the work queue
    dead_letter: str | None = None  # a successor, with this reason
    give_back: bool = False  # in place of an ack


class Settle(NamedTuple):
    """Settled."""

    settlements: Sequence[Settlement]


class Discard(NamedTuple):
    """Remove files that nothing needs any more."""

    request: wire.CallRequest | None = None
    folder: str | None = None


class Load(NamedTuple):
    """Heard, or Died."""

    process: int
    variables: Mapping[str, str | None]


class Unload(NamedTuple):
    """Unloaded. With `patience`, the handler is closed first."""

    patience: float


class SendBeat(NamedTuple):
    """Pulsed."""

    beat: Beat


class ClaimSeat(NamedTuple):
    """Seat."""


class Inspect(NamedTuple):
    """Inspected."""

    room_needed: int


class Review(NamedTuple):
    """Is the seat at fault, or the recipe? Reviewed."""

    seat: GpuClaim
    suspects: Sequence[str]
    tried: Mapping[str, int] | None  # the attempts that have failed here; None once anything has succeeded
    last: tuple[str, Fault]


class Say(NamedTuple):
    """Log it. With a `kind`, it is one of the run's events too."""

    text: str
    kind: str | None = None


class Exit(NamedTuple):
    error: BaseException | None


Instruction = (
    Subscribe | LookForWork | Fetch | Begin | Send | KeepCheckpoint | DumpStack | Diagnose | Commit | Settle
    | Discard | Load | Unload | SendBeat | ClaimSeat | Inspect | Review | Say | Exit
)  # fmt: skip
