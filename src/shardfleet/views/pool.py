"""How runs stand in their pools: why they wait, their places in line, and how many consumers they could use."""

import math
import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.pool_ledger import pools_on
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.pool import Wait
from shardfleet.spec.status import RunState, RunStatus
from shardfleet.text.display import one_line
from shardfleet.text.units import plural

_WORTH_A_CONSUMER = 60.0  # seconds of work


def look_up_waits(server: Ledger, statuses: Sequence[RunStatus]) -> None:
    """Fill in why these runs wait, which takes a look at the others in their pools."""
    names = {status.pool.name for status in statuses if status.pool and _waits(status)}
    if not names:
        return
    pools = pools_on(server)
    given = {status.run_id for status in statuses}
    others = [
        RunLedger(server, run_id).status(failures=0, events=1)
        for run_id, ticket in pools.tickets.items()
        if ticket.pool in names and run_id not in given
    ]
    explain_waits([*statuses, *filter(None, others)], {host.pool for host in pools.hosts.values()})


def explain_waits(statuses: Iterable[RunStatus], pools_with_hosts: Collection[str]) -> None:
    """Give it all the open runs of each pool, with steps on their own. No I/O."""
    in_pools = sorted((status for status in statuses if status.ticket), key=_order_in_line)
    served = {_group_of(status) for status in in_pools if any(status.lent.values())}
    lines: dict[str, list[str]] = {}
    for status in filter(_waits, in_pools):
        standing = status.pool
        assert standing is not None
        standing.wait, standing.why = _reason(status, standing.name in pools_with_hosts)
        if standing.wait == Wait.IN_LINE and _group_of(status) in served:
            standing.wait = standing.why = None  # a step that awaits its turn
        elif standing.wait == Wait.IN_LINE:
            line = lines.setdefault(standing.name, [])
            if _group_of(status) not in line:
                line.append(_group_of(status))
            standing.place = line.index(_group_of(status)) + 1
            standing.why = f"number {standing.place} in line: {standing.why}"


def _waits(status: RunStatus) -> bool:
    return status.state == RunState.RUNNING and status.shards.queued > 0 and not status.live_consumers


def _order_in_line(status: RunStatus) -> tuple[int, float]:
    assert status.ticket is not None
    return -status.ticket.priority, status.ticket.published_at


def _group_of(status: RunStatus) -> str:
    return posixpath.dirname(status.output) if status.step else status.output


def _reason(status: RunStatus, has_hosts: bool) -> tuple[Wait, str]:
    assert status.pool is not None
    pool = one_line(status.pool.name)
    preparing = [one for one in status.hindrances.values() if one.kind == Wait.PREPARING]
    if any(status.lent.values()):
        return Wait.HANDOVER, "starting on a card, once any other run's shard there has ended"
    if not has_hosts:
        return Wait.NO_HOSTS, f"the pool has no host. Start one with `shardfleet consume --pool {pool}`"
    if preparing:
        return Wait.PREPARING, f"a host is {one_line(preparing[0].text)}"
    if status.lent.keys() - status.hindrances.keys():
        return Wait.IN_LINE, "the cards that suit it serve runs of its own priority or a higher one"
    if not status.hindrances:
        return Wait.PREPARING, "no host has taken it in yet"
    [(commonest, count)] = Counter(status.hindrances.values()).most_common(1)
    host = next(host for host, one in status.hindrances.items() if one == commonest).partition("/")[0]
    hosts = host if count == 1 else f"{host} and {plural(count - 1, 'other host')}"
    return Wait.REFUSED, one_line(f"{hosts} cannot serve it: {' '.join(commonest.text.split())}")


def consumers_wanted(status: RunStatus) -> int:
    """One for each minute of work that is left, with no more than the shards and no fewer than are at work.

    A run that every host refuses keeps one, to try it again.
    """
    at_work = len(status.lease_holders & {consumer.id for consumer in status.live_consumers})
    if status.state != RunState.RUNNING:
        return at_work
    if status.pool and status.pool.wait == Wait.REFUSED:
        return 1
    left = status.shards.queued + status.shards.running
    worthwhile = math.ceil(left * (status.seconds_a_shard or _WORTH_A_CONSUMER) / _WORTH_A_CONSUMER)
    return max(min(left, worthwhile), at_work, 1)
