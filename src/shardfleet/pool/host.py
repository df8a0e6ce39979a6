"""One host of a pool. It takes in every ticket that has the pool's signature, and leaves the cards to a lender."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import NoReturn

import platformdirs

from shardfleet.consumer.lender import NOTES_LIFE, Lender
from shardfleet.consumer.starter import Standbys
from shardfleet.host.gpu.selection import usable_gpus
from shardfleet.host.gpu.watch import survey_cards
from shardfleet.pool import tickets
from shardfleet.pool.cards import CardClaims
from shardfleet.pool.environments import Environments
from shardfleet.pool.guest import Guest
from shardfleet.pool.memory import TicketMemory
from shardfleet.pool.visit import HostMeans
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.pool_ledger import pools_on, report_host
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.settings import load_settings
from shardfleet.spec.backoff import WaitNotice
from shardfleet.spec.errors import LedgerError, LedgerScriptError, ShardfleetError, UsageError
from shardfleet.spec.pool import Hindrance, PoolHostReport, Ticket, Wait
from shardfleet.spec.status import RunStatus
from shardfleet.text.display import one_line
from shardfleet.text.units import plural

log = logging.getLogger(__name__)

_BEAT = 1.0  # seconds


class PoolHost:
    """`consumers` is how many cards it lends at most, and into how many shares it divides the cores."""

    def __init__(
        self, pool: str, urls: ServerUrls, server: Ledger, gpus: str | None, consumers: int | None
    ) -> None:
        self._pool = pool
        self._server = server
        self._cards = [card.uuid for card in usable_gpus(survey_cards(), os.environ, gpus) if card.up]
        self._consumers = consumers or len(self._cards) or 1
        self._claims = CardClaims(server, self._cards, self._consumers)
        folder = platformdirs.user_cache_path("shardfleet") / "pool"
        self._memory = TicketMemory(folder / "tickets" / pool)
        self._means = HostMeans(
            urls=urls,
            server=server,
            secret=tickets.pool_secret(),
            gpus=gpus,
            core_shares=[f"cores/{number}" for number in range(self._consumers)],
            environments=Environments(folder, load_settings().pool_disk),
        )
        standbys = Standbys(f"pool {pool}", len(self._cards) or self._consumers, pipes_stderr=False)
        self._lender = Lender(urls, f"pool:{pool}", standbys)
        self._guests: dict[tuple[str, ...], Guest] = {}
        self._refused: dict[str, str] = {}  # by run id, why its ticket is

    def serve(self, on_end: Callable[[RunLedger], None]) -> NoReturn:
        """Until it is interrupted. `on_end` is called for a run that may have ended."""
        with ExitStack() as stack:
            stack.callback(self._leave)
            broker = stack.enter_context(open_broker(self._means.urls))
            self._repeat(stack, self._beat)
            self._repeat(stack, lambda: self._memory.recall(self._server, broker, self._tickets().values()))
            stack.enter_context(self._lender)
            log.info(
                f"Serving the pool {self._pool} with {plural(min(len(self._cards), self._consumers), 'GPU')}, "
                f"on {self._means.urls}. Its key is {self._means.secret.fingerprint}."
            )
            notice = WaitNotice()
            while True:
                self._lender.await_next_look()
                try:
                    self._look(on_end)
                except LedgerError as error:
                    notice(error)

    def _look(self, on_end: Callable[[RunLedger], None]) -> None:
        for ticket in self._tickets().values():
            if ticket.work not in self._guests:
                log.info("Taking in %s, from %s.", one_line(ticket.output), one_line(ticket.owner))
                self._memory.remember(ticket)
                self._guests[ticket.work] = Guest(ticket, self._means, self._lender)
        statuses = self._statuses({run_id for guest in self._guests.values() for run_id in guest.ticket.runs})
        self._lender.withheld = frozenset(self._cards) - self._claims.held
        for work, guest in list(self._guests.items()):
            guest.poll(statuses)
            if guest.is_over:
                del self._guests[work]
                last_step = RunLedger(self._server, [*guest.ticket.runs][-1])
                threading.Thread(target=on_end, args=[last_step], daemon=True).start()
        self._lender.poll(statuses)

    def _tickets(self) -> Mapping[str, Ticket]:
        """Those of the pool's open runs that are genuine, by run id. Nothing else may lead to an output."""
        listed = pools_on(self._server).only(self._pool).tickets
        return {
            run_id: ticket
            for run_id, ticket in listed.items()
            if not tickets.flaw_in(ticket, run_id, self._means.secret)
        }

    def _statuses(self, run_ids: Iterable[str]) -> dict[str, RunStatus]:
        found = {}
        for run_id in run_ids:
            with suppress(UsageError, LedgerScriptError):  # a newer release's run, or a damaged one
                if status := RunLedger(self._server, run_id).status(failures=0, events=1):
                    found[run_id] = status
        return found

    # In the background

    def _repeat(self, stack: ExitStack, action: Callable[[], None]) -> None:
        finished = threading.Event()

        def repeat() -> None:
            while not finished.is_set():
                with suppress(ShardfleetError):
                    action()
                finished.wait(_BEAT)

        thread = threading.Thread(target=repeat, name="pool", daemon=True)
        thread.start()
        stack.callback(thread.join, 2)
        stack.callback(finished.set)

    def _beat(self) -> None:
        self._claims.renew()
        report_host(self._server, self._lender.name, self._report(), NOTES_LIFE)
        refused = {}
        for run_id, ticket in pools_on(self._server).only(self._pool).tickets.items():
            if flaw := tickets.flaw_in(ticket, run_id, self._means.secret):
                refused[run_id] = flaw
                if self._refused.get(run_id) != flaw:
                    log.warning("Refusing %s. %s", one_line(ticket.output)[:300], flaw)
                hindrance = Hindrance(kind=Wait.REFUSED, text=flaw)
                RunLedger(self._server, run_id).note_hindrance(self._lender.name, hindrance, NOTES_LIFE)
        self._refused = refused

    def _report(self) -> PoolHostReport:
        return PoolHostReport(
            pool=self._pool,
            fingerprint=self._means.secret.fingerprint,
            python=sys.version_info[:2],
            cards=len(self._claims.held),
            consumers=len(self._claims.held) if self._cards else self._consumers,
        )

    def _leave(self) -> None:
        for guest in self._guests.values():
            guest.close()
        self._claims.release()
        with suppress(LedgerError):
            report_host(self._server, self._lender.name, self._report(), life=0)
