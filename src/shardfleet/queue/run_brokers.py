"""The brokers of all the runs on one pair of servers, for those who watch them."""

from shardfleet.queue.base import Broker
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.urls import ServerUrls


class RunBrokers:
    """A run that began before RabbitMQ was started keeps its queue in Redis."""

    def __init__(self, urls: ServerUrls) -> None:
        self.usual = open_broker(urls)
        self._in_redis = self.usual if urls.queue_in_redis else open_broker(urls.with_the_queue_in_redis())

    def of(self, ledger: RunLedger) -> Broker:
        return self._in_redis if ledger.has_its_queue_in_redis() else self.usual

    def close(self) -> None:
        self.usual.close()
        self._in_redis.close()
