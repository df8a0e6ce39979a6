"""Deciding when a run needs a reconcile."""

import logging
import time

from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.stores import RunStores

log = logging.getLogger(__name__)


QUIET_SECONDS = 2.5  # longer than a heartbeat, so that "nobody holds anything" is not old news


class Reconciler:
    """Reconciles when the run needs it. Monitors and consumers poll this; the lock lets one through."""

    def __init__(self, stores: RunStores) -> None:
        self._stores = stores
        self._quiet: tuple[float, int] | None = None  # since when, and at how many done

    def poll(self, *, mind_the_queues: bool = True) -> None:
        """Minding the queues finds lost messages, and asks the broker whenever nobody is at work."""
        stores = self._stores
        outlook = stores.ledger.outlook()
        messages_lost = mind_the_queues and self._messages_lost(outlook.quiet, outlook.done)
        if not outlook.reconcile and not messages_lost:
            return
        with stores.try_lock() as token:
            if token is None:
                return
            outlook = stores.ledger.outlook()  # someone else may have just done it
            if messages_lost and outlook.quiet:
                log.warning("Shards remain but the queues are empty; publishing them again.")
                stores.ledger.distrust_queued()
            elif not outlook.reconcile:
                return
            self._quiet = None
            reconcile(stores, token)

    def _messages_lost(self, quiet: bool, done: int) -> bool:
        stores = self._stores
        now = time.monotonic()
        if not quiet or any(map(stores.broker.depth, (stores.queues.work, *stores.queues.delayed.values()))):
            self._quiet = None
            return False
        if self._quiet is None or self._quiet[1] != done:
            self._quiet = (now, done)
        return now - self._quiet[0] >= QUIET_SECONDS
