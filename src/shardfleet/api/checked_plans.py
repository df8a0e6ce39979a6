"""Making a command's plans, and finding all that can be refused before the output or the servers are touched."""

import logging
import os
from contextlib import ExitStack
from dataclasses import replace

from shardfleet.api import question
from shardfleet.consumer.allocation import allocation_if_any
from shardfleet.inputs.listing import ListingWarnings
from shardfleet.planning.choices import Choices
from shardfleet.planning.forecast import forecast_of_all
from shardfleet.planning.plan import Plan
from shardfleet.planning.plans import Plans
from shardfleet.spec.errors import UsageError
from shardfleet.spec.forecast import Forecast
from shardfleet.spec.run import Run
from shardfleet.spec.run_values import NOTEBOOK
from shardfleet.spec.steps import naming_the_step
from shardfleet.storage.parallel import ordered_map
from shardfleet.text import locations
from shardfleet.text.display import some_of
from shardfleet.usercode.imports import handler_file

log = logging.getLogger(__name__)

_REPLANS = 3
_CHECKS_AT_ONCE = 4


def checked_plans(run: Run, choices: Choices | None = None, *, import_handler: bool = True) -> Plans:
    """On a terminal, this asks before finished work is replaced."""
    _require_writable(run.output_location)
    require_handlers_files(run)
    with ExitStack() as cleanup:
        plans = cleanup.enter_context(_steady_plans(run, choices or Choices()))
        if plans.unanswered and question.is_on_a_terminal():
            answered, is_yes = question.ask(plans)
            if is_yes:
                plans.agree(answered)
            else:
                plans.close()
                plans = cleanup.enter_context(Plans(run, answered))
        question.require_answered(plans)
        for plan in plans:
            plan.records.store.remember_receipts()
            _mention(plan.warnings)
        to_check = [plan.run for plan in plans if import_handler or _must_be_imported_first(plan)]
        if run.pool:  # its libraries are on the pool's hosts
            to_check = []
        for _ in ordered_map(_check_handler, to_check, min(len(to_check), _CHECKS_AT_ONCE)):
            pass
        cleanup.pop_all()
    return plans


def _must_be_imported_first(plan: Plan) -> bool:
    """Code that does not import must not displace finished work, nor be found out only in its step's turn."""
    is_new_code = plan.tasks.stale_versions or (plan.run.step and not plan.code.is_published)
    return bool(is_new_code) and plan.choices.command == "run"


def _check_handler(run: Run) -> None:
    from shardfleet.consumer.handler_check import check_handler  # `run` seldom needs it, and it imports much

    with naming_the_step(run.step):
        check_handler(run)


def require_handlers_files(run: Run) -> None:
    for one in run.served_runs:
        with naming_the_step(one.step):
            _require_handlers_file(one)


def _require_handlers_file(run: Run) -> None:
    if run.handler and run.handler.startswith(f"{NOTEBOOK}:"):
        raise UsageError(
            "The handler is defined in a notebook, where other hosts' consumers cannot find it.",
            "Move the handler to a .py file."
            if run.pool
            else "Use `execute`, or move the handler to a .py file.",
        )
    if run.handler:
        handler_file(run.handler, run.base_dir)


def _steady_plans(run: Run, choices: Choices) -> Plans:
    """A plan that is made while another host publishes may find fault where there is none."""
    plans = Plans(run, choices)
    for _ in range(_REPLANS):
        if not any(plan.tasks.unanswered and plan.is_outdated() for plan in plans):
            break
        plans.close()
        plans = Plans(run, choices)
    with ExitStack() as cleanup:
        cleanup.enter_context(plans)
        for plan in plans:
            with naming_the_step(plan.run.step):
                question.require_possible(plan)
        cleanup.pop_all()
    return plans


def forecast(run: Run, choices: Choices) -> Forecast:
    """What `run` would do with these choices. It changes nothing, and needs no server."""
    require_handlers_files(run)
    if allocation := allocation_if_any(run, None):
        choices = replace(choices, consumers=allocation.consumers)
    with _steady_plans(run, choices) as plans:
        return forecast_of_all(plans)


def _mention(warnings: ListingWarnings) -> None:
    if warnings.dead_ends:
        log.warning(
            "Skipping links that lead nowhere, and may be folders of inputs: %s.", some_of(warnings.dead_ends)
        )
    if warnings.other_runs:
        log.warning(
            "`input` takes in the outputs of another run, in %s. If that is not meant, narrow it.",
            some_of(warnings.other_runs),
        )


def _require_writable(location: str) -> None:
    if locations.is_remote(location):
        return
    existing = location
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
        why = "is not writable" if os.path.isdir(existing) else "is not a folder"
        raise UsageError(
            f"Cannot write to the output {location}: {existing} {why}.",
            "Choose an output folder that this user can write to.",
        )
