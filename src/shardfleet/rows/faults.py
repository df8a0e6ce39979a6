"""A row that failed: what went wrong, and when that may be held against the row. The rulings are pure."""

import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shardfleet.host.gpu.faults import chain_of
from shardfleet.spec.errors import CallError, Cause
from shardfleet.spec.failure import summary_of
from shardfleet.tables.base import advice_on
from shardfleet.text.display import one_line, some_of
from shardfleet.text.redaction import redact
from shardfleet.text.units import plural
from shardfleet.usercode.tracebacks import cause_of, users_traceback

Stage = Literal["fetch", "prepare", "call"]
FaultDetail = Literal["text", "exception", "frames"]  # of what a row has raised
UNCONFIRMED_UNTIL_PROBE = 8
FAILURES_UNTIL_GIVING_UP = 32


@dataclass
class RowFault:
    error: str  # the traceback, where there is one
    cause: Cause = "permanent"
    stage: Stage | None = (
        None  # which may be what is broken, until it succeeds again; None if only the row can be
    )
    missing_key: str | None = None
    exception: BaseException | None = None
    row: str = ""
    at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.error = redact(self.error)  # before any of it is cut off, stored or printed

    @property
    def summary(self) -> str:
        return summary_of(self.error).removeprefix("shardfleet.spec.errors.")

    def raised(self, cause: Cause, text: str, fix: str = "") -> CallError:
        error = CallError(cause, text, fix)
        error.__cause__ = self.exception
        return error

    @property
    def in_full(self) -> str:
        rest = "" if self.error == self.summary else f"\n{self.error}"
        return f"{one_line(self.row)}: {self.summary}{rest}"


def fault_from(error: BaseException, stage: Stage, given: Any, keep: FaultDetail = "text") -> RowFault:
    """`given` is the row or the item that the code was given."""
    cause, text = cause_of(error), users_traceback(error)
    keep = "text" if cause == "oom" else keep
    if keep != "frames":
        _release_frames(error)
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    values = (
        [value for value in given.values() if isinstance(value, str)] if isinstance(given, dict) else [key]
    )
    missing = key if isinstance(key, str) and key not in values and key not in given else None
    return RowFault(
        text, cause, None if cause == "permanent" else stage, missing, None if keep == "text" else error
    )


def _release_frames(error: BaseException) -> None:
    """An exception holds the variables of every frame that it left, and they may be on the card."""
    for link in chain_of(error):
        traceback.clear_frames(link.__traceback__)
        if link.__suppress_context__:
            link.__context__ = None
        if isinstance(link, AttributeError):
            link.obj = None


def fails_any_row(fault: RowFault) -> bool:
    """The card, the disk or the run file would fail any row."""
    return fault.cause in ("gpu_error", "host", "cpu_build", "storage", "recipe")


def unconfirmed_among(faults: Sequence[RowFault], last_success: Mapping[Stage, float]) -> list[RowFault]:
    """Those whose stage has not since begun, and completed, other work."""
    return [fault for fault in faults if fault.stage and fault.at >= last_success[fault.stage]]


def wrong_column(faults: Sequence[RowFault], columns: Collection[str]) -> CallError | None:
    """For a process in which no row has passed."""
    key, names = faults[0].missing_key, list(columns)
    if key is None or key in names or any(fault.missing_key != key for fault in faults):
        return None
    return faults[0].raised(
        "recipe",
        f"The handler asks for `{one_line(key)}`, and the rows have {some_of(names, 30)}. {faults[0].in_full}",
        advice_on(key, names),
    )


def nothing_works(fault: RowFault, how: str) -> CallError:
    """No row is blamed, so the consumer judges the process, the host or the recipe."""
    is_outage = fault.stage == "fetch" and fault.cause == "input"
    cause: Cause = "storage" if is_outage else "oom" if fault.cause == "oom" else "exception"
    return fault.raised(cause, f"{how}, so no row is blamed. {fault.in_full}")


def too_many(faults: Sequence[RowFault], count: int, most: int | str) -> CallError:
    causes = {fault.cause for fault in faults}
    return faults[0].raised(
        "oom" if "oom" in causes else "permanent" if causes == {"permanent"} else "rows",
        f"{plural(count, 'row')} failed, and max_failed_rows is {most}. {faults[0].in_full}",
        "Mend that, or set `max_failed_rows` in [rows] to leave such rows out.",
    )
