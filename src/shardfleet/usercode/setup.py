"""All that it takes to build a handler, in a form that can be sent to another process."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardfleet.spec.quota_keys import Quota
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.storage.layout import InputLayout
from shardfleet.usercode.project import CodePlaces, places_of

if TYPE_CHECKING:
    from shardfleet.queue.urls import ServerUrls
    from shardfleet.spec.run import Run


class RowSetup(NamedTuple):
    run: "Run"
    layout: InputLayout = InputLayout()
    cores: int = 1
    scratch: str | None = None
    first: ShardSpec | None = None  # to read while the model loads
    stands_alone: bool = False  # the shard is no part of a run in the output
    debug: bool = False  # a failed row's frames are kept for the debugger
    needs_model: bool = True  # if not, old results serve every row, and the handler is not even imported


class SidecarSetup(NamedTuple):
    command: Sequence[str]
    ready: str  # the path that says so
    longest_silence: float
    hidden_variables: Sequence[str]  # that were set for the handler's sake


class QuotaSetup(NamedTuple):
    quota: Quota = Quota()
    slots: int = 1  # calls that may be under way at once
    patience: float = math.inf  # for servers, the model's among them
    output: str = ""
    run_id: str = ""
    urls: "ServerUrls | None" = None  # None for a process that is no part of a run


def quota_setup_of(run: "Run") -> QuotaSetup:
    return QuotaSetup(run.quota_limits, run.concurrency, run.outage_patience, run.output_location)


class HandlerSetup(NamedTuple):
    """The first message: all that it takes to build the handler. The end of the stream asks for `close()`."""

    handler: str | None
    command: Sequence[str] | None
    arguments: Mapping[str, Any]
    base_dir: str
    checks: Mapping[str, tuple[float, float]]
    sidecar: SidecarSetup | None
    concurrency: int
    has_card: bool
    import_only: bool
    places: CodePlaces
    rows: RowSetup | None = None
    writes: str = "file"
    # To set or unset, if it was started before they were known.
    variables: Sequence[tuple[str, str | None]] = ()
    quota: QuotaSetup = QuotaSetup()


def setup_of(
    run: "Run",
    *,
    import_only: bool = False,
    rows: RowSetup | None = None,
    has_card: bool = False,
    thread_variables: Collection[str] = (),
    scratch: str = os.devnull,
) -> HandlerSetup:
    """`thread_variables` are those that we have set for the handler. A sidecar does not get them."""
    sidecar = None
    needs_model = rows is None or rows.needs_model or not run.by_rows
    if run.sidecar and needs_model:
        sidecar = SidecarSetup(
            run.sidecar.command, run.sidecar.ready, run.stall_timeout, list(thread_variables)
        )
    return HandlerSetup(
        handler=run.handler,
        command=run.command,
        arguments={"model": run.llm.model} | run.arguments if run.llm else run.arguments,
        base_dir=run.base_dir,
        checks=run.checks,
        sidecar=sidecar,
        concurrency=run.shard_slots,
        has_card=has_card and needs_model,
        import_only=import_only,
        places=places_of(run)._replace(scratch=scratch),
        rows=(rows or RowSetup(run)) if run.by_rows else None,
        writes=run.writes,
        quota=quota_setup_of(run),
    )
