"""Commands that show the page."""

import logging
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardfleet.cli import invocation
from shardfleet.cli.flags import Keys, TargetArgument, load_target, takes_run_keys
from shardfleet.cli.terminal import show, tell
from shardfleet.spec.errors import UsageError

if TYPE_CHECKING:
    from shardfleet.output.records import Target
    from shardfleet.views.page.server import LivePage


def live_page(target: "Target | None" = None, token: str | None = None) -> "LivePage":
    from shardfleet.views.page.server import LivePage, is_not_the_pages

    for handler in logging.getLogger("shardfleet").handlers:
        handler.addFilter(is_not_the_pages)
    return LivePage(invocation.current.spelt_out, target, token)


@takes_run_keys(hidden=True)
def ui(
    keys: Keys,
    target: TargetArgument = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="Default: any free port.")] = 0,
    bind: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="Where to listen. Beyond loopback, the token travels unencrypted."
        ),
    ] = "127.0.0.1",
) -> None:
    """Serve a live page of a run, and print its address. With no RUN, of every run on the servers.

    \b
    Examples:
      shardfleet ui embed.toml
      shardfleet ui s3://bucket/vectors --port 8080
    """
    from shardfleet.output.pipeline import published_steps
    from shardfleet.output.records import records_of

    named = load_target(target, keys) if target or keys else None
    if isinstance(named, str) and not published_steps(named):
        records_of(named).require_run()
    with live_page(named).served(bind, port) as address:
        try:
            show([address])
            tell("Open that address. Ctrl-C stops the page, and not the run.")
            threading.Event().wait()
        except KeyboardInterrupt:
            tell("Stopped.")


@takes_run_keys(hidden=True)
def report(
    keys: Keys,
    target: TargetArgument = None,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="Such as report.html.")] = None,
) -> None:
    """Save the page as one HTML file, which opens offline. It holds logs and rows of output.

    \b
    Example:
      shardfleet report embed.toml report.html
    """
    from shardfleet.views.overview import OverviewReader
    from shardfleet.views.page.documents import run_page

    if "output" in keys and file is None:
        target, file = None, target
    if file is None:
        raise UsageError(
            "`report` needs a run and a file.", "Such as: shardfleet report run.toml report.html"
        )
    page = run_page(
        OverviewReader(load_target(target, keys)).look(), invocation.current.spelt_out, live=False
    )
    path = Path(file).expanduser()
    try:
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"{file} exists, and is not a page.", "Name another file, such as report.html.")
        path.write_bytes(page)
    except OSError as error:
        raise UsageError(
            f"Cannot write {file}: {error.strerror}.", "Name a file in a folder of yours."
        ) from None
    tell(f"Wrote {file}")
