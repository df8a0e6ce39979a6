"""SHARDFLEET_NOTIFY: one message when a run ends. A process of its own sends it, so a dead endpoint costs nothing."""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from shardfleet.host.scheduler import ends_with_its_command
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.compat import module_command
from shardfleet.spec.errors import ShardfleetError, UsageError
from shardfleet.spec.status import RunStatus
from shardfleet.text.display import one_line
from shardfleet.text.redaction import redact
from shardfleet.text.units import plural
from shardfleet.views.pipeline import with_steps_together
from shardfleet.views.summary import table_rows

VARIABLE = "SHARDFLEET_NOTIFY"
_SENDER_SECONDS = 30
_LAST_CHANCE = 3.0
_LONGEST_BODY = 1800  # what chat services take


def tell_if_ended(ledger: RunLedger) -> None:
    """Any number of processes may call this; one of them sends."""
    if not os.environ.get(VARIABLE, "").strip():
        return
    with suppress(ShardfleetError, OSError):
        status = _news_of(ledger)
        if status is None:
            return
        sender = subprocess.Popen(
            [*module_command(__name__), *message_for(status)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        reaper = threading.Thread(target=sender.wait, name="notify", daemon=True)
        reaper.start()
        if ends_with_its_command(os.environ):
            reaper.join(_LAST_CHANCE)


def _news_of(ledger: RunLedger) -> RunStatus | None:
    """The status to send, if this caller is to. A pipeline has one message, once all of its steps have ended."""
    status = ledger.status()
    if status is None or status.step is None:
        return status if status and status.ended and ledger.claim_news() else None
    server = ledger.ledger
    known = (RunLedger(server, run_id).status() for run_id in server.run_ids())
    for whole in with_steps_together(one for one in known if one and one.step):
        run_ids = [step.run_id or "" for step in whole.steps.values()]
        if ledger.run_id in run_ids and whole.ended:
            with server.lock(f"{run_ids[0]}:lock:news", wait=1):
                claims = [RunLedger(server, run_id).claim_news() for run_id in run_ids]
            return whole if any(claims) else None
    return None


def message_for(status: RunStatus) -> tuple[str, str]:
    rows = [f"{name}: {text}" for name, text in table_rows(status) if name not in ("run", "")]
    if status.fleet and status.fleet.spend_dollars is not None:
        rows.insert(2, f"spent: ${status.fleet.spend_dollars:,.2f}")
    body = re.sub("@(?=\\w)", "@\u200b", redact("\n".join(rows)))  # an id must not page @everyone
    return f"shardfleet: {one_line(status.name)} is {status.state}", body[:_LONGEST_BODY]


def check_addresses() -> str:
    import apprise

    logging.getLogger("apprise").disabled = True  # its complaint would quote the URL, token and all
    services = apprise.Apprise()
    if not services.add(os.environ[VARIABLE]):
        raise UsageError(
            f"{VARIABLE} holds something that is not an Apprise URL.",
            "Write them with spaces between, such as ntfy://my-topic or json://host/path.",
        )
    return f"{plural(len(services), 'URL')}; nothing was sent"


def _send(title: str, body: str) -> None:
    signal.alarm(_SENDER_SECONDS)
    import apprise

    apprise.Apprise(os.environ[VARIABLE]).notify(
        title=title, body=body, body_format=apprise.NotifyFormat.TEXT
    )


if __name__ == "__main__":
    _send(*sys.argv[1:])
