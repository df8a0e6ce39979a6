"""`services`: the local RabbitMQ and Redis."""

import shlex
from typing import Annotated

import typer

from shardfleet.cli.terminal import show, tell

app = typer.Typer(no_args_is_help=True, help="Start, stop or name the local RabbitMQ and Redis.")


@app.command()
def up(
    public: Annotated[
        str | None, typer.Option(metavar="HOST", help="Also serve rented consumers at HOST, over TLS.")
    ] = None,
) -> None:
    """Start the local servers, and keep them up until `services down`."""
    from shardfleet.servers.access import services_up

    show([f"Running at {services_up(tell, public)}"])


@app.command()
def down(
    force: Annotated[bool, typer.Option("--force", help="Even while commands use them.")] = False,
) -> None:
    """Stop the local servers. Their data stays."""
    from shardfleet.servers.access import services_down

    show(["Stopped." if services_down(force) else "They were not running."])


@app.command()
def env(
    public: Annotated[bool, typer.Option("--public", help="For consumers on other machines.")] = False,
) -> None:
    """Print the export lines that name the servers.

    \b
    Example:
      eval "$(shardfleet services env)"
    """
    from shardfleet.servers.access import services_env

    show(f"export {name}={shlex.quote(value)}" for name, value in services_env(public).items())
