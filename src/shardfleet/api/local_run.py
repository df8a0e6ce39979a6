"""A whole run on this machine: servers, publish, consumers and a monitor."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from shardfleet.api.publish import AT_WORK, Published, checked_plan, publish_plan
from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.supervisor import Supervisor
from shardfleet.monitor.monitor import Monitor
from shardfleet.output.records import Records
from shardfleet.planning.changes import breach_in_complete_run
from shardfleet.planning.choices import Choices
from shardfleet.planning.identity import new_run_id, own_ledger
from shardfleet.planning.plan import Plan
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.connections import say
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.servers.shared.host_watch import DisplacedError
from shardfleet.spec.backoff import WaitNotice, patiently
from shardfleet.spec.errors import BrokerError, HostError, LedgerError, ShardfleetError, UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.status import ENDED, UNFIT_STATES, ConsumerState, RunState, RunStatus
from shardfleet.views.caveats import with_caveats
from shardfleet.views.metrics.shared import serve_shared_metrics
from shardfleet.views.notifications import tell_if_ended
from shardfleet.views.status import status_of, stored_status

OnStatus = Callable[[RunStatus], None]
_TICK = 0.05
_STATUS_INTERVAL = 0.25
_UNFIT_PATIENCE = 5.0


@dataclass
class LocalRuns:
    """Runs, one after another, on servers that start when the first needs them and last as long as `stack`."""

    stack: ExitStack
    gpus: str | None
    choices: Choices
    share: bool = False
    on_status: OnStatus = lambda status: None
    echo: Callable[[str], None] | None = None
    _has_published: bool = False

    def __post_init__(self) -> None:
        if self.share and (self.choices.overwrite or self.choices.limit):
            flag = "--overwrite" if self.choices.overwrite else "--limit"
            raise UsageError(
                f"--share cannot go with {flag}, which every host that joined would apply again.",
                f"Give {flag} once without --share, such as `run --overwrite --limit 1`, and then start the hosts.",
            )

    def execute(self, run: Run) -> RunStatus:
        finder, self._has_published = None, False
        while True:
            choices = replace(self.choices, overwrite=False) if self._has_published else self.choices
            with checked_plan(run, choices, import_handler=False) as plan:
                if _already_complete(plan):
                    return with_caveats(stored_status(plan.records), plan)
                allocation = ConsumerAllocation.for_run(run, self.gpus)
                finder = finder or ServerFinder(
                    plan.records, run.stale_after, share=self.share, serve_metrics=serve_shared_metrics
                )
                with (
                    suppress(DisplacedError),
                    finder.access(run.outage_patience, self.stack) as access,
                    Ledger(access.urls) as server,
                ):
                    if not access.moves:
                        patiently(server.ping, access.urls.connect_timeout, WaitNotice())
                    ledger = self._work(plan, allocation, access, server)
                    return with_caveats(status_of(plan.records, ledger), plan)
            finder.await_turn(patient=True, outage_patience=run.outage_patience)

    def _work(
        self, plan: Plan, allocation: ConsumerAllocation, access: ServerAccess, server: Ledger
    ) -> RunLedger:
        run, limit, urls = plan.run, plan.choices.limit, access.urls
        if plan.record and not access.moves:
            access.claim()
        ledger = (
            own_ledger(plan.records, server)
            if plan.record
            else RunLedger(server, access.run_id or new_run_id())
        )
        try:
            with ExitStack() as working:
                supervisor = None
                if plan.record is None or _only_resumes(
                    plan, ledger
                ):  # the handler loads while RabbitMQ boots
                    with suppress(LedgerError):
                        ledger.arrive()
                    reads_ahead = run.by_rows and not plan.afresh
                    first = plan.first_to_do(allocation.consumers)[:limit] if reads_ahead else []
                    supervisor = working.enter_context(
                        Supervisor(run, allocation, urls, ledger, self.echo, first)
                    )
                    if plan.record is None:  # a handler that cannot load must leave the output untouched
                        _await_handler(supervisor, ledger, access)
                published = _publish(
                    plan, access, ledger.run_id, allocation.consumers, self._is_joining(access)
                )
                self._has_published = True
                self.on_status(published.status)
                if published.run_id != ledger.run_id:
                    working.close()
                    ledger, supervisor = RunLedger(server, published.run_id), None
                if not _is_over(published.status, limit):
                    supervisor = supervisor or working.enter_context(
                        Supervisor(run, allocation, urls, ledger, self.echo)
                    )
                    working.callback(access.stand_down)
                    with Monitor(urls, run_id=ledger.run_id, on_end=tell_if_ended):
                        _follow(supervisor, ledger, access, self.on_status, limit)
        except BaseException:
            with suppress(ShardfleetError):
                ledger.leave()
            raise
        return ledger

    def _is_joining(self, access: ServerAccess) -> Callable[[RunLedger], bool]:
        """With --share, only the first host retries what has failed, or reopens a run that is blocked."""

        def is_joining(ledger: RunLedger) -> bool:
            if not self.share or self._has_published:
                return self._has_published
            status = ledger.status(failures=0, events=1)
            if status is None or access.moves:  # shared servers know a run only once a host has published it
                return status is not None
            return any(consumer.heartbeat_age < AT_WORK for consumer in status.consumers)

        return is_joining


def _publish(
    plan: Plan, access: ServerAccess, run_id: str, consumers: int, is_joining: Callable[[RunLedger], bool]
) -> Published:
    deadline = time.monotonic() + plan.run.outage_patience
    while True:
        access.claim()
        try:
            return publish_plan(plan, access.urls, run_id=run_id, consumers=consumers, is_joining=is_joining)
        except (BrokerError, LedgerError):
            if not access.moves or time.monotonic() > deadline:
                raise
        time.sleep(_STATUS_INTERVAL)  # the serving host may have just gone


def _is_over(status: RunStatus, limit: int | None) -> bool:
    return status.ended or (limit is not None and status.state == RunState.PARTIAL)


def _already_complete(plan: Plan) -> bool:
    records = plan.records
    if plan.differs or records.summary() is None or plan.altered or breach_in_complete_run(records, plan.run):
        return False
    published, outputs = records.published_inputs(), records.outputs()
    return (published.orphans if published else []) == plan.orphans and all(
        shard.output_name(plan.naming) in outputs for shard in records.shards()
    )


def _only_resumes(plan: Plan, ledger: RunLedger) -> bool:
    """So consumers that start before the publish will neither find the run ended, nor take too many shards."""
    records = plan.records
    has_news = (
        plan.differs
        or plan.altered
        or plan.choices.limit
        or records.stop()
        or records.failure_keys()
        or records.summary()
    )
    with suppress(LedgerError):
        return not has_news and ledger.state() not in ENDED
    return False


def _await_handler(supervisor: Supervisor, ledger: RunLedger, access: ServerAccess) -> None:
    started, said = time.monotonic(), False
    while True:
        access.check()
        supervisor.poll()
        with suppress(LedgerError):
            if any(
                consumer.state == ConsumerState.IDLE or consumer.state in UNFIT_STATES
                for consumer in ledger.consumers()
            ):
                return
        if not said and time.monotonic() - started > 3:
            said = True
            say("Loading the handler...")
        time.sleep(_TICK)


def _follow(
    supervisor: Supervisor, ledger: RunLedger, access: ServerAccess, on_status: OnStatus, limit: int | None
) -> None:
    next_status = fit_at = time.monotonic()
    while not supervisor.poll():
        access.check()
        time.sleep(_TICK)
        if time.monotonic() < next_status:
            continue
        next_status = time.monotonic() + _STATUS_INTERVAL
        try:
            status = ledger.status(failures=0, events=1)
        except LedgerError:
            continue
        if status is None:
            continue
        on_status(status)
        if _is_over(status, limit):
            return
        if not status.consumers or any(consumer.state not in UNFIT_STATES for consumer in status.consumers):
            fit_at = time.monotonic()
        elif time.monotonic() - fit_at > _UNFIT_PATIENCE:
            raise HostError(
                "No consumer is fit to work:\n  "
                + "\n  ".join(sorted({c.detail or c.state for c in status.consumers})),
                "Mend the machine. Then lift any quarantine, and run again:\n  shardfleet resume RUN",
            )


def wait_for_end(
    records: Records, run_id: str, access: ServerAccess, patience: float, on_status: OnStatus
) -> RunStatus:
    """Follow a run that others work on, until it ends or has done all that `--limit` let through."""
    with Ledger(access.urls) as server, Monitor(access.urls, run_id=run_id, on_end=tell_if_ended):
        ledger = RunLedger(server, run_id)

        def look() -> RunStatus | None:
            try:
                return ledger.status(failures=0, events=1)
            except LedgerError:
                if access.moves and records.summary():  # shared servers go with the run's end
                    return None
                raise

        while True:
            status = patiently(look, patience, WaitNotice())
            if status is not None:
                on_status(status)
            if status.ended or status.state == RunState.PARTIAL if status else records.summary():
                return status_of(records, ledger)
            access.check()
            time.sleep(_STATUS_INTERVAL)
