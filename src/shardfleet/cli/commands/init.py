"""`init`."""

from pathlib import Path
from typing import Annotated

import typer

from shardfleet.cli.terminal import show


def init(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="project, compose, slurm, kubernetes or schema.")
    ] = "project",
    example: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start from a ready handler, such as classify_images.")
    ] = None,
    run: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The run file, if this folder has several.")
    ] = None,
    pool: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With compose or kubernetes: a standing pool, for any run."),
    ] = None,
) -> None:
    """Write starter files into this folder. Files that exist are left as they are.

    \b
    Examples:
      shardfleet init
      shardfleet init --example transcribe
      shardfleet init slurm
      shardfleet init compose --pool gpus
    """
    from shardfleet.cli.starters.writer import start

    started = start(Path.cwd(), kind, example, run, pool)
    tops = dict.fromkeys("".join(name.partition("/")[:2]) for name in started.written)
    show([f"Wrote {', '.join(tops)}"] if tops else ["Wrote nothing."])
    if started.kept:
        show([f"Kept yours: {', '.join(started.kept)}"])
    show([started.advice, *(f"  {command}" for command in started.commands)])
