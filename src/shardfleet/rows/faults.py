"""A row that failed: what went wrong, and whether the row or the pipeline is to blame."""

import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shardfleet.host.gpu.faults import chain_of
from shardfleet.spec.blame_rule import is_confirmed
from shardfleet.spec.errors import CallError, Cause, QuotaError, RetryLater
from shardfleet.spec.failure import summary_of
from shardfleet.tables.base import advice_on
from shardfleet.text.display import one_line, some_of
from shardfleet.text.redaction import redact
from shardfleet.text.units import plural
from shardfleet.usercode.tracebacks import cause_of, users_traceback

Stage = Literal["fetch", "prepare", "call"]
FaultDetail = Literal["text", "exception", "frames"]  # how much is kept of what a row has raised
UNCONFIRMED_UNTIL_PROBE = 8
FAILURES_UNTIL_GIVING_UP = 32


@dataclass
class RowFault:
    error: str  # the traceback, where there is one
    cause: Cause = "permanent"
    # The stage that may be broken, until it succeeds again. None if only the row can be at fault.
    stage: Stage | None = None
    missing_key: str | None = None
    exception: BaseException | None = None
    row: str = ""
    has_failed_before: bool = False  # in an earlier run, so it needs no proof that it is to blame
    is_a_wait: bool = False  # the handler returned RetryLater for it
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


def fault_from(error: BaseException, stage: Stage, given: Any, detail: FaultDetail = "text") -> RowFault:
    """Describe an exception that a stage raised. `given` is the row or the item that it was working on."""
    cause = cause_of(error)
    text = users_traceback(error)
    if cause == "oom":
        detail = "text"
    if detail != "frames":
        _release_frames(error)
    return RowFault(
        text,
        cause,
        stage=None if cause == "permanent" else stage,
        missing_key=_missing_column(error, given),
        exception=None if detail == "text" else error,
        is_a_wait=isinstance(error, RetryLater),
    )


def _missing_column(error: BaseException, given: Any) -> str | None:
    """Return the key of a KeyError that looks like a request for a column which the row lacks."""
    if not (isinstance(error, KeyError) and error.args and isinstance(given, dict)):
        return None
    key = error.args[0]
    if not isinstance(key, str) or key in given:
        return None
    # If the key is one of the row's values, the code was looking that up somewhere else.
    texts = [value for value in given.values() if isinstance(value, str)]
    return None if key in texts else key


def _release_frames(error: BaseException) -> None:
    """Clear the variables that an exception's frames hold, since they may take up memory on the card."""
    for link in chain_of(error):
        traceback.clear_frames(link.__traceback__)
        if link.__suppress_context__:
            link.__context__ = None
        if isinstance(link, AttributeError):
            link.obj = None


def fails_any_row(fault: RowFault) -> bool:
    """Whether the fault lies with the card, the disk or the run file, and so would fail any row."""
    return fault.cause in ("gpu_error", "host", "cpu_build", "storage", "recipe", "handed_back", "quota")


def unconfirmed_among(faults: Sequence[RowFault], last_success: Mapping[Stage, float]) -> list[RowFault]:
    """Return the faults whose stage has not since begun, and completed, other work."""
    return [
        fault
        for fault in faults
        if fault.stage
        and not fault.has_failed_before
        and not is_confirmed(fault.at, last_success[fault.stage])
    ]


def wrong_column(faults: Sequence[RowFault], columns: Collection[str]) -> CallError | None:
    """Return an error for the run file, if every row failed for want of the same column."""
    key = faults[0].missing_key
    names = list(columns)
    if key is None or key in names or any(fault.missing_key != key for fault in faults):
        return None
    return faults[0].raised(
        "recipe",
        f"The handler asks for `{one_line(key)}`, and the rows have {some_of(names, 30)}. {faults[0].in_full}",
        advice_on(key, names),
    )


def nothing_works(fault: RowFault, how: str, max_failed_rows: int | str) -> CallError:
    """Return an error that blames no row, so that the consumer looks at the process, the host or the recipe."""
    cause: Cause = "exception"
    if fault.stage == "fetch" and fault.cause == "input":
        cause = "storage"
    elif fault.cause == "oom":
        cause = "oom"
    why_not_left_out = f"{how}, so this one is not left out as a bad row." if max_failed_rows else ""
    return fault.raised(cause, fault.in_full, why_not_left_out)


def too_many(faults: Sequence[RowFault], count: int, most: int | str) -> CallError:
    causes = {fault.cause for fault in faults}
    cause: Cause = "rows"
    if "oom" in causes:
        cause = "oom"
    elif causes == {"permanent"}:
        cause = "permanent"
    return faults[0].raised(
        cause,
        f"{plural(count, 'row')} failed, and max_failed_rows is {most}. {faults[0].in_full}",
        "Mend that, or set `max_failed_rows` in [rows] to leave such rows out.",
    )


def most_fail(fault: RowFault, failed: int, finished: int) -> QuotaError:
    return QuotaError(
        f"{failed:,} of {finished:,} rows have failed, so no more are paid for. {fault.in_full}",
        "Mend that, or set `max_failed_rows` in [rows] to leave such rows out.",
    )
