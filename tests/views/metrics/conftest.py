import re

import pytest

from tests.support.waiting import wait_for


@pytest.fixture
def start_monitor():
    def start(project, port=0):
        command = project.start("monitor", "--port", port)
        wait_for(lambda: "Metrics are at" in command.text or command.poll() is not None, "the monitor")
        [command.url] = re.findall(r"Metrics are at (\S+)/metrics", command.text)
        return command

    return start
