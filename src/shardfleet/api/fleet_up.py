"""`fleet plan` and `fleet up`."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from shardfleet.api.checked_plans import checked_plans
from shardfleet.api.fleet_cleanup import require_confirmed
from shardfleet.api.publish import publish_plan
from shardfleet.api.question import require_possible
from shardfleet.fleet import labels, preflight, spend
from shardfleet.fleet.controller import Controller, Ending
from shardfleet.fleet.live_run import LiveRun
from shardfleet.fleet.machines import Clock, Machines, choose
from shardfleet.fleet.notes import Notes
from shardfleet.fleet.observation import note_exit_reports
from shardfleet.fleet.providers.base import Offer, Provider, ProviderError, RejectedError
from shardfleet.fleet.providers.registry import open_provider
from shardfleet.fleet.state import FleetState
from shardfleet.fleet.state_file import StateFile, SupersededError
from shardfleet.monitor.monitor import Monitor
from shardfleet.output.records import Records, records_of
from shardfleet.planning.choices import Choices
from shardfleet.planning.plan import Plan
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.services import public_urls, use_servers
from shardfleet.servers.settings import load_settings
from shardfleet.snapshot import archive
from shardfleet.spec.errors import ExitStatus, ShardfleetError, UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunStatus
from shardfleet.text.units import plural
from shardfleet.usercode.imports import handler_file
from shardfleet.views.caveats import with_caveats
from shardfleet.views.notifications import tell_if_ended
from shardfleet.views.status import status_of, stored_status

log = logging.getLogger(__name__)


class RampStep(NamedTuple):
    wanted: int
    available: int
    dollars_per_hour: float


class Quote(NamedTuple):
    """What `fleet up` would do."""

    run: Run
    shards_left: int
    offers: Sequence[Offer]
    search_problem: str | None
    search_terms: str
    steps: Sequence[RampStep]
    spent: float
    machines_on_record: int
    code_files: int
    code_bytes: int


class Outcome(NamedTuple):
    status: RunStatus
    ending: Ending


def plan_fleet(run: Run) -> Quote:
    """Rents nothing, writes nothing and needs no server."""
    fleet = preflight.fleet_of(run)
    provider = open_provider(fleet.provider, run)
    if run.handler:
        handler_file(run.handler, run.base_dir)
    with Plan(run, records_of(run)) as plan:
        require_possible(plan)
        code = archive.pack(run, fleet.max_code_size, preflight.secrets_at_hand(fleet))
        return _quote(plan, provider, code, strict=True)


def check_fleet(run: Run) -> None:
    """Raises if `fleet up` would refuse to start."""
    preflight.check_run(run)
    preflight.check_servers(preflight.fleet_of(run), public_urls() or load_settings().urls)


def _quote(plan: Plan, provider: Provider, code: archive.Snapshot, *, strict: bool) -> Quote:
    run, records = plan.run, plan.records
    rules = preflight.rules_of(run)
    state = StateFile(records.store).read() if plan.record or plan.replaced else None
    left = plan.tasks.to_make.shards + len(plan.tasks.failed)
    offers, problem = [], None
    try:
        banned = state.banned_hosts if state else set()
        offers = [offer for offer in provider.offers() if offer.host not in banned] if left > 0 else []
    except ProviderError as error:
        # A failed search must not keep a controller from machines that are already billing.
        if strict or (isinstance(error, RejectedError) and not (state and state.open)):
            raise
        problem = error.cause
    steps = []
    for wanted in dict.fromkeys(min(size, math.ceil(left / rules.slots)) for size in rules.ramp if left > 0):
        chosen = choose(offers, wanted)
        steps.append(RampStep(wanted, len(chosen), sum(offer.price or 0 for offer in chosen)))
    return Quote(
        run=run,
        shards_left=max(left, 0),
        offers=offers,
        search_problem=problem,
        search_terms=provider.search_terms,
        steps=steps,
        spent=spend.cost(state.rentals, state.saved_at) if state else 0.0,
        machines_on_record=len(state.open) if state else 0,
        code_files=code.files,
        code_bytes=len(code.content),
    )


def fleet_up(
    run: Run,
    approve: Callable[[Quote], None],
    on_status: Callable[[RunStatus], None],
    choices: Choices,
) -> Outcome:
    """Returns once the fleet is confirmed gone. `approve` is called before anything is written, and may raise."""
    fleet = preflight.fleet_of(run)
    check_fleet(run)
    provider = open_provider(fleet.provider, run)
    with (
        checked_plans(run, choices, import_handler=False) as plans,
        use_servers(log.info) as urls,
        ExitStack() as hosting,
    ):
        plan = plans.first
        theirs = public_urls() or urls
        preflight.check_servers(fleet, theirs)
        secrets = preflight.secrets_at_hand(fleet, urls, theirs)
        code = archive.pack(run, fleet.max_code_size, secrets, ca_pem=theirs.ca_pem)
        approve(_quote(plan, provider, code, strict=False))
        if hosting.enter_context(ServerFinder(plan.records, run.stale_after).claimed()).moves:
            raise UsageError(
                "The run is being shared between hosts, whose servers rented machines cannot join.",
                "End those `run --share` commands first.",
            )
        run_id = publish_plan(plan, urls).run_id
        records = plan.records
        file = StateFile(records.store)
        state = file.claim(FleetState(run_id=run_id, provider=provider.name), preflight.rules_of(run).lease)
        try:
            _attach(run, records, state, run_id, provider, code)
            with Ledger(urls) as server:
                ledger = RunLedger(server, run_id)
                with Monitor(urls, run_ids=[run_id], on_end=tell_if_ended):
                    ending = _control(run, state, provider, theirs, LiveRun(records, ledger, file, on_status))
                return Outcome(with_caveats(_final_status(records, ledger), plans), ending)
        finally:
            file.release(state)


def _attach(
    run: Run, records: Records, state: FleetState, run_id: str, provider: Provider, code: archive.Snapshot
) -> None:
    """Carry on with the machines that exist, or else start the ramp again with today's code."""
    if state.open and (state.provider, state.run_id) != (provider.name, run_id):
        raise UsageError(
            f"This output still has {plural(len(state.open), 'machine')} on {state.provider} from an earlier fleet.",
            "Run `shardfleet fleet down` first.",
        )
    rules = preflight.rules_of(run)
    state.provider = provider.name
    state.run_id = run_id
    state.ramp = list(rules.ramp)
    state.max_spend = rules.max_spend
    state.note = None
    machines = Machines(provider, state, lambda machine: labels.run_of(machine.label) == run_id, Clock())
    try:
        listing = machines.listing()
        note_exit_reports(state, Notes(records.store).exit_reports([rental.label for rental in state.open]))
        machines.note(listing)
    except ProviderError as error:
        if not state.open:
            raise ProviderError(
                f"Nothing was rented, since the machines cannot be listed. {error.cause}", error.fix
            ) from None
    if state.serving and state.bundle:
        log.info(f"Carrying on with {plural(len(state.serving), 'machine')}, at ramp step {state.step + 1}.")
        if state.bundle != code.sha256:
            log.warning(
                "The code or the run file has changed, and this fleet keeps what it passed its gates with. "
                "To use the change, run `fleet down` and then `fleet up`."
            )
        return
    archive.upload(records.store, code)
    state.bundle = code.sha256
    state.step = 0
    state.step_started_at = time.time()


