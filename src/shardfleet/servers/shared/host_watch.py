"""A run's host record as one command sees it over time, and holds it."""

import logging
import os
import time
from functools import cached_property

from shardfleet.host import machine
from shardfleet.host.processes import is_running
from shardfleet.host.scheduler import job_id
from shardfleet.output.host_record import FOLDER, HostRecord, HostRecords, SharedEndpoint, beat_interval
from shardfleet.output.records import Records
from shardfleet.servers.shared.secret import Secret, load_secret
from shardfleet.spec.errors import UnreachableError

log = logging.getLogger(__name__)


class DisplacedError(UnreachableError):
    """The run's servers are not, or no longer, the ones that this command can use."""

    def __init__(self) -> None:
        super().__init__("Another host has taken the run over.", "Repeat the command.")


class HostWatch:
    """For one thread at a time. Silence is measured on this host's clock, and only while we were looking."""

    def __init__(self, records: Records, stale_after: float, secret: Secret | None = None) -> None:
        self.records, self.stale_after = records, stale_after
        self.record: HostRecord | None = None  # the newest that is not forged
        self.has_beaten = False  # while we watched it
        self._files = HostRecords(records.store)
        self._number = self._top = 0
        self._looked = self._changed = time.monotonic()
        self._held: HostRecord | None = None
        self._told_of_forgery = False
        if secret:
            self.secret = secret

    @cached_property
    def secret(self) -> Secret | None:
        return load_secret(create=False)

    @property
    def interval(self) -> float:
        return beat_interval(self.stale_after)

    @property
    def glance(self) -> float:
        """Between looks, while something is about to happen."""
        return min(self.interval, 0.5 if self.records.store.remote else 0.1)

    def look(self) -> HostRecord | None:
        top, number, record = 0, 0, None
        for found, one in self._files.newest_first():
            top = max(top, found)
            if one is not None and not self._is_forged(one):
                number, record = found, one
                break
        now, before = time.monotonic(), self.record
        if record != before:
            self.has_beaten = bool(record and before and record.servers == before.servers)
        if record != before or now - self._looked > max(self.stale_after / 2, 1):  # the silence may be ours
            self._changed = now
        self._top, self._number, self.record, self._looked = top, number, record, now
        return record

    def _is_forged(self, record: HostRecord) -> bool:
        if not (self.shares_secret(record) and self.secret) or self.secret.has_signed(record):
            return False
        if not self._told_of_forgery:
            self._told_of_forgery = True
            log.warning(
                "Ignoring a record in %s/%s that has a false signature.", self.records.store.location, FOLDER
            )
        return True

    def shares_secret(self, record: HostRecord) -> bool:
        endpoint = record.endpoint
        return bool(endpoint and self.secret and endpoint.fingerprint == self.secret.fingerprint)

    @property
    def is_vacant(self) -> bool:
        if (record := self.record) is None:
            return True
        if record.pid_space and record.pid_space == machine.pid_space() and not is_running(record.pid):
            return True
        return self._looked - self._changed > min(record.stale_after, 20 * self.stale_after)

    @property
    def is_held(self) -> bool:
        """By this command."""
        held, record = self._held, self.record
        return bool(held and record and (held.servers, held.pid) == (record.servers, record.pid))

    def take(self, servers: str, endpoint: SharedEndpoint | None = None) -> bool:
        """Create the record after the last one seen. False if another host was quicker."""
        record = HostRecord(
            servers=servers, host=machine.host_name(), job=job_id(os.environ), pid=os.getpid(),
            pid_space=machine.pid_space(), stale_after=self.stale_after,
        )  # fmt: skip
        record = self._stamped(record, endpoint)
        if self._files.create(self._top + 1, record):
            self._held = record
        self.look()
        if self.is_held:
            self._files.delete_up_to(self._number - 1)
        return self.is_held

    def beat(self, endpoint: SharedEndpoint | None = None) -> None:
        assert self._held is not None
        if self._top > self._number:  # a forgery, which those without the secret would believe
            self.take(self._held.servers, endpoint)
        else:
            self._held = self._stamped(self._held, endpoint)
            self._files.rewrite(self._number, self._held)

    def _stamped(self, record: HostRecord, endpoint: SharedEndpoint | None) -> HostRecord:
        record = record.model_copy(update={"beat": record.beat + 1, "at": time.time(), "endpoint": endpoint})
        if endpoint and self.secret:
            record.signature = self.secret.signature_of(record)
        return record

    def release(self) -> None:
        if self._held and self.look() and self.is_held:
            self._files.delete_up_to(self._number)
        self._held = None
