"""`run` and `publish` while someone follows them. Each returns its command's exit status."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack

from shardfleet.api.publish import checked_plan, publish_plan
from shardfleet.planning.choices import Choices
from shardfleet.servers.connections import say
from shardfleet.servers.finder import ServerFinder
from shardfleet.spec.errors import ExitStatus
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.views.caveats import with_caveats

Follow = Callable[[], AbstractContextManager[Callable[[RunStatus], None]]]
Conclude = Callable[[RunStatus, float | None], None]  # with the seconds that it took


def run_in_order(
    runs: Iterable[Run],
    gpus: str | None,
    choices: Choices,
    follow: Follow,
    conclude: Conclude,
    share: bool = False,
) -> int:
    """Stops at the first run that does not complete, since the next may read its outputs."""
    from shardfleet.api.local_run import LocalRuns  # a plain `publish` need not load the supervisor

    with ExitStack() as servers:
        local = LocalRuns(servers, gpus, choices, share, echo=say)
        for run in runs:
            started = time.monotonic()
            with follow() as local.on_status:
                status = local.execute(run)
            conclude(status, time.monotonic() - started)
            if choices.limit and status.state == RunState.PARTIAL:
                return status.exit_status
            if status.state not in (RunState.COMPLETE, RunState.COMPLETE_WITH_FAILURES):
                return status.exit_status or ExitStatus.STOPPED
    return ExitStatus.OK


def publish_and_follow(
    run: Run,
    choices: Choices,
    import_handler: bool,
    on_queued: Callable[[int, str, RunStatus], None],
    follow: Follow | None,
    conclude: Conclude,
) -> int:
    """Without `follow`, it returns as soon as the shards are queued."""
    with (
        checked_plan(run, choices, import_handler=import_handler) as plan,
        ServerFinder(plan.records, run.stale_after).claimed() as access,
    ):
        published = publish_plan(plan, urls := access.urls)
        status = published.status
        on_queued(published.tally.published, str(urls), status)
        if follow:
            from shardfleet.api.local_run import wait_for_end

            with follow() as on_status:
                status = wait_for_end(plan.records, published.run_id, access, run.outage_patience, on_status)
    if follow or status.state != RunState.RUNNING:
        conclude(with_caveats(status, plan, may_import=import_handler), None)
    return status.exit_status if follow or status.ended else ExitStatus.OK
