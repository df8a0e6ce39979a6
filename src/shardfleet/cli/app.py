"""The `shardfleet` command."""

import atexit
import gc
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from shardfleet.cli.commands import control, fleet, init, inspection, monitor, page, services, trial, work
from shardfleet.cli.signals import unwind_on_signals
from shardfleet.cli.terminal import show, start_logging, tell
from shardfleet.spec.errors import ExitStatus, ShardfleetError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show([f"shardfleet {version('shardfleet')}"])
        raise typer.Exit


@app.callback()
def _overview(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run one Python function over thousands of shards, on GPUs that are shared, rented or unreliable.

    \b
    Examples:
      shardfleet init
      shardfleet try --handler h.py:f --input 'in/*.txt' --output out
      shardfleet run --handler h.py:f --input 'in/*.txt' --output out
      shardfleet status out
    """


for _command in (
    init.init, work.run, trial.try_, work.plan, work.publish, work.consume, monitor.monitor,
    inspection.status, page.ui, page.report, inspection.failures, inspection.logs, inspection.verify, inspection.doctor,
    control.retry, control.redo, control.pause, control.resume, control.cancel,
):  # fmt: skip
    app.command(_command.__name__.rstrip("_"))(_command)
app.add_typer(services.app, name="services")
app.add_typer(fleet.app, name="fleet")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    gc.set_threshold(200_000)  # commands make millions of small objects, and almost no cycles
    atexit.register(gc.freeze)  # or leaving would take a tenth of a second
    unwind_on_signals()
    start_logging()
    try:
        app(args=arguments, prog_name="shardfleet")
    except ShardfleetError as error:
        tell(f"Error: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
    except SystemExit as leaving:
        if leaving.code == ExitStatus.INTERRUPTED:
            tell("Interrupted. Finished work is kept; repeat the command to go on.")
        raise
    sys.exit(ExitStatus.OK)
