"""What a publish to a pool adds: a snapshot, made before anything is changed, and a ticket at the end."""

import getpass
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from shardfleet.output.records import records_of
from shardfleet.planning.stores import RunStores
from shardfleet.pool import tickets
from shardfleet.pool.dependencies import pins_for, requirements_of
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.pool_ledger import pools_on
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.connections import connected
from shardfleet.servers.shared.secret import Secret, secret_file
from shardfleet.snapshot import archive
from shardfleet.snapshot.archive import DependencyLock, Snapshot
from shardfleet.spec.errors import ShardfleetError, UsageError
from shardfleet.spec.pool import PoolHostReport, Ticket
from shardfleet.spec.run import Run
from shardfleet.spec.status import RunState
from shardfleet.spec.steps import naming_the_step
from shardfleet.text import locations
from shardfleet.text.display import one_line
from shardfleet.text.redaction import secrets_among, secrets_in

MAX_SNAPSHOT_SIZE = 20 * 1024**2
_SHORTEST_SECRET = 12  # in a variable. A shorter value may be any word of the code


def snapshot_for(run: Run, urls: ServerUrls, *, afresh: bool) -> Snapshot:
    """Raises for all that the pool would not take. Unless it is made `afresh`, the last publish's locks stay."""
    assert run.pool is not None
    secret = tickets.pool_secret()
    with Ledger(urls) as server:
        hosts = list(pools_on(server).only(run.pool).hosts.values())
    _require_the_pools_key(run.pool, hosts, secret)
    python = min((host.python for host in hosts), default=sys.version_info[:2])
    known = [] if afresh else _earlier_locks(run, secret)
    locks: list[DependencyLock | None] = []
    for step in run.served_runs:
        with naming_the_step(step.step):
            locks.append(_lock_for(requirements_of(step), [*known, *locks], python))
    return archive.pack(run, MAX_SNAPSHOT_SIZE, _secrets_at_hand(run), locks=locks)


def _require_the_pools_key(pool: str, hosts: Sequence[PoolHostReport], secret: Secret) -> None:
    if hosts and all(host.fingerprint != secret.fingerprint for host in hosts):
        raise UsageError(
            f"The pool {pool} has the key {one_line(hosts[0].fingerprint)[:12]}, "
            f"and this command has {secret.fingerprint}, so it would not run this.",
            f"Set SHARDFLEET_SECRET as it is on the pool's hosts, or copy their {secret_file()}.",
        )


def _lock_for(
    requirements: list[str], known: Sequence[DependencyLock | None], python: tuple[int, int]
) -> DependencyLock | None:
    if not requirements:
        return None
    same = (lock for lock in known if lock and lock.requirements == requirements)
    return next(same, None) or DependencyLock(requirements, pins_for(requirements, python))


def _earlier_locks(run: Run, secret: Secret) -> list[DependencyLock | None]:
    """So that one output is made with one set of versions. Those of a blocked run may be what blocked it."""
    steps = [records_of(step) for step in run.served_runs]
    stops = filter(None, (records.stop() for records in steps))
    record = steps[0].run()
    if record is None or record.ticket is None or any(stop.state == RunState.BLOCKED for stop in stops):
        return []
    with suppress(ShardfleetError):
        if not tickets.flaw_in(record.ticket, record.run_id, secret):
            return archive.stored_locks(records_of(run.outer_location).store, record.ticket.snapshot)
    return []


def _secrets_at_hand(run: Run) -> dict[str, str]:
    found = {value: name for value, name in secrets_in(os.environ).items() if len(value) >= _SHORTEST_SECRET}
    for step in run.served_runs:
        words = [
            step.arguments,
            step.command,
            step.sidecar and step.sidecar.command,
            step.llm and step.llm.url,
        ]
        found |= dict.fromkeys(secrets_among(words), "a param or an argument")
        signed = [place for _, place in step.data_locations if locations.unsigned(place) != place]
        found |= dict.fromkeys(signed, "a signed URL")
    return found


def enter_pool(run: Run, snapshot: Snapshot, urls: ServerUrls) -> None:
    """Once every step is published."""
    assert run.pool is not None
    archive.upload(records_of(run.outer_location).store, snapshot)
    steps = {records_of(step).require_run().run_id: step for step in run.served_runs}
    ticket = Ticket(
        pool=run.pool,
        output=run.outer_location,
        snapshot=snapshot.sha256,
        runs={run_id: step.output_location for run_id, step in steps.items()},
        priority=run.priority,
        owner=_user(),
        published_at=time.time(),
    )
    ticket = tickets.signed(ticket, tickets.pool_secret())
    with connected(urls) as (server, broker):
        for run_id, step in steps.items():
            stores = RunStores(records_of(step), RunLedger(server, run_id), broker)
            with stores.locked():
                tickets.present(stores, ticket)


def _user() -> str:
    try:
        return one_line(getpass.getuser())[:64]
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())
