"""`monitor`."""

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
    from shardfleet.api.monitor import monitor_forever

    chosen = DEFAULT_PORT if port is None else port
    try:
        monitor_forever(bind, chosen, restart_containers, needs_port=port is not None)
    except TerminatedError:
        tell("Stopped.")
