"""Restarting the container of a consumer whose supervisor has gone silent too."""

from shardfleet.fleet.docker import ContainerRestarter
from shardfleet.monitoring.monitor import Restarter


def container_restarter(label: str) -> Restarter:
    """Raises if the label is malformed or no Docker engine answers."""
    containers = ContainerRestarter(label)
    return lambda consumer: containers.restart(consumer.host)
