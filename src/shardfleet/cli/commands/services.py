"""`services`: the local RabbitMQ and Redis, and the Compose stack's."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from shardfleet.cli.terminal import show, tell

app = typer.Typer(no_args_is_help=True, help="Manage the local servers, or prepare Compose.")


@app.command()
def install() -> None:
    """Download the servers and start nothing, for hosts that will be offline. It also takes fixed builds."""
    from shardfleet.servers import flaws
    from shardfleet.servers.local.installer import refresh_servers

    prefix = refresh_servers(tell)
    for text in flaws.installed_flaws(prefix):
        tell(f"{text} No fixed build could be had.")
    versions = " and ".join(f"{server} {version}" for server, version in flaws.installed_versions(prefix))
    show([f"{versions} are in {prefix}"])


@app.command()
def up(
    public: Annotated[
        str | None, typer.Option(metavar="HOST", help="Also serve rented consumers at HOST, over TLS.")
    ] = None,
) -> None:
    """Start the local servers, and keep them up until `services down`."""
    from shardfleet.servers.services import services_up

    show([f"Running at {services_up(tell, public)}"])


@app.command()
def down(
    force: Annotated[bool, typer.Option("--force", help="Even while commands use them.")] = False,
) -> None:
    """Stop the local servers. Their data stays."""
    from shardfleet.servers.services import services_down

    show(["Stopped." if services_down(force) else "They were not running."])


@app.command()
def env(
    public: Annotated[bool, typer.Option("--public", help="For consumers on other machines.")] = False,
    compose: Annotated[bool, typer.Option("--compose", help="The Compose stack's servers.")] = False,
) -> None:
    """Print the export lines that name the servers, and the key of a Compose stack's pool.

    \b
    Examples:
      eval "$(shardfleet services env)"
      eval "$(shardfleet services env --compose)"
    """
    from shardfleet.servers.compose.stack import POOL, SECRET, Stack
    from shardfleet.servers.services import services_env, variables_for

    if compose:
        stack = Stack.find(Path.cwd())
        variables = variables_for(stack.consumer_urls() if public else stack.owner_urls())
        if POOL in stack.values:
            variables[SECRET] = stack.values[SECRET]
    else:
        variables = services_env(public)
    show(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


@app.command()
def configure(
    run: Annotated[str | None, typer.Option(metavar="FILE", help="The run that consumers serve.")] = None,
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Have them serve this pool instead.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="The one folder that containers may write to.")
    ] = None,
    gpus: Annotated[str | None, typer.Option(metavar="MAKER", help="nvidia, amd or none.")] = None,
    public: Annotated[
        str | None, typer.Option(metavar="HOST", help="Also serve consumers at HOST, over TLS; or none.")
    ] = None,
    socket: Annotated[
        bool | None,
        typer.Option("--socket/--no-socket", help="Let the monitor restart containers. It is root's power."),
    ] = None,
) -> None:
    """Write the Compose stack's .env and server configuration. Earlier passwords and choices are kept.

    \b
    Example:
      shardfleet services configure --run data/job/run.toml --gpus nvidia
    """
    from shardfleet.servers.compose import setup
    from shardfleet.servers.compose.stack import POOL, Stack

    stack = setup.configure(Stack.find(Path.cwd()), setup.StackOptions(run, data, gpus, public, socket, pool))
    served = f"the pool {stack.values[POOL]}" if POOL in stack.values else stack.values["SHARDFLEET_RUN"]
    if setup.SOCKET_OVERRIDE in stack.values["COMPOSE_FILE"].split(":"):
        tell("The monitor gets the Docker socket, which is as good as root here. --no-socket withholds it.")
    if stack.public_host:
        for text in setup.image_flaws(stack):
            tell(f"{text} Keep the public ports on a private network or behind an SSH tunnel.")
    show(
        [
            f"Configured {stack.folder / '.env'} for {served}",
            f"  Grafana     http://127.0.0.1:{stack.port('GRAFANA_PORT')}  (admin, and GRAFANA_PASSWORD in .env)",
            f"  Prometheus  http://127.0.0.1:{stack.port('PROMETHEUS_PORT')}",
            f"  Metrics     http://127.0.0.1:{stack.port('MONITOR_PORT')}/metrics",
            *([f"  Public      {stack.consumer_urls()}"] if stack.public_host else []),
        ]
    )
