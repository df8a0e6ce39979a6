"""`monitor`."""

import time

from shardfleet.cli.signals import TerminatedError
from shardfleet.cli.terminal import tell


def monitor() -> None:
    """Recover and restart stale consumers, for all runs."""
    from shardfleet.monitoring.monitor import Monitor
    from shardfleet.servers.access import use_servers

    try:
        with use_servers(tell) as urls, Monitor(urls):
            tell(f"Monitoring {urls}")
            while True:
                time.sleep(1)
    except TerminatedError:
        tell("Stopped.")
