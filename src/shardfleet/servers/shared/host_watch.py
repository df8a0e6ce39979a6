"""Reading, claiming and rewriting a run's host record."""

import logging
import os
import time
from functools import cached_property

from shardfleet.host import machine
from shardfleet.host.processes import is_running
from shardfleet.host.scheduler import job_id
from shardfleet.output.host_record import FOLDER, HostRecord, HostRecords, SharedEndpoint
from shardfleet.output.records import Records
from shardfleet.servers.shared.secret import Secret, load_secret
from shardfleet.servers.shared.sightings import Sightings, beat_interval

log = logging.getLogger(__name__)


class HostWatch:
    """One command's view of the host record. Use it from one thread at a time."""

    def __init__(self, records: Records, stale_after: float, secret: Secret | None = None) -> None:
        self.records = records
        self.stale_after = stale_after
        self._files = HostRecords(records.store)
        self._sightings = Sightings(stale_after, time.monotonic())
        self._number = 0  # of `record`
        self._highest = 0  # of any file, which may be forged or damaged
        self._held: HostRecord | None = None
        self._has_told_of_forgery = False
        if secret:
            self.secret = secret

    @cached_property
    def secret(self) -> Secret | None:
        return load_secret(create=False)

    @property
    def record(self) -> HostRecord | None:
        """The newest that is not forged, as of the last look."""
        return self._sightings.record

    @property
    def has_beaten(self) -> bool:
        return self._sightings.has_beaten

    @property
    def interval(self) -> float:
        """Seconds between looks."""
        return beat_interval(self.stale_after)

    @property
    def short_interval(self) -> float:
        """Seconds between looks while something is about to happen."""
        return min(self.interval, 0.5 if self.records.store.remote else 0.1)

    def look(self) -> HostRecord | None:
        highest = 0
        number, record = 0, None
        for file_number, content in self._files.newest_first():
            highest = max(highest, file_number)
            if content is not None and not self._is_forged(content):
                number, record = file_number, content
                break
        self._highest = highest
        self._number = number
        self._sightings.note(record, time.monotonic())
        return record

    def _is_forged(self, record: HostRecord) -> bool:
        if not self.shares_secret(record) or self.secret is None or self.secret.has_signed(record):
            return False
        if not self._has_told_of_forgery:
            self._has_told_of_forgery = True
            log.warning(
                "Ignoring a record in %s/%s that has a false signature.", self.records.store.location, FOLDER
            )
        return True

    def shares_secret(self, record: HostRecord) -> bool:
        if record.endpoint is None or self.secret is None:
            return False
        return record.endpoint.fingerprint == self.secret.fingerprint

    @property
    def is_vacant(self) -> bool:
        """Whether no host has the run. The death of a process on this machine is seen at once."""
        record = self.record
        if (
            record
            and record.pid_space
            and record.pid_space == machine.pid_space()
            and not is_running(record.pid)
        ):
            return True
        return self._sightings.is_vacant

    @property
    def is_held(self) -> bool:
        """Whether this command holds the record."""
        if self._held is None or self.record is None:
            return False
        return (self._held.servers, self._held.pid) == (self.record.servers, self.record.pid)

    def take(
        self, servers: str, endpoint: SharedEndpoint | None = None, *, queue_in_redis: bool = False
    ) -> bool:
        """Create the record after the last one seen. False if another host was quicker."""
        record = HostRecord(
            servers=servers,
            host=machine.host_name(),
            job=job_id(os.environ),
            pid=os.getpid(),
            pid_space=machine.pid_space(),
            stale_after=self.stale_after,
            queue_in_redis=queue_in_redis,
        )
        record = self._next_beat(record, endpoint)
        if self._files.create(self._highest + 1, record):
            self._held = record
        self.look()
        return self.is_held

    def beat(self, endpoint: SharedEndpoint | None = None) -> None:
        """Rewrite the record that this command holds."""
        assert self._held is not None
        if self._highest > self._number:  # a forgery, which those without the secret would believe
            self.take(self._held.servers, endpoint, queue_in_redis=self._held.queue_in_redis)
        else:
            self._held = self._next_beat(self._held, endpoint)
            self._files.rewrite(self._number, self._held)

    def _next_beat(self, record: HostRecord, endpoint: SharedEndpoint | None) -> HostRecord:
        record = record.model_copy(update={"beat": record.beat + 1, "at": time.time(), "endpoint": endpoint})
        if endpoint and self.secret:
            record.signature = self.secret.signature_of(record)
        return record

    def release(self) -> None:
        if self._held and self.look() and self.is_held:
            self._files.delete_up_to(self._number)
        self._held = None
