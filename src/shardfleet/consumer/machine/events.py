"""All that the state machine can be told."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardfleet.consumer.machine.attempt import Attempt, Inputs, Lease, Outcome
from shardfleet.handler.wire import CallRequest, Paused, Report
from shardfleet.queue.ledger.consumer_ledger import Pulse
from shardfleet.queue.ledger.evidence import Scene
from shardfleet.spec.errors import Cause, LedgerError, ShardfleetError
from shardfleet.spec.failure import Fault
from shardfleet.spec.gpu import Gpu

# A shard's way


class Arrived(NamedTuple):
    attempts: Sequence[Attempt]
    invalid: Sequence[tuple[Attempt, str]] = ()


class Found(NamedTuple):
    """Work that came from the ledger, if there was any."""

    attempt: Attempt | None


class Fetched(NamedTuple):
    results: Sequence[tuple[Attempt, Inputs | Outcome]]


class Leased(NamedTuple):
    """Each gets a task or an outcome; or neither, while the ledger grants nothing."""

    results: Sequence[tuple[Attempt, Lease | None, CallRequest | Outcome | None]]
    process: int
    code_hash: str  # the version of the code that it has


class Heard(NamedTuple):
    process: int
    reports: Sequence[Report]
    memory: int | None = None


class CheckpointKept(NamedTuple):
    call: int


class Overdue(NamedTuple):
    """The fault of a call that has run too long, now with its stack."""

    call: int
    fault: Fault


class Diagnosed(NamedTuple):
    attempt: Attempt
    cause: Cause
    scene: Scene | None  # None if the lease is someone else's
    cards: Sequence[Gpu] = ()


class Stored(NamedTuple):
    results: Sequence[tuple[Attempt, Outcome]]
    largest: int = 0


class Settled(NamedTuple):
    attempts: Sequence[Attempt]


# The handler process


class Outdated(NamedTuple):
    """Its code is not the published code, and a new process may do better."""

    process: int


class Signalled(NamedTuple):
    """It has had a SIGTERM of its own."""

    process: int


class Died(NamedTuple):
    process: int
    code: int | None
    log: str = ""


class Unloaded(NamedTuple):
    cards: Sequence[Gpu] = ()  # read once it had gone


# The surroundings


class Tick(NamedTuple):
    heard_until: float  # whatever the handler process sent before then has been passed on
    cards: Sequence[Gpu] = ()
    holding: int = 0
    broker_trouble: ShardfleetError | None = None


class Pulsed(NamedTuple):
    pulse: Pulse | LedgerError
    token: int = 0  # later leases are news to it
    quarantine: str | None = None  # as the beat stated it
    seated: bool = False


class GpuClaim(NamedTuple):
    """The GPUs that a consumer has claimed, or its slot on a host with none. Blame sticks to seats."""

    name: str
    claims: Sequence[str]
    places: Sequence[str]  # GPU UUIDs, or "host/slot"
    variables: Mapping[str, str | None]
    suspects: Sequence[str]  # left by its previous consumer


class Inspected(NamedTuple):
    staging: Path | None  # where outputs are built; None while the disks are not fit
    disk_free: int | None = None
    error: ShardfleetError | None = None


class Reviewed(NamedTuple):
    quarantine: str | None = None
    probe: Attempt | None = None


class Obstacle(NamedTuple):
    """A reason to take no new shard has come or gone. If it outlasts `patience`, its error ends the consumer."""

    who: str
    error: ShardfleetError | None
    patience: float = 0


class RunChanged(NamedTuple):
    """Worth a heartbeat, to hear how."""


class Stop(NamedTuple):
    grace: float
    at_a_checkpoint: bool = False  # a shard that saves one is handed back there and then


class Broke(NamedTuple):
    error: BaseException


Event = (
    Arrived | Found | Fetched | Leased | Heard | CheckpointKept | Overdue | Diagnosed | Stored | Settled
    | Outdated | Signalled | Died | Unloaded
    | Tick | Pulsed | GpuClaim | Inspected | Reviewed | Obstacle | Paused | RunChanged | Stop | Broke
)  # fmt: skip
