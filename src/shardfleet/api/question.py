"""Asking before finished work is replaced: on a terminal, or else by an error that names the flags."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardfleet.output.receipts import SET_ASIDE
from shardfleet.planning.choices import Choices
from shardfleet.planning.forecast import forecast_of, forecast_of_all
from shardfleet.planning.plan import Plan
from shardfleet.planning.plans import Plans
from shardfleet.planning.retire import foreign_error
from shardfleet.planning.staleness import CHANGES, KEEPABLE, Staleness
from shardfleet.spec.errors import UsageError
from shardfleet.text.display import one_line, printable
from shardfleet.text.redaction import redact
from shardfleet.views.plan_text import plan_lines


def _plan_text(plans: Plans | Plan) -> str:
    forecast = forecast_of(plans) if isinstance(plans, Plan) else forecast_of_all(plans)
    heading = f"Finished work in {one_line(forecast.output)} is out of date."
    return "\n".join([heading, *plan_lines(forecast)])


def require_possible(plan: Plan) -> None:
    """Raise what no answer would mend."""
    if plan.obstacle:
        raise plan.obstacle
    foreign = plan.tasks.findings.get(Staleness.FOREIGN)
    if foreign and plan.choices.redo_changed:
        raise foreign_error(foreign.names, plan.records.store.location)
    if plan.tasks.irreplaceable and not plan.tasks.unanswered:
        raise foreign_error(plan.tasks.irreplaceable, plan.records.store.location)


def require_answered(plans: Plans | Plan) -> None:
    each = [plans] if isinstance(plans, Plan) else list(plans)
    for plan in each:
        require_possible(plan)
    if any(plan.tasks.unanswered for plan in each):
        raise UsageError(_plan_text(plans), "\n".join(_advice(each)))


def _advice(plans: Sequence[Plan]) -> Iterator[str]:
    """It ends with a command that says yes."""
    tasks, choices = plans[0].tasks, plans[0].choices  # only the first step has orphans of its own
    unanswered = frozenset().union(*(plan.tasks.unanswered for plan in plans))
    yield "Nothing was changed."
    if Staleness.RECIPE in unanswered:
        yield "To keep the old results, undo the change or choose a new output."
    elif Staleness.FOREIGN in unanswered:
        yield "A file that shardfleet did not make is never replaced. Move it away, and it is made."
    elif unanswered & KEEPABLE:
        yield "--keep-changed keeps the old results."
    if Staleness.DAMAGED in unanswered:
        yield f"An output that is not what its receipt says is moved to {SET_ASIDE} before it is made again."
    flags = []
    still_keeps = choices.keep_changed and Staleness.RECIPE not in unanswered
    if still_keeps or Staleness.FOREIGN in unanswered:
        flags.append("--keep-changed")
    elif choices.redo_changed or unanswered & CHANGES or tasks.thinned_groups:
        flags.append("--redo-changed")
    if choices.overwrite:
        flags.append("--overwrite")
    if choices.retry_failed:
        flags.append("--retry-failed")
    if Staleness.GONE in unanswered:
        yield 'Set orphans = "keep" or "delete", for outputs whose inputs are gone.'
        if tasks.thinned_groups < tasks.findings[Staleness.GONE].outputs:
            flags.append("--orphans delete")
    yield (
        "To take such files as the outputs:"
        if Staleness.FOREIGN in unanswered
        else "To go ahead with this plan:"
    )
    yield f"  shardfleet {choices.command} RUN {' '.join(flags)}"


def is_on_a_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def ask(plans: Plans) -> tuple[Choices, bool]:
    """Returns the choices with the answer among them, and whether that was yes. Raises UsageError for a no."""
    unanswered = plans.unanswered
    can_keep = Staleness.RECIPE not in unanswered
    print(printable(redact(_plan_text(plans))), file=sys.stderr)
    prompt = "Go ahead? [y]es, [k]eep the old results, or [N]o: " if can_keep else "Go ahead? [y]es or [N]o: "
    reply = _reply_to(prompt, ["yes", "keep", "no"] if can_keep else ["yes", "no"])
    if reply == "no":
        raise UsageError("Nothing was changed.")
    given = plans.choices.given
    if Staleness.GONE in unanswered:
        given = given._replace(orphans="delete" if reply == "yes" else "keep")
    if reply == "yes":
        given = given._replace(remake=given.remake | (unanswered & CHANGES))
    kept = unanswered & ({Staleness.FOREIGN} if reply == "yes" else KEEPABLE)
    given = given._replace(keep=given.keep | kept)
    return replace(plans.choices, given=given), reply == "yes"


def _reply_to(prompt: str, replies: list[str]) -> str:
    while True:
        print(prompt, end="", file=sys.stderr, flush=True)
        typed = sys.stdin.readline().strip().lower() or "no"
        for reply in replies:
            if reply.startswith(typed):
                return reply
