"""Dramatiq, with confirms. It always acks late."""

import os

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.workload import compute_and_commit

url = os.environ["PEER_AMQP_URL"]
if heartbeat := os.environ.get("PEER_HEARTBEAT"):
    url += f"?heartbeat={heartbeat}"
dramatiq.set_broker(RabbitmqBroker(url=url, confirm_delivery=True))

send = dramatiq.actor(queue_name=os.environ["PEER_QUEUE"])(compute_and_commit).send
