"""The errors that users meet, each tied to an exit status."""

from collections.abc import Callable
from enum import IntEnum
from typing import Literal

# Why a shard's attempt ended without an output.
Cause = Literal[
    "exception", "permanent", "check", "no_output", "crash", "timeout", "stall", "input",
    "oom", "gpu_error", "gpu_lost", "storage", "lost", "handed_back", "terminated", "sidecar",
    "recipe", "rows", "unclosed", "host", "cpu_build", "quota",
]  # fmt: skip


BLOCKS_THE_RUN = ("recipe", "quota")


class ExitStatus(IntEnum):
    OK = 0
    UNEXPECTED = 1
    USAGE = 2
    UNREACHABLE = 3
    FAILED = 4
    STOPPED = 5
    HOST = 6
    INTERRUPTED = 130


class PermanentError(Exception):
    """Raise this in a handler to fail the shard with no retry."""


class RetryLater(Exception):
    """Raise this in a handler's call when a service asks for a wait. It is no failure, and the calls slow down."""

    def __init__(self, seconds: float | None = None) -> None:
        self.seconds = None if seconds is None else max(float(seconds), 0)
        super().__init__(self.seconds)


class ShardfleetError(Exception):
    """An expected error. Its text names the cause and the fix, and is shown with no traceback."""

    exit_status: int = ExitStatus.UNEXPECTED

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}\n{fix}" if fix else cause)
        self.cause = cause
        self.fix = fix

    def reword(self, put: Callable[[str], str]) -> None:
        """Change the fix and the cause's first line. Later lines may be the user's own traceback."""
        first_line, newline, rest = self.cause.partition("\n")
        ShardfleetError.__init__(self, put(first_line) + newline + rest, put(self.fix))


class UsageError(ShardfleetError, ValueError):
    """A bad flag, run file, input or handler."""

    exit_status = ExitStatus.USAGE


class UnreachableError(ShardfleetError):
    """A server or store did not answer. Trying again later may work."""

    exit_status = ExitStatus.UNREACHABLE


class StoreError(UnreachableError):
    """An input or output location cannot be read or written just now."""


class NeedsUserError(StoreError):
    """The store answered, with a fault that waiting will not mend."""


class DeadUrlError(NeedsUserError):
    """The fault is this URL's own, whatever becomes of others."""


class BrokerError(UnreachableError):
    """The queue is away, or is not accepting messages."""


class LedgerError(UnreachableError):
    """Redis is away."""


class LedgerScriptError(ShardfleetError, ValueError):
    """Redis answered, with an error that waiting will not mend."""


class RefusedError(ShardfleetError):
    """A server answered, and rejected our password or certificate. Waiting will not help."""

    exit_status = ExitStatus.UNREACHABLE


class StoppedError(ShardfleetError):
    """The run cannot go on until someone acts."""

    exit_status = ExitStatus.STOPPED


class HostError(StoppedError):
    """This machine cannot do the work. Another may."""

    exit_status = ExitStatus.HOST


class DriverError(HostError):
    """This machine has a GPU driver, and it does not work."""

    def __init__(self, cause: str, fix: str = "Reboot the machine.") -> None:
        super().__init__(cause, f"{fix} To use the CPU instead, set `gpus = 0` in [requires].")


class CallError(ShardfleetError):
    """A failed call, in our own words."""

    exit_status = ExitStatus.FAILED

    def __init__(self, kind: Cause, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.kind: Cause = kind


class QuotaError(CallError):
    """No more calls may be made until someone acts: a cap is reached, or the server will take none."""

    exit_status = ExitStatus.STOPPED

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__("quota", cause, fix)


def newer_format(what: str, found: object, known: int) -> UsageError:
    return UsageError(
        f"{what} has format version {found}, and this shardfleet reads up to version {known}.",
        "Upgrade shardfleet on this machine.",
    )
