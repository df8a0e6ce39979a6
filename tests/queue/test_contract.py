"""What a run relies on its queue for, on RabbitMQ and on Redis alike."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pytest

from shardfleet.queue.base import MissingQueueError, Outgoing, ack, give_back
from shardfleet.queue.opening import open_broker, subscribe
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import BrokerError
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

HOLDER = """
import sys, time
from shardfleet.queue.opening import subscribe
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls

urls, queues = ServerUrls(*sys.argv[1:3]), Queues(sys.argv[3])
subscribe(urls, queues, 600, lambda deliveries: print("held", flush=True)).set_window(1)
time.sleep(600)
"""


class RunsQueue(ExitStack):
    def __init__(self, urls):
        super().__init__()
        self.urls = urls
        self.names = Queues(os.urandom(8).hex())
        self.broker = self.enter_context(open_broker(urls))

    def declare(self, *names):
        self.broker.declare(self.names, names)
        for name in names:
            self.callback(self.broker.delete, name)

    def send(self, *bodies, to=None, urgent=False):
        messages = [Outgoing(to or self.names.work, body, urgent=urgent) for body in bodies]
        assert [message for piece in self.broker.publish(messages) for message in piece] == messages

    def take(self, window, urls=None, heartbeat=30):
        deliveries = []
        subscription = subscribe(urls or self.urls, self.names, heartbeat, deliveries.extend)
        self.enter_context(closing(subscription)).set_window(window)
        return subscription, deliveries

    def link(self):
        """A link that can be broken, and the URLs that lead through it."""
        link = self.enter_context(Proxy(self.urls.amqp))
        return link, ServerUrls(link.url, link.url if self.urls.queue_in_redis else self.urls.redis)

    def await_depth(self, depth):
        wait_for(lambda: self.broker.depth(self.names.work) == depth, f"{depth} waiting messages")


@pytest.fixture(params=["rabbit", "redis"])
def queue(request, servers):
    with RunsQueue(servers if request.param == "rabbit" else servers.with_the_queue_in_redis()) as queue:
        queue.declare(queue.names.work)
        yield queue


def bodies(deliveries, count):
    wait_for(lambda: len(deliveries) >= count, f"{count} deliveries")
    return [delivery.body for delivery in deliveries]


def test_messages_arrive_whole_and_in_order(queue):
    sent = [b"", bytes(range(256)), os.urandom(2 * 1024 * 1024), *(b"%d" % number for number in range(600))]
    queue.send(*sent)
    queue.await_depth(len(sent))
    subscription, deliveries = queue.take(len(sent))
    assert bodies(deliveries, len(sent)) == sent
    ack(deliveries)
    wait_for(lambda: subscription.holding == 0, "the acks")


def test_a_window_is_filled_and_refilled_and_never_passed(queue):
    queue.send(b"a", b"b", b"c", b"d")
    _, deliveries = queue.take(2)
    assert bodies(deliveries, 2) == [b"a", b"b"]
    queue.await_depth(2)
    ack(deliveries[:1])
    assert bodies(deliveries, 3) == [b"a", b"b", b"c"]
    queue.await_depth(1)


def test_a_new_window_counts_on_top_of_what_is_held(queue):
    queue.send(b"a", b"b", b"c")
    subscription, deliveries = queue.take(1)
    bodies(deliveries, 1)
    subscription.set_window(1)
    assert bodies(deliveries, 2) == [b"a", b"b"]
    queue.await_depth(1)


def test_an_urgent_message_overtakes(queue):
    queue.send(b"a", b"b", b"c")
    queue.send(b"urgent", urgent=True)
    _, deliveries = queue.take(4)
    assert b"urgent" in bodies(deliveries, 4)[:2]


def test_a_delayed_message_comes_back_and_not_early(queue):
    delayed = queue.names.after(0.25)
    queue.declare(delayed)
    _, deliveries = queue.take(1)
    sent_at = time.monotonic()
    queue.send(b"later", to=delayed)
    assert bodies(deliveries, 1) == [b"later"]
    assert time.monotonic() - sent_at > 0.24


def test_what_is_given_back_or_left_unacked_is_delivered_again(queue):
    queue.send(b"acked", b"given back", b"left")
    first, held = queue.take(3)
    bodies(held, 3)
    ack(held[:1])
    give_back(held[1:2])
    assert bodies(held, 4)[3] == b"given back"
    first.close()
    queue.await_depth(2)
    _, deliveries = queue.take(3)
    assert sorted(bodies(deliveries, 2)) == [b"given back", b"left"]


def test_a_killed_holders_message_goes_to_another_with_no_wait_for_heartbeats(queue):
    queue.send(b"job")
    words = [sys.executable, "-c", HOLDER, queue.urls.amqp, queue.urls.redis, queue.names.run_id]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as holder:
        said = holder.stdout.readline()
        holder.kill()
    assert said == b"held\n"
    _, deliveries = queue.take(1)
    assert bodies(deliveries, 1) == [b"job"]


def test_a_silent_holders_message_goes_to_another(queue):
    link, through_it = queue.link()
    queue.send(b"job")
    _, held = queue.take(1, through_it, heartbeat=1)
    bodies(held, 1)
    link.blackhole()
    _, deliveries = queue.take(1)
    assert bodies(deliveries, 1) == [b"job"]
    link.cut()


def test_an_old_tag_is_never_acked_on_a_new_channel(queue):
    link, through_it = queue.link()
    queue.send(b"job")
    subscription, deliveries = queue.take(1, through_it)
    bodies(deliveries, 1)
    link.cut()
    wait_for(lambda: not deliveries[0].live, "the cut to be seen")
    link.restore()
    bodies(deliveries, 2)
    old, new = deliveries
    assert old.tag == new.tag
    ack([old])
    subscription.close()
    queue.await_depth(1)


def test_a_purge_spares_what_is_held(queue):
    queue.send(b"held", b"waiting")
    subscription, deliveries = queue.take(1)
    bodies(deliveries, 1)
    queue.broker.purge(queue.names.work)
    queue.await_depth(0)
    subscription.close()
    queue.await_depth(1)


def test_a_missing_queue_is_told_and_is_consumed_once_it_is_back(queue):
    work = queue.names.work
    queue.broker.delete(work)
    assert queue.broker.depth(work) is None
    assert queue.broker.missing(queue.names) == list(queue.names.arguments)
    with pytest.raises(MissingQueueError):
        queue.send(b"lost")
    subscription, deliveries = queue.take(1)
    wait_for(lambda: isinstance(subscription.error, MissingQueueError), "the error")
    queue.declare(work)
    queue.send(b"job")
    assert bodies(deliveries, 1) == [b"job"]


def test_a_server_out_of_reach_is_an_error_without_its_password(queue):
    link, through_it = queue.link()
    link.cut()
    with open_broker(through_it) as broker, pytest.raises(BrokerError) as raised:
        broker.ping()
    password = queue.urls.amqp.partition("@")[0].rpartition(":")[2]
    assert password not in str(raised.value)
