"""Picking the kind of queue. Each kind is imported only when it is used."""

from shardfleet.queue.base import Broker, Receive, Subscription
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls


def open_broker(urls: ServerUrls) -> Broker:
    if urls.queue_in_redis:
        from shardfleet.queue.in_redis.client import RedisBroker

        return RedisBroker(urls)
    from shardfleet.queue.rabbit.client import RabbitBroker

    return RabbitBroker(urls)


def subscribe(urls: ServerUrls, queues: Queues, heartbeat: int, receive: Receive) -> Subscription:
    """To the work queue. After up to three missed heartbeats, of so many seconds, its deliveries go to others."""
    if urls.queue_in_redis:
        from shardfleet.queue.in_redis.subscription import RedisSubscription

        return RedisSubscription(urls, queues, heartbeat, receive)
    from shardfleet.queue.rabbit.subscription import RabbitSubscription

    return RabbitSubscription(urls, queues.work, heartbeat, receive)
