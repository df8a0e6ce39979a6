"""Which servers a command uses for a run: named ones, those in the run's host record, or this host's own."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from shardfleet.host.processes import wait_until
from shardfleet.output.host_record import HostRecord
from shardfleet.output.pipeline import pipeline_record
from shardfleet.output.records import Records
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers import probes
from shardfleet.servers.local.installer import ensure_servers_installed
from shardfleet.servers.local.servers import LocalServers
from shardfleet.servers.services import running_servers, use_servers
from shardfleet.servers.settings import load_settings
from shardfleet.servers.shared.access import ServerAccess
from shardfleet.servers.shared.errors import DisplacedError, out_of_reach
from shardfleet.servers.shared.host_watch import HostWatch
from shardfleet.servers.shared.local_access import LocalAccess
from shardfleet.servers.shared.secret import load_secret, secret_file
from shardfleet.servers.shared.sightings import beat_interval
from shardfleet.spec.backoff import patiently
from shardfleet.spec.errors import ShardfleetError, StoreError, UnreachableError, UsageError
from shardfleet.text.display import one_line

if TYPE_CHECKING:
    from shardfleet.servers.shared.serving_host import ServeMetrics

log = logging.getLogger(__name__)

_LOOKING_PATIENCE = 3.0


class ServerFinder:
    """Keep one for as long as the command lasts, since it remembers how long a host has been silent.

    A command with --share may come to serve the run, and gives `serve_metrics` for that case. One whose queue
    `is_for_others`, or is filled by them, starts RabbitMQ. Any other makes do with Redis, unless RabbitMQ is up.
    """

    def __init__(
        self,
        records: Records,
        stale_after: float | None = None,
        serve_metrics: "ServeMetrics | None" = None,
        *,
        is_for_others: bool = False,
    ) -> None:
        self._is_for_others = is_for_others
        self._settings = load_settings()
        self._serve_metrics = serve_metrics
        self._shares = serve_metrics is not None and not self._settings.urls
        secret = load_secret(create=True) if self._shares else None
        stale_after = stale_after or (pipeline_record(records) or records.require_run()).stale_after
        # All the steps of a pipeline use one set of servers, so they share one record.
        self._watch = HostWatch(records.pipeline() or records, stale_after, secret)

    @cached_property
    def _local(self) -> LocalServers:
        return LocalServers(self._settings.home)

    def _live_record(self) -> HostRecord | None:
        """The record of the host that has the run. Named servers need none."""
        if self._settings.urls:
            return None
        record = self._watch.look()
        return None if self._watch.is_vacant else record

    def _host_in_the_way(self) -> HostRecord | None:
        """The record of a host that has the run, on servers that this command cannot use."""
        record = self._live_record()
        if record is None or self._watch.shares_secret(record):
            return None
        if not self._shares and self._is_local(record):
            return None
        return record

    def _is_local(self, record: HostRecord) -> bool:
        return record.endpoint is None and record.servers == self._local.identity()

    def _refusal(self, record: HostRecord) -> ShardfleetError:
        if record.endpoint is None:
            return UnreachableError(
                f"{record.who} is working on this run, with servers that only its own commands can reach.",
                "Give this command there. For hosts to work on one run together, start each with "
                "`shardfleet run RUN --share`.",
            )
        ours = f"has {self._watch.secret.fingerprint}" if self._watch.secret else "has none"
        return UsageError(
            f"{record.who} serves this run under the secret whose fingerprint is "
            f"{one_line(record.endpoint.fingerprint)[:12]}, and this host {ours}.",
            f"Give every host the same SHARDFLEET_SECRET, or the same {secret_file()}.",
        )

    def await_turn(self, *, patient: bool, outage_patience: float = 0) -> None:
        """Wait until no host is in the way. If not `patient`, one that shows life is an error."""
        told_of = None
        while record := patiently(self._host_in_the_way, outage_patience):
            refusal = self._refusal(record)
            if self._watch.has_beaten and (not patient or record.endpoint):
                raise refusal
            if patient and told_of != record.servers:
                told_of = record.servers
                hint = "" if record.endpoint else " To work together, start each with `run --share`."
                log.warning("%s%s Waiting until it ends or goes silent.", refusal.cause, hint)
            time.sleep(2 * self._watch.short_interval)

    @contextmanager
    def access(self, patience: float | None = None, keep: ExitStack | None = None) -> Iterator[ServerAccess]:
        """The run's servers, started if need be. RabbitMQ may still be booting.

        Raises DisplacedError if it is not this command's turn. Local servers stay up for as long as `keep` does.
        """
        watch = self._watch
        if self._host_in_the_way():
            raise DisplacedError
        is_shared_by_others = (
            watch.record is not None and watch.record.endpoint is not None and not watch.is_vacant
        )
        if self._shares or is_shared_by_others:
            with self._shared_access(
                self._settings.connect_timeout if patience is None else patience
            ) as access:
                yield access
            return
        at_work = self._live_record()
        needs_rabbit = not at_work.queue_in_redis if at_work else self._is_for_others
        with use_servers(log.info, wait=False, needs_rabbit=needs_rabbit) as urls:
            urls = _as_recorded(urls, at_work)
            if self._settings.urls:
                yield ServerAccess(urls)
                return
            if keep:
                keep.enter_context(self._local.use_if_running())
            with Ledger(urls) as server:
                local = LocalAccess(replace(urls, by_record=True), self._local.identity(), watch, server)
                with local.open():
                    yield local

    def _shared_access(self, patience: float) -> AbstractContextManager[ServerAccess]:
        from shardfleet.servers.shared.shared_access import (  # cryptography is slow to import
            Hosting,
            shared_access,
        )

        if not (self._shares and self._serve_metrics):
            return shared_access(self._watch, None, patience)
        hosting = Hosting(ensure_servers_installed(log.info), self._serve_metrics)
        if self._watch.records.run() is None:
            self._watch.records.store.prepare()
        return shared_access(self._watch, hosting, patience)

    @contextmanager
    def claimed(self) -> Iterator[ServerAccess]:
        """Like `access`, for a command that changes the run and would not wait for another host to finish."""
        with ExitStack() as stack:
            while True:
                self.await_turn(patient=False)
                try:
                    access = stack.enter_context(self.access())
                    access.claim()
                    break
                except DisplacedError:
                    stack.close()
            yield access

    @contextmanager
    def running(self) -> Iterator[ServerUrls | None]:
        """The servers that hold the run, if they can be had without starting anything."""
        watch = self._watch
        record = self._live_record()
        if record is None or self._is_local(record):
            with running_servers() as urls:
                yield urls and _as_recorded(urls, record)
        elif record.endpoint and watch.secret and watch.shares_secret(record):
            from shardfleet.servers.shared.relay import Relay  # cryptography is slow to import

            with Relay(watch.secret, self._settings.connect_timeout) as relay:
                relay.lead_to(record.servers, record.endpoint)
                is_reached = wait_until(lambda: probes.rabbit_answers(relay.ports["amqp"]), _LOOKING_PATIENCE)
                if not is_reached and self.host_at_work():
                    log.warning("%s", out_of_reach(record))
                yield relay.urls if is_reached else None
        else:
            if record.endpoint:
                log.warning("%s", self._refusal(record))
            yield None

    def host_at_work(self) -> HostRecord | None:
        """A quick opinion, for messages: its record is recent by our clock, or changes within a few beats."""
        watch = self._watch
        try:
            record = self._live_record()
            if record is None or abs(time.time() - record.at) < record.stale_after:
                return record
            deadline = time.monotonic() + 2.5 * beat_interval(record.stale_after)
            while watch.look() == record and time.monotonic() < deadline:
                time.sleep(watch.short_interval)
        except StoreError:
            return None
        return watch.record if watch.record != record else None

    def is_out_of_reach(self) -> bool:
        """Whether a host is at work whose servers this command cannot use."""
        return self._host_in_the_way() is not None and self.host_at_work() is not None


def _as_recorded(urls: ServerUrls, record: HostRecord | None) -> ServerUrls:
    """A run that is at work keeps its queue where it is."""
    return urls.with_the_queue_in_redis() if record and record.queue_in_redis else urls
