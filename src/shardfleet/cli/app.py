"""The `shardfleet` command."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, NoReturn

import typer

from shardfleet.cli.signals import unwind_on_signals
from shardfleet.cli.terminal import show, start_logging, tell
from shardfleet.spec.errors import ExitStatus, ShardfleetError

# Each command, with its module in `commands`. A group of commands has a module of its own name.
_COMMANDS = {
    "init": "init", "run": "work", "try": "trial", "plan": "work", "publish": "work", "consume": "work",
    "monitor": "monitor", "status": "inspection", "ui": "page", "report": "page", "failures": "inspection",
    "logs": "inspection", "verify": "inspection", "doctor": "inspection", "retry": "control", "redo": "control",
    "pause": "control", "resume": "control", "cancel": "control", "services": "services", "fleet": "fleet",
}  # fmt: skip
_GROUPS = ("services", "fleet")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show([f"shardfleet {version('shardfleet')}"])
        raise typer.Exit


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


def app_for(first_word: str = "") -> typer.Typer:
    """If the word names a command, the app has just that one. Building all of them takes a tenth of a second."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_overview)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module = import_module(f"shardfleet.cli.commands.{_COMMANDS[name]}")
        if name in _GROUPS:
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, f"{name}_" if iskeyword(name) else name))
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    gc.set_threshold(200_000)  # commands make millions of small objects, and almost no cycles
    atexit.register(gc.freeze)  # or leaving would take a tenth of a second
    unwind_on_signals()
    start_logging()
    words = sys.argv[1:] if arguments is None else arguments
    try:
        app_for(*words[:1])(args=arguments, prog_name="shardfleet")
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
