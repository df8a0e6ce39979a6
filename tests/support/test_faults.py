"""The faults that other tests rely on really happen."""

import signal
import uuid

import boto3
import pika
import pytest
import redis

from tests.support.proxy import Proxy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*BlockingConnection:DeprecationWarning")]


def channel_to(url):
    channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
    channel.confirm_delivery()
    return channel


def new_queue(channel):
    queue = f"shardfleet.{uuid.uuid4().hex}"
    channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "quorum"})
    return queue


def test_shared_servers_answer(servers):
    assert channel_to(servers.amqp).is_open
    assert redis.Redis.from_url(servers.redis).ping()


def test_a_disk_alarm_blocks_publishers_until_it_is_cleared(own_rabbit):
    channel = channel_to(f"{own_rabbit.url}?blocked_connection_timeout=0.2")
    queue = new_queue(channel)
    own_rabbit.raise_disk_alarm()
    with pytest.raises(pika.exceptions.ConnectionBlockedTimeout):
        channel.basic_publish("", queue, b"blocked")
    own_rabbit.clear_disk_alarm()
    channel_to(f"{own_rabbit.url}?blocked_connection_timeout=5").basic_publish("", queue, b"accepted")


def test_a_queue_created_just_before_a_kill_works_afterwards(own_rabbit):
    queue = new_queue(channel_to(own_rabbit.url))
    own_rabbit.restart(signal.SIGKILL)
    channel = channel_to(own_rabbit.url)
    channel.basic_publish("", queue, b"job")
    assert channel.basic_get(queue)[2] == b"job"


def test_redis_rolls_back_to_a_snapshot(own_redis):
    own_redis.client().set("step", 1)
    snapshot = own_redis.snapshot()
    own_redis.client().set("step", 2)
    own_redis.restart(signal.SIGKILL)
    assert own_redis.client().get("step") == b"2"
    own_redis.roll_back(snapshot)
    assert own_redis.client().get("step") == b"1"


def test_a_paused_redis_is_silent_until_resumed(own_redis):
    own_redis.pause()
    with pytest.raises(redis.TimeoutError):
        redis.Redis.from_url(own_redis.url, socket_timeout=0.2).ping()
    own_redis.resume()
    assert own_redis.client().ping()


def test_the_proxy_cuts_swallows_and_restores(own_redis):
    with Proxy(own_redis.url) as proxy:
        client = redis.Redis.from_url(proxy.url, socket_timeout=0.5)
        assert client.ping()
        proxy.cut()
        with pytest.raises(redis.ConnectionError):
            client.ping()
        proxy.blackhole()
        with pytest.raises(redis.TimeoutError):
            client.ping()
        proxy.restore()
        assert client.ping()


def test_a_bucket_is_reached_through_the_standard_variables(bucket):
    listing = boto3.session.Session().client("s3").list_objects_v2(Bucket=bucket.removeprefix("s3://"))
    assert listing["KeyCount"] == 0