def _control(run: Run, state: FleetState, provider: Provider, urls: ServerUrls, live: LiveRun) -> Ending:
    assert state.bundle is not None
    launch = preflight.launcher(run, urls, state.bundle)
    controller = Controller(state, preflight.rules_of(run), provider, launch, live, Clock())
    try:
        ending = controller.run()
    except SupersededError:
        raise  # the machines are the successor's now
    except BaseException:
        _end(controller, state, live, Ending(ExitStatus.INTERRUPTED, "`fleet up` was interrupted."))
        raise
    _end(controller, state, live, ending)
    return ending


def _end(controller: Controller, state: FleetState, live: LiveRun, ending: Ending) -> None:
    state.note = ending.reason.splitlines()[0]
    try:
        if ending.blocks_run:
            live.block(ending.reason)
        teardown = controller.tear_down()
    except KeyboardInterrupt:
        log.warning("The teardown was cut short, so machines may be left. Run `shardfleet fleet down`.")
        raise
    with suppress(ShardfleetError):
        live.announce(controller.report(state.note).model_copy(update={"machines_wanted": 0}))
    if teardown.problem:
        log.info(ending.reason)
    require_confirmed(teardown, state.provider)


def _final_status(records: Records, ledger: RunLedger) -> RunStatus:
    try:
        return status_of(records, ledger)
    except ShardfleetError:
        return stored_status(records)
