"""Giving up on a broker that cannot answer."""

import psutil
import pytest

from shardfleet.queue.opening import open_broker
from shardfleet.queue.rabbit.connection import Connection
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import BrokerError
from tests.support.waiting import wait_for


def links_to(node):
    return [
        link for link in psutil.Process().net_connections() if link.raddr and link.raddr.port == node.port
    ]


@pytest.mark.parametrize(
    ("trouble", "ending"), [("silent", "abandon"), ("silent", "close"), ("blocked", "close")]
)
def test_the_socket_is_dropped_without_a_handshake(own_rabbit, servers, trouble, ending):
    broker = open_broker(ServerUrls(own_rabbit.url, servers.redis))
    connection = broker.connect()
    connection.channel()
    if trouble == "silent":
        own_rabbit.pause()
    else:
        own_rabbit.raise_disk_alarm()
        wait_for(broker.alarm, "the alarm")
    assert links_to(own_rabbit)
    connection.abandon(BrokerError("Given up.")) if ending == "abandon" else connection.close()
    wait_for(lambda: not links_to(own_rabbit), "the socket to close", 10)
    assert connection.error.cause in ("Given up.", "The connection to RabbitMQ was closed.")


def test_a_connection_that_never_opens_is_dropped(own_rabbit, monkeypatch):
    monkeypatch.setattr("shardfleet.queue.rabbit.connection.CALL_TIMEOUT", 0.2)
    own_rabbit.pause()
    with pytest.raises(BrokerError, match="did not answer"):
        Connection(own_rabbit.url, None, 30)
    wait_for(lambda: not links_to(own_rabbit), "the socket to close", 5)
