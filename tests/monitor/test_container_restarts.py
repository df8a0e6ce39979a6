"""Which stale consumers cost their container a restart."""

import pytest

from shardfleet.monitor.containers import unless_alive
from shardfleet.queue.ledger.client import Ledger
from tests.views.metrics.ledgers import enter_consumer, enter_run
from tests.views.metrics.readings import consumer

STALE = consumer(0, host="box", slot="box/7/0", pid_space="first")


@pytest.mark.parametrize(
    ("other", "restarted", "buried"),
    [
        pytest.param({"host": "another"}, ["box"], False, id="nobody lives there"),
        pytest.param({"slot": "box/7/1"}, [], False, id="a sibling lives"),
        pytest.param({}, [], True, id="its place is taken"),
        pytest.param({"slot": "box/8/0", "pid_space": "second"}, [], True, id="the container is new"),
    ],
)
def test_a_container_with_a_live_consumer_is_left_alone(quiet_urls, other, restarted, buried):
    hosts = []
    with Ledger(quiet_urls) as server:
        ledger = enter_run(server, "r1")
        enter_consumer(ledger, STALE, silent_for=60)
        enter_consumer(ledger, STALE.model_copy(update={"id": "c1", **other}))
        unless_alive(hosts.append, server)(STALE)
        status = ledger.status()
    assert hosts == restarted
    assert (STALE.id not in {one.id for one in status.consumers}) == buried == bool(status.restarts)
