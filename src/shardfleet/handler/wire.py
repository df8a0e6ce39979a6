"""What a consumer and its handler process say to each other. Each message about a shard names its call."""

import pickle
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

from shardfleet.spec.code import Code
from shardfleet.spec.errors import Cause
from shardfleet.spec.receipt import CallReport
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.usercode.setup import HandlerSetup

CHUNK = 256 * 1024
SEALED = ".sealed"  # ends the name of a finished output that had to be moved out of reach
_LENGTH = struct.Struct("!I")


class CallRequest(NamedTuple):
    call: int
    id: str
    inputs: Sequence[str]
    output: str
    scratch: str
    fields: Mapping[str, Any]
    attempt: int
    oom_count: int
    checkpoint: str | None
    counts: Mapping[str, float]  # those that came with the checkpoint
    shard: ShardSpec | None = None  # for the row pipeline, which reads its inputs itself


class Start(NamedTuple):
    """Run these one after another. Once one fails, or `deadline` has passed, the rest are left."""

    requests: Sequence[CallRequest]
    deadline: float


TRACED = "The call waits at:"


class Trace(NamedTuple):
    """Print where an async call waits, which no thread's stack shows."""

    call: int


class Cancel(NamedTuple):
    call: int


class Used(NamedTuple):
    """More of the code. It comes before the result of any call that depends on it."""

    code: Code


class Loaded(NamedTuple):
    cancellable: bool
    answers_trace: bool = False
    seconds: float | None = None  # to import the user's code and build the handler


class LoadFailed(NamedTuple):
    cause: str
    fix: str
    refused: bool  # by our own checks, so there is no error of the handler's to interpret
    log: str = ""
    is_hosts_fault: bool = False  # of a refusal


class Done(NamedTuple):
    call: int
    seconds: float
    counts: dict[str, float]
    log: str = ""
    report: CallReport | None = None
    sealed: bool = False


class Raised(NamedTuple):
    call: int
    cause: Cause
    error: str
    log: str = ""


class Skipped(NamedTuple):
    """This call and those behind it did not start, because the deadline had passed."""

    call: int


class MadeWay(NamedTuple):
    """The call goes on, and no longer takes up a slot."""

    call: int


class Spent(NamedTuple):
    """Seconds of an average slot, by activity, from a process that keeps that account itself."""

    seconds: dict[str, float]


class Progressed(NamedTuple):
    call: int
    fraction: float | None


class Counted(NamedTuple):
    call: int
    counts: dict[str, float]


class Printed(NamedTuple):
    call: int
    text: str


class SaveCheckpoint(NamedTuple):
    call: int
    path: str
    counts: dict[str, float]
    reply_to: bytes  # a datagram socket, so that any thread or forked child can wait for its own answer


class SidecarDied(NamedTuple):
    reason: str


class Paused(NamedTuple):
    """A server of inputs has asked for a wait."""

    reason: str
    seconds: float


Order = HandlerSetup | Start | Trace | Cancel
Report = (
    Loaded | LoadFailed | Done | Raised | Skipped | Progressed | Counted | Printed | SaveCheckpoint | SidecarDied
    | MadeWay | Spent | Paused
)  # fmt: skip


Message = Order | Report | Used  # the last is for the consumer's I/O, and not for its state machine
_KINDS = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def encode(message: Message) -> bytes:
    """Messages are pickled as plain tuples, which take a tenth of the time that classes do."""
    fields: Sequence[Any] = message
    if type(message) is Start:
        fields = ([tuple(request) for request in message.requests], message.deadline)
    data = pickle.dumps((_NUMBERS[type(message)], *fields))
    return _LENGTH.pack(len(data)) + data


def decode(received: bytearray) -> list[Any]:
    """Take the whole messages off the front of `received`."""
    messages = []
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            break
        number, *fields = pickle.loads(received[_LENGTH.size : end])
        if _KINDS[number] is Start:
            fields[0] = [CallRequest._make(request) for request in fields[0]]
        messages.append(_KINDS[number]._make(fields))
        del received[:end]
    return messages
