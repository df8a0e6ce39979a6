"""Reading Redis and RabbitMQ for a scrape, in a bounded time whatever state they are in."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from typing_extensions import Self

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.pool_ledger import pools_on
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.queues import Queues
from shardfleet.queue.run_brokers import RunBrokers
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.pool import PoolHostReport
from shardfleet.spec.status import RunStatus
from shardfleet.views.metrics.exporter import Reading
from shardfleet.views.pool import explain_waits

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE = 2.0  # for each step of a scrape
ENDED_RUNS_SHOWN = 20
_STRAGGLER_PATIENCE = 0.25
_DEPTH_PATIENCE = 0.6  # a queue answers slowly while a whole fleet subscribes; the rest need not wait


class _TimedRead(Generic[T]):
    """Reads an iterator on a thread, up to a deadline. The clients' own timeouts are too long for a scrape."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._thread: threading.Thread | None = None
        self._items: list[T] = []
        self._deadline = 0.0

    def start(self, source: Iterator[T]) -> None:
        """Start reading. If the last read still hangs, this one gives nothing, so that threads never pile up."""
        self._items = []
        if self._thread is not None:
            self._thread.join(_STRAGGLER_PATIENCE)
        if self._thread is None or not self._thread.is_alive():
            self._deadline = time.monotonic() + self._patience
            self._thread = threading.Thread(
                target=self._collect, args=[source, self._items], name="scrape-read", daemon=True
            )
            self._thread.start()

    def _collect(self, source: Iterator[T], items: list[T]) -> None:
        try:
            for item in source:
                items.append(item)
                if time.monotonic() > self._deadline:
                    return
        except ShardfleetError as error:
            log.debug("Reading metrics: %s", error.cause)

    def results(self) -> list[T]:
        """Wait for and return the items that came before the deadline or the first error."""
        assert self._thread is not None
        self._thread.join(max(self._deadline - time.monotonic(), 0))
        return list(self._items)


class ServerReader:
    """Keeps nothing between scrapes, so a restarted monitor shows what its predecessor did."""

    def __init__(self, urls: ServerUrls, patience: float = PATIENCE) -> None:
        self._ledger = Ledger(urls)
        self._brokers = RunBrokers(urls)
        self._probing: _TimedRead[bool] = _TimedRead(patience)
        self._listing: _TimedRead[tuple[list[str], list[PoolHostReport]]] = _TimedRead(patience)
        self._describing: _TimedRead[RunStatus | None] = _TimedRead(patience)
        self._counting: _TimedRead[tuple[str, dict[str, int]]] = _TimedRead(_DEPTH_PATIENCE)
        self._lock = threading.Lock()
        self._latest = Reading(redis_up=False, rabbitmq_up=False)
        self._unreadable: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._brokers.close()
        self._ledger.close()

    def read(self) -> Reading:
        """Read the servers. Scrapes that overlap share one reading."""
        before = self._latest
        with self._lock:
            if self._latest is before:
                self._latest = self._read()
            return self._latest

    def _read(self) -> Reading:
        self._listing.start(self._runs_and_hosts())
        self._probing.start(self._probe())
        listed = self._listing.results()
        if not listed:
            return Reading(redis_up=False, rabbitmq_up=bool(self._probing.results()))
        [(run_ids, hosts)] = listed
        self._describing.start(self._statuses(run_ids))
        statuses = self._describing.results()
        runs = [status for status in statuses if status is not None]
        explain_waits(runs, {host.pool for host in hosts})
        depths = {}
        rabbitmq_up = bool(self._probing.results())
        if rabbitmq_up:
            self._counting.start(self._depths(runs))
            depths = dict(self._counting.results())
        return Reading(True, rabbitmq_up, runs, depths, len(run_ids) - len(statuses), hosts)

    def _probe(self) -> Iterator[bool]:
        self._brokers.usual.ping()
        yield True

    def _runs_and_hosts(self) -> Iterator[tuple[list[str], list[PoolHostReport]]]:
        """The ids of open runs and then of those that ended most recently, and the hosts of all pools."""
        open_runs = dict.fromkeys(self._ledger.run_ids(ended=False))
        ended = [run_id for run_id in reversed(self._ledger.run_ids()) if run_id not in open_runs]
        yield [*open_runs, *ended[:ENDED_RUNS_SHOWN]], list(pools_on(self._ledger).hosts.values())

    def _statuses(self, run_ids: Sequence[str]) -> Iterator[RunStatus | None]:
        for run_id in run_ids:
            try:
                status = RunLedger(self._ledger, run_id).status(failures=0, events=1)
            except (ValueError, KeyError) as error:
                if run_id not in self._unreadable:
                    self._unreadable.add(run_id)
                    log.warning("Run %r is left out of the metrics, as unreadable: %.200r", run_id, error)
            else:
                yield status

    def _depths(self, runs: Sequence[RunStatus]) -> Iterator[tuple[str, dict[str, int]]]:
        for run in runs:
            queues = Queues(run.run_id or "")
            broker = self._brokers.of(RunLedger(self._ledger, queues.run_id))
            if not run.ended:
                yield queues.run_id, broker.depths(queues)
            elif run.shards.failed:
                dead = broker.depth(queues.dead)  # its other queues have been deleted
                if dead is not None:
                    yield queues.run_id, {"dead": dead}
