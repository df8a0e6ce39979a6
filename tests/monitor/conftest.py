import re
from dataclasses import replace

import pytest

from tests.support.waiting import wait_for


@pytest.fixture
def quiet_urls(servers, own_redis):
    """The shared RabbitMQ, with a Redis that holds no other test's runs."""
    return replace(servers, redis=own_redis.url)


@pytest.fixture
def start_monitor():
    def start(project, port=0):
        command = project.start("monitor", "--port", port)
        wait_for(lambda: "Metrics are at" in command.text or command.poll() is not None, "the monitor")
        [command.url] = re.findall(r"Metrics are at (\S+)/metrics", command.text)
        return command

    return start
