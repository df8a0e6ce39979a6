"""Importing a handler in a process of its own, to refuse a broken one before any work."""

import logging
import os
import signal
from queue import Empty, SimpleQueue

from shardfleet.consumer.io.handler_process import HandlerProcess
from shardfleet.consumer.io.handler_start import start_handler
from shardfleet.consumer.machine.events import Died, Event, Heard
from shardfleet.consumer.machine.load_faults import LoadTrouble, ends_as, load_trouble
from shardfleet.handler import wire
from shardfleet.host.processes import ending_of
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.text.display import one_line
from shardfleet.usercode.setup import setup_of

log = logging.getLogger(__name__)


def check_handler(run: Run) -> None:
    """Import the handler in a process of its own and check its params, without building it."""
    events: SimpleQueue[Event] = SimpleQueue()
    owner = f"check-{os.urandom(6).hex()}"
    started = start_handler(owner, {}, one_line(run.name))
    process = HandlerProcess(run, owner, started, lambda text: None, events.put)
    try:
        process.send(setup_of(run, import_only=True))
        event = _next(events, run.load_timeout)
    finally:
        process.close(0)
    if isinstance(event, Died):
        if event.code == -signal.SIGKILL:
            log.warning("The handler was not checked: its process %s.", ending_of(event.code))
            return
        cause = f"While loading, the handler process {ending_of(event.code)}:\n{event.log[-4000:]}".rstrip()
        raise UsageError(cause, "`shardfleet try` runs it in the foreground.")
    report = event.reports[0]
    if isinstance(report, wire.LoadFailed):
        if load_trouble(report, killed=False, card_shared=False) is not LoadTrouble.NETWORK:
            raise ends_as(LoadTrouble.RECIPE, report)
        log.warning("The handler was not checked: it met a network error, which consumers will wait out.")


def _next(events: SimpleQueue[Event], timeout: float | None) -> Heard | Died:
    while True:
        try:
            event = events.get(timeout=timeout)
        except Empty:
            raise UsageError(
                "The handler was still being imported after load_timeout.", "Mend it, or allow it longer."
            ) from None
        if isinstance(event, Heard | Died):
            return event
