"""`run`: a whole run on this machine. `LocalRun._from_start_to_end` shows the way."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from shardfleet.api.checked_plans import checked_plans
from shardfleet.api.head_start import HeadStart
from shardfleet.api.local_consumers import LocalConsumers, is_over
from shardfleet.api.publish import AT_WORK, Published, publish_plan, publish_plans
from shardfleet.api.run_options import RunOptions
from shardfleet.api.step_work import StepWork, allocations_for
from shardfleet.api.wait import OnStatus, wait_for_end
from shardfleet.output.pipeline import conclude, record_steps
from shardfleet.output.records import records_of
from shardfleet.planning.changes import breach_in_complete_run
from shardfleet.planning.choices import Choices
from shardfleet.planning.plan import Plan
from shardfleet.planning.plans import Plans, choices_for
from shardfleet.planning.staleness import Staleness
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.servers.shared.errors import DisplacedError
from shardfleet.spec.backoff import WaitNotice, patiently
from shardfleet.spec.errors import BrokerError, LedgerError
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunStatus
from shardfleet.views.caveats import with_caveats
from shardfleet.views.metrics.shared import serve_shared_metrics
from shardfleet.views.status import current_status, status_of, status_on

_PUBLISH_AGAIN_AFTER = 0.25


class LocalRun:
    """Local servers that it starts stay up for as long as `keep_servers` does, for the command's next run."""

    def __init__(
        self,
        run: Run,
        options: RunOptions,
        head_start: HeadStart,
        keep_servers: ExitStack,
        on_status: OnStatus,
    ) -> None:
        self._run = run
        self._options = options
        self._head_start = head_start
        self._choices = replace(options.choices, consumers=None if options.share else head_start.consumers)
        self._keep_servers = keep_servers
        self._on_status = on_status
        self._has_published = False
        options.require_fit_for(run.pool)
        serve_metrics = serve_shared_metrics if options.share else None
        self._finder = ServerFinder(
            records_of(run), run.stale_after, serve_metrics, is_for_others=bool(run.pool)
        )

    def execute(self) -> RunStatus:
        """If another host has the run or takes it over, wait for it to end and then begin again."""
        while True:
            with suppress(DisplacedError):
                return self._from_start_to_end()
            self._finder.await_turn(patient=True, outage_patience=self._run.outage_patience)

    def _from_start_to_end(self) -> RunStatus:
        with checked_plans(self._run, self._choices, import_handler=False) as plans:
            if _are_already_complete(plans):
                status = status_on(None, self._run)
            elif self._run.steps and plans.choices.head is not None:
                status = self._try_in_turn(plans)
            elif self._run.pool:
                status = self._send_to_the_pool(plans)
            elif self._run.steps or self._run.step:
                status = self._do_steps(plans)
            else:
                status = self._do_one_run(plans.first)
            return with_caveats(status, plans)

    def _do_one_run(self, plan: Plan) -> RunStatus:
        self._head_start.begin()
        with self._servers() as (access, server):
            with LocalConsumers(plan, self._head_start, access, server, self._options.echo) as consumers:
                consumers.start_early()
                publish = partial(publish_plan, plan, run_id=consumers.ledger.run_id)
                published = self._publish(publish, plan.choices, access)
                consumers.turn_to(published.run_id)
                if not is_over(published.status, plan.choices):
                    consumers.work(self._on_status)
            return status_of(plan.records, consumers.ledger)

    def _do_steps(self, plans: Plans) -> RunStatus:
        options = self._options
        unfinished = [plan.run for plan in plans if not is_already_complete(plan)]
        allocations = allocations_for(unfinished, options.gpus, is_alone=not options.share)
        goes_on = plans.first.choices.source_goes_on
        with self._servers() as (access, server):
            self._publish(partial(publish_plans, plans), plans.choices, access)
            work = StepWork(self._run, allocations, access, server, source_goes_on=goes_on, echo=options.echo)
            work.work(self._on_status, is_in_charge=True)
            return status_on(server, self._run)

    def _send_to_the_pool(self, plans: Plans) -> RunStatus:
        with self._servers() as (access, _):
            self._publish(partial(publish_plans, plans), plans.choices, access)
            return wait_for_end(self._run, access, self._on_status)

    def _try_in_turn(self, plans: Plans) -> RunStatus:
        """Under --head, a step takes just what the first rows have made, and that is known only once they have."""
        record_steps(self._run)
        for plan in plans:
            choices = choices_for(plan.run, self._run, plans.choices)
            if plan.tasks.awaited:  # the yes to its source's plan holds for it too
                given = choices.given._replace(remake=choices.given.remake | {Staleness.INPUT})
                choices = replace(choices, given=given)
            options = replace(self._options, choices=choices)
            LocalRun(plan.run, options, self._head_start, self._keep_servers, self._on_status).execute()
        return current_status(self._run)

    @contextmanager
    def _servers(self) -> Iterator[tuple[ServerAccess, Ledger]]:
        """Find or start the servers, and wait for Redis."""
        with (
            self._finder.access(self._run.outage_patience, self._keep_servers) as access,
            Ledger(access.urls) as server,
        ):
            if not access.moves:
                patiently(server.ping, access.urls.connect_timeout, WaitNotice())
            yield access, server

    def _publish(
        self, publish: Callable[..., Published], choices: Choices, access: ServerAccess
    ) -> Published:
        deadline = time.monotonic() + self._run.outage_patience
        while True:
            access.claim()
            try:
                published = publish(access.urls, is_joining=partial(self._is_joining, access))
                break
            except (BrokerError, LedgerError):
                if not access.moves or time.monotonic() > deadline:
                    raise
            time.sleep(_PUBLISH_AGAIN_AFTER)  # the serving host may have just gone
        self._has_published = True
        self._choices = replace(choices, overwrite=False)  # in case the run has to be begun again
        self._on_status(published.status)
        return published

    def _is_joining(self, access: ServerAccess, ledger: RunLedger) -> bool:
        """With --share, only the first host retries what has failed, or reopens a run that is blocked."""
        if self._has_published:
            return True
        if not self._options.share:
            return False
        status = ledger.status(failures=0, events=1)
        if status is None:
            return False
        if access.moves:  # shared servers know a run only once a host has published it
            return True
        return any(consumer.heartbeat_age < AT_WORK for consumer in status.consumers)


def _are_already_complete(plans: Plans) -> bool:
    if not all(map(is_already_complete, plans)):
        return False
    if plans.run.steps:
        record_steps(plans.run)  # one may have been removed
        conclude(records_of(plans.run))
    return True


def is_already_complete(plan: Plan) -> bool:
    records = plan.records
    if plan.changes_work or plan.changes_records or plan.tasks.kept < len(plan.shards):
        return False
    return records.summary() is not None and not breach_in_complete_run(records, plan.run)
