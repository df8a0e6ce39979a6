"""The three places that hold a run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

from shardfleet.output.fence import Fence, LockLostError, fenced_by
from shardfleet.output.fence_disk import DiskFence
from shardfleet.output.host_record import HostRecords
from shardfleet.output.records import Records
from shardfleet.queue.base import Broker
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.queues import Queues
from shardfleet.spec.errors import UnreachableError

LOCK_PATIENCE = 1800.0  # a dead holder's lock lapses in seconds, so this only waits for a live one


@dataclass(frozen=True)
class RunStores:
    records: Records
    ledger: RunLedger
    broker: Broker

    @property
    def run_id(self) -> str:
        return self.ledger.run_id

    @property
    def queues(self) -> Queues:
        return Queues(self.run_id)

    @contextmanager
    def locked(self) -> Iterator[str]:
        """The right to change the run's records and to reconcile. Gives the lock's token."""
        with self.try_lock(LOCK_PATIENCE) as token:
            if token is None:
                raise UnreachableError(
                    "Another process is still publishing this run.", "Wait for it, or stop it."
                )
            yield token

    @contextmanager
    def try_lock(self, wait: float = 0) -> Iterator[str | None]:
        """Like `locked`, but gives None if the lock stays taken."""
        with self.ledger.lock("reconcile", wait) as token:
            if token is None:
                yield None
                return
            try:
                self._require_current_servers()
                with fenced_by(self._fence(token)):
                    yield token
            except LockLostError:
                # The servers have no fence, so a last call may have got through. A reconcile undoes it.
                with suppress(UnreachableError):
                    self.ledger.request_reconcile()
                raise

    def _fence(self, token: str) -> Fence:
        store = self.records.store
        require_lock = partial(self.require_lock, token)
        if not store.remote:
            return DiskFence(store.location, token, require_lock)
        from shardfleet.output.fence_s3 import S3Fence  # boto3 is optional

        return S3Fence(store.location, token, require_lock)

    def require_lock(self, token: str) -> None:
        if self.ledger.ledger.command("GET", self.ledger.key("lock:reconcile")) != token:
            raise LockLostError
        self._require_current_servers()

    def _require_current_servers(self) -> None:
        """For a moment a run may have two sets of servers, and so two locks. The newest record says which counts."""
        server = self.ledger.ledger
        record = self._host_records.newest() if server.by_record else None
        if record is not None and server.servers_name() not in (None, record.servers):
            raise LockLostError

    @cached_property
    def _host_records(self) -> HostRecords:
        return HostRecords((self.records.pipeline() or self.records).store)
