"""One shard's stay in a consumer: its phases, what it gathers on the way, and how it can end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Literal, NamedTuple

from shardfleet.consumer.machine.blame import Ruling
from shardfleet.handler.wire import CallRequest
from shardfleet.queue.base import Delivery
from shardfleet.spec.failure import Fault, History
from shardfleet.spec.receipt import CallReport, Counts
from shardfleet.spec.shard_spec import ShardSpec, Source
from shardfleet.storage.base import Entry


class Phase(IntEnum):
    WAITING = auto()
    FETCHING = auto()
    READY = auto()
    LEASING = auto()
    RUNNING = auto()
    JUDGING = auto()
    COMMITTING = auto()
    SETTLING = auto()


WAITING, FETCHING, READY, LEASING, RUNNING, JUDGING, COMMITTING, SETTLING = Phase

# Besides these, every phase may lead to SETTLING, which leads nowhere.
MOVES: dict[Phase, tuple[Phase, ...]] = {
    WAITING: (FETCHING,),
    FETCHING: (READY,),
    READY: (LEASING,),
    LEASING: (RUNNING, READY, JUDGING),
    RUNNING: (COMMITTING, JUDGING, READY),
    JUDGING: (READY,),
    COMMITTING: (),
}


class Care(IntEnum):
    """What a shard needs of the process, so that whatever happens is known to be its own doing."""

    NONE = auto()
    ALONE = auto()
    AFRESH = auto()  # alone, and as the first call of a new process


class Committed(NamedTuple):
    call: "Call"


class AlreadyDone(NamedTuple):
    found: bool  # its output is in the store; otherwise the run no longer wants this message


class Deferred(NamedTuple):
    retry_in: float


class HandedBack(NamedTuple):
    """Nobody is charged. With no fault, it goes back as it came."""

    fault: Fault | None = None
    history: History | None = None
    retry_in: float = 0


class Failed(NamedTuple):
    fault: Fault
    history: History
    attempts: int
    retry_in: float | None  # None parks the shard


class Rejected(NamedTuple):
    reason: str


Outcome = Committed | AlreadyDone | Deferred | HandedBack | Failed | Rejected


class Inputs(NamedTuple):
    paths: Sequence[str] = ()
    copied: bool = False
    checkpointed: bool = False
    fault: Fault | None = None  # they cannot be had here
    seen: Sequence[tuple[Source, Entry | None]] = ()  # as they were when they were fetched
    hash: str | None = None  # for the receipt. A row handler's process reads and hashes its inputs itself


class Lease(NamedTuple):
    token: int
    number: int  # of the attempt: one more than the charges
    history: History
    losses: int = 0
    elsewhere: bool = False  # it has failed on another seat
    tried: bool = False  # so it may have a checkpoint


@dataclass(slots=True)
class Call:
    """A shard in a handler process. An attempt that is run again gets a new one."""

    request: CallRequest
    process: int
    code_hash: str
    started: float | None = None  # None while it waits its turn in a batch
    fresh: bool = False  # the process has run nothing before it, nor beside it
    crowded: bool = False
    made_way: bool = False
    progress: float | None = None
    progressed_at: float | None = None
    counts: Counts | None = None
    checkpointed: bool = False
    saving: int = 0  # checkpoints on their way
    revoked: bool = False
    overdue: bool = False
    seconds: float = 0
    log: str = ""
    report: CallReport | None = None
    output: str = ""  # where the finished file is


@dataclass(slots=True)
class Case:
    """A failure that awaits its diagnosis, and then its proof."""

    fault: Fault
    process: int | None  # None if the handler was never called
    asked: bool = False
    ruling: Ruling | None = None
    kind: str = ""
    made_room: bool = False


@dataclass(slots=True, eq=False)
class Attempt:
    """Only the state machine writes to one. An edge may read those that it has been handed."""

    shard: ShardSpec
    body: bytes
    delivery: Delivery | None  # None when it came from the ledger; its message is then someone else's
    folder: str  # for its downloads and its checkpoint
    source: Literal["queue", "spare", "backup", "probe"] = "queue"
    phase: Phase = WAITING
    since: float = 0
    offered: float = -math.inf
    care: Care = Care.NONE
    inputs: Inputs = Inputs()  # noqa: RUF009
    lease: Lease | None = None
    outranked: bool = False  # another live consumer holds the lease
    call: Call | None = None
    case: Case | None = None
