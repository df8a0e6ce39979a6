"""`monitor`."""

import time
from contextlib import ExitStack
from typing import Annotated

import typer

from shardfleet.cli.signals import TerminatedError
from shardfleet.cli.terminal import tell

DEFAULT_PORT = 9410


def monitor(
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help=f"Default: {DEFAULT_PORT}. 0 takes any free port."),
    ] = None,
    bind: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. The metrics have no password.")
    ] = "127.0.0.1",
    restart_containers: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="Restart stale consumers' Docker containers, if they have LABEL."),
    ] = None,
) -> None:
    """Recover and restart stale consumers, for all runs. Serve /metrics and /healthz.

    \b
    Examples:
      shardfleet monitor
      shardfleet monitor --port 9411 --restart-containers team=speech
    """
    from shardfleet.fleet.providers.docker import ContainerRestarter
    from shardfleet.ledger.client import Ledger
    from shardfleet.monitor.containers import unless_alive
    from shardfleet.monitor.metrics_reader import ServerReader
    from shardfleet.monitor.metrics_server import MetricsServer, PortTakenError
    from shardfleet.monitor.monitor import Monitor
    from shardfleet.servers.access import use_servers

    try:
        with ExitStack() as stack:
            docker = None if restart_containers is None else ContainerRestarter(restart_containers)
            try:
                server = stack.enter_context(MetricsServer(bind, DEFAULT_PORT if port is None else port))
            except PortTakenError as error:
                if port is not None:
                    raise
                server = None  # a second monitor on one host is still of use as a standby
                tell(f"{error.cause} Going on without metrics. {error.fix}")
            urls = stack.enter_context(use_servers(tell))
            restarters = [unless_alive(docker.restart, stack.enter_context(Ledger(urls)))] if docker else []
            passes = stack.enter_context(Monitor(urls, restarters))
            tell(f"Monitoring {urls}")
            if server is not None:
                reader = stack.enter_context(ServerReader(urls))
                stack.enter_context(server.serving(reader.read, lambda: passes.healthy))
                tell(f"Metrics are at {server.url}/metrics")
            while True:
                time.sleep(1)
    except TerminatedError:
        tell("Stopped.")
