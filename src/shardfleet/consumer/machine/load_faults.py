"""Why a handler did not load, and whether that may pass. Engines fail in child processes, so it goes by text."""

import re
from enum import Enum, auto

from shardfleet.handler.wire import LoadFailed
from shardfleet.host.gpu.faults import gpu_fault_in_text
from shardfleet.spec.errors import HostError, ShardfleetError, UnreachableError, UsageError
from shardfleet.spec.failure import Fault
from shardfleet.spec.run import Run

_TRIES_WHEN_KILLED = 4
_LAST_LINES = 60
_SEE_DOCTOR = "This machine's GPU or driver is at fault; see `shardfleet doctor`."
_PASSING = re.compile(
    r"too many requests|rate.?limit(ed|error| exceeded)|service unavailable|bad gateway|gateway time.?out"
    r"|internal server error|(http|status|error)[ _:=]*(error|code|status)?[ :=]*(408|429|50[0234])\b"
    r"|\b(429|50[0234]) (client|server) error|\(slowdown\)|temporary failure in name resolution"
    r"|connection ?(reset|refused|aborted|error)|connect(error|timeout)|read ?timeout|read timed out"
    r"|(connection|operation) timed out|timeouterror|urlopen error timed out|remotedisconnected|incompleteread",
    re.IGNORECASE,
)
_NO_ROOM = re.compile(
    r"(not enough|insufficient|less than).{0,60}(memory|vram)|free (gpu )?memory", re.IGNORECASE
)


class LoadTrouble(Enum):
    MEMORY = auto()
    NETWORK = auto()
    KILLED = auto()
    HOST = auto()
    RECIPE = auto()


def load_trouble(failure: LoadFailed, *, killed: bool, card_shared: bool) -> LoadTrouble:
    if failure.refused:
        return LoadTrouble.HOST if failure.is_hosts_fault else LoadTrouble.RECIPE
    error, log = _without_source(failure.cause), _without_source(failure.log)
    # An error that is plainly the code's own outweighs whatever was logged on the way to it.
    is_bug = re.search(
        r"^(Name|Type|Key|Attribute|Syntax|Import|ModuleNotFound)Error\b.*\Z", error, re.MULTILINE
    )
    text = error if is_bug else f"{log}\n{error}"
    killed = killed or error.startswith("The sidecar was killed")
    if gpu_fault_in_text(error if killed or _explains_itself(error) else text) == "host":
        return LoadTrouble.HOST
    if gpu_fault_in_text(text) == "oom" or (card_shared and _NO_ROOM.search(text)):
        return LoadTrouble.MEMORY
    if killed:
        return LoadTrouble.KILLED
    return LoadTrouble.NETWORK if _PASSING.search(text) and not is_bug else LoadTrouble.RECIPE


def _without_source(text: str) -> str:
    """Indented lines quote source code, which proves nothing."""
    return "\n".join([line for line in text.splitlines() if not line.startswith(" ")][-_LAST_LINES:])


def unfitness_in(fault: Fault, *, has_succeeded: bool) -> ShardfleetError | None:
    """The error to stop with, if a failed call shows that no shard would work here."""
    if fault.cause == "cpu_build":
        return UsageError(fault.error)
    if fault.cause == "host":
        return HostError(fault.error)
    if fault.cause != "gpu_error" or has_succeeded:
        return None
    said = _without_source(f"{fault.log}\n{fault.error}")
    may_be_a_fork = "initialization error" in said
    if gpu_fault_in_text(said) == "host" and not may_be_a_fork:
        return HostError(f"{fault.log[-2000:]}\n{fault.error}".strip(), _SEE_DOCTOR)
    return None


def _explains_itself(error: str) -> bool:
    """vLLM's engine fails in a child process, and its exception only points at the log."""
    return "Traceback" in error and "See root cause above" not in error


def worth_another_load(
    run: Run, trouble: LoadTrouble, failures: int, waited: float, card_shared: bool
) -> bool:
    match trouble:
        case LoadTrouble.MEMORY:  # on an empty card, once more: the neighbour may have just left
            return waited < run.oom_patience if card_shared else failures < 2
        case LoadTrouble.NETWORK:
            return waited < run.outage_patience
    return trouble is LoadTrouble.KILLED and failures < _TRIES_WHEN_KILLED


def ends_as(trouble: LoadTrouble, failure: LoadFailed) -> ShardfleetError:
    explains_itself = failure.refused or _explains_itself(failure.cause)
    cause = failure.cause if explains_itself else f"{failure.cause}\n{failure.log[-4000:]}".rstrip()
    if trouble is LoadTrouble.HOST:
        fix = failure.fix if failure.refused else _SEE_DOCTOR
        if "initialization" in cause:
            fix += " A fork after CUDA has started fails in the same words: start processes with `spawn`."
        return HostError(cause, fix)
    if trouble is LoadTrouble.NETWORK:
        return UnreachableError(cause, "Check the network, or raise `outage_patience`.")
    return UsageError(cause, failure.fix)
