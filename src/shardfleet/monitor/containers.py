"""Restarting the container of a consumer whose supervisor has gone silent too."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from shardfleet.monitor.monitor import Restarter
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.errors import UsageError
from shardfleet.spec.status import ConsumerState, ConsumerStatus, RunStatus


def succeeds(live: ConsumerStatus, stale: ConsumerStatus) -> bool:
    """For two consumers with one host name: whether the live one is from a later start of that container."""
    spaces = (live.pid_space, stale.pid_space)
    return live.slot == stale.slot or (all(spaces) and spaces[0] != spaces[1])


def unless_alive(restart: Callable[[str], bool], server: Ledger) -> Restarter:
    """Docker starts a crashed container again long before its old consumer is stale. That one is left to work."""

    def restarter(stale: ConsumerStatus) -> bool:
        runs = dict(_open_runs(server))
        neighbours = [one for run in runs.values() for one in run.consumers if one.host == stale.host]
        live = [one for one in neighbours if one.state != ConsumerState.STALE]
        if not live:
            return restart(stale.host)
        if any(one.id != stale.id and succeeds(one, stale) for one in live):
            for run_id, run in runs.items():
                if any(one.id == stale.id and one.state == ConsumerState.STALE for one in run.consumers):
                    text = f"{stale.id} died with its container, which has started again."
                    RunLedger(server, run_id).retire(stale.id, text)
        return False

    return restarter


def _open_runs(server: Ledger) -> Iterator[tuple[str, RunStatus]]:
    for run_id in server.run_ids(ended=False):
        with suppress(UsageError):  # a newer release's run
            if status := RunLedger(server, run_id).status(failures=0, events=1):
                yield run_id, status
