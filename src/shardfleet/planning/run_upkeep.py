"""Reconciling and following some runs in the background, since a run may have no consumer to see to that."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack

from typing_extensions import Self

from shardfleet.output.records import records_of
from shardfleet.planning.follow import Follower
from shardfleet.planning.identity import require_same_run
from shardfleet.planning.reconciler import Reconciler
from shardfleet.planning.stores import RunStores
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import StoreError, UnreachableError
from shardfleet.spec.run import Run
from shardfleet.spec.steps import naming_the_step

log = logging.getLogger(__name__)

_TICK = 0.05
_RECONCILE_EVERY = 0.5


class RunUpkeep:
    """Each run has a thread while this is entered. `error` is what one of them could not outlast."""

    def __init__(
        self, runs: Sequence[Run], ledgers: Sequence[RunLedger], urls: ServerUrls, *, source_goes_on: bool
    ) -> None:
        self.error: Exception | None = None
        self.is_leisurely = False
        self._runs = list(zip(runs, ledgers, strict=True))
        self._urls = urls
        self._source_goes_on = source_goes_on
        self._followers: list[Follower] = []
        self._finished = threading.Event()
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.push(self)
            for run, ledger in self._runs:
                self._start(run, ledger)
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._closing.close()

    def is_behind(self) -> bool:
        """Whether a step's source has changed since anyone last followed it."""
        return any(follower.is_behind() for follower in self._followers)

    def _start(self, run: Run, ledger: RunLedger) -> None:
        stores = RunStores(records_of(run), ledger, self._closing.enter_context(open_broker(self._urls)))
        follower = None
        if run.source_location:
            follower = Follower(run, stores, source_goes_on=self._source_goes_on)
            self._followers.append(follower)
        thread = threading.Thread(
            target=self._keep_up, args=[run, stores, follower], name="step", daemon=True
        )
        thread.start()
        self._closing.callback(thread.join, 10)

    def _keep_up(self, run: Run, stores: RunStores, follower: Follower | None) -> None:
        reconciler = Reconciler(stores)
        reconciled_at = -math.inf
        well_at = time.monotonic()
        while not self._finished.wait(_TICK if follower and not self.is_leisurely else _RECONCILE_EVERY):
            try:
                with naming_the_step(run.step):
                    if time.monotonic() - reconciled_at > _RECONCILE_EVERY:
                        reconciled_at = time.monotonic()
                        self._notice_a_newer_run(stores)
                        reconciler.poll(mind_the_queues=False)  # its consumers do
                    if follower:
                        follower.poll()
                well_at = time.monotonic()
            except UnreachableError as error:
                log.debug("Could not keep up %s: %s", run.name, error.cause)
                if time.monotonic() - well_at > run.outage_patience:
                    self.error = error
                self._finished.wait(1)
            except Exception as error:
                self.error = error
                return

    def _notice_a_newer_run(self, stores: RunStores) -> None:
        try:
            if not stores.records.store.remote:
                require_same_run(stores.records, stores.run_id)
        except StoreError as error:  # which no wait would mend
            self.error = error
