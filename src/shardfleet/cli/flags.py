"""Run-file keys as flags, and the RUN argument. Heavy imports wait until a command runs."""

import functools
import inspect
import json
import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardfleet.cli import invocation
from shardfleet.cli.key_help import KEYS, REPEATED
from shardfleet.spec.errors import UsageError
from shardfleet.text.redaction import keep_secret, secrets_among

if TYPE_CHECKING:
    from shardfleet.spec.run import Run

Keys = dict[str, Any]

RunArgument = Annotated[
    str | None,
    typer.Argument(metavar="RUN", help="A run file. Without one, use the flags.", show_default=False),
]
TargetArgument = Annotated[
    str | None, typer.Argument(metavar="RUN", help="A run file, or a run's output.", show_default=False)
]
GpusOption = Annotated[str | None, typer.Option(metavar="LIST", help="Use only these GPUs, such as 0,2-3.")]

_SOURCES = ("input", "manifest")  # keeping only the last of several would drop data


def _parameters(hidden: bool) -> list[inspect.Parameter]:
    def option(kind: Any, *names: str, **settings: Any) -> Any:
        return Annotated[kind | None, typer.Option(*names, hidden=hidden, show_default=False, **settings)]

    options = {
        key: option(
            list[str] if key in _SOURCES else str, f"--{key.replace('_', '-')}", metavar=shape, help=text
        )
        for key, (shape, text) in KEYS.items()
    }
    options |= {
        key: option(list[str], *names, metavar=shape, help=f"{text} Repeatable.")
        for key, (names, shape, text) in REPEATED.items()
    }
    options["step"] = Annotated[
        str | None, typer.Option("--step", metavar="NAME", help="Only this one of the run's steps.")
    ]
    options["backups"] = option(bool, "--backups/--no-backups", help="Race stragglers. Default: on.")
    return [
        inspect.Parameter(f"key_{key}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for key, annotation in options.items()
    ]


def takes_run_keys(*, hidden: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command every run-file key as a flag. It receives those that were used in its `keys` argument."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_keys(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in list(arguments) if name.startswith("key_")}
            given = {
                name.removeprefix("key_"): value for name, value in flags.items() if value not in (None, [])
            }
            invocation.current.flags = [
                word for key, value in given.items() for word in _as_typed(key, value)
            ]
            keys = {key: _parse(key, value) for key, value in given.items()}
            keep_secret(secrets_among(keys))
            command(keys=keys, **arguments)

        own = [
            p.replace(kind=p.KEYWORD_ONLY)
            for p in inspect.signature(command).parameters.values()
            if p.name != "keys"
        ]
        taken = {f"key_{parameter.name}" for parameter in own}  # as `redo --orphans` is
        parameters = own + [parameter for parameter in _parameters(hidden) if parameter.name not in taken]
        with_keys.__dict__["__signature__"] = inspect.Signature(parameters)
        with_keys.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_keys

    return decorate


def _as_typed(key: str, value: Any) -> list[str]:
    """The words by which a key's value was given."""
    flag = REPEATED[key].flags[0] if key in REPEATED else f"--{key.replace('_', '-')}"
    if isinstance(value, bool):
        return [flag if value else f"--no-{key}"]
    values = value if isinstance(value, list) else [value]
    return [word for one in values for word in (flag, one)]


def typed(text: str) -> Any:
    """The text as a number, boolean, list or table, where nothing is lost by it: `007` and `1.10` stay text."""
    try:
        value = json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, int | float) and "e" not in text.lower() and json.dumps(value) != text:
        return text
    too_large = isinstance(value, int | float) and not abs(value) < 2**63
    return text if value is None or too_large else value


def _parse(key: str, value: Any) -> Any:
    if key == "command":
        return _command_words(value)
    if key == "manifest":
        if len(set(value)) > 1:
            raise UsageError(
                "--manifest was given more than once.", "Join the manifests, or make a run of each."
            )
        return value[0]
    if key not in REPEATED or key in ("after", "dependencies"):
        return value
    table = {}
    for item in value:
        name, equals, text = item.partition("=")
        if not equals or not name.strip():
            flag = REPEATED[key].flags[0]
            shape = REPEATED[key].shape
            raise UsageError(f"{flag} {item!r:.80} is not {shape}.", f"Write it as {flag} {shape}.")
        table[name.strip()] = text.strip(" []").split(",") if key == "checks" else typed(text)
    if key == "sidecar" and isinstance(table.get("command"), str):
        table["command"] = _command_words(table["command"])
    return table


def _command_words(text: str) -> list[Any]:
    """From a JSON list, or from words as a shell would split them."""
    words = typed(text)
    if isinstance(words, list):
        return words
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"Cannot split --command into arguments: {error}.", "Check its quotes.") from None


def _from_here(keys: Keys) -> Keys:
    """Paths in flags are relative to the shell's folder, and not to the run file's."""

    def absolute(path: str) -> str:
        return path if "://" in path or not path else os.path.abspath(os.path.expanduser(path))

    keys = keys | {key: absolute(keys[key]) for key in ("manifest", "output") if key in keys}
    keys |= {key: list(map(absolute, keys[key])) for key in ("input", "after") if key in keys}
    if keys.get("handler", "").rpartition(":")[0].endswith(".py"):
        keys["handler"] = absolute(keys["handler"])
    if isinstance(keys.get("llm", {}).get("schema"), str):
        keys["llm"] = keys["llm"] | {"schema": absolute(keys["llm"]["schema"])}
    return keys


def load_run(path: str | None, keys: Keys) -> "Run":
    from shardfleet.spec.run import Run

    invocation.current.stage, invocation.current.has_handler = path, True
    if path is None and not keys:
        raise UsageError("No run was given.", "Give a run file, or --handler, --input and --output.")
    if path is None and "step" in keys:
        raise UsageError("--step names one of a run file's [steps].", "Give the run file.")
    if path is None:
        return Run.from_keys(keys)
    if "input" in keys and not path.endswith(".toml"):
        raise UsageError(
            f"`{path}` is not a run file.", "If the shell expanded a glob, quote it: --input 'in/*'."
        )
    if os.path.isdir(path) or path.startswith("s3://"):
        raise UsageError(
            f"{path} is not a run file, and this command needs the handler.", "Give the run file."
        )
    return Run.load(path, **_from_here(keys))


def load_target(path: str | None, keys: Keys) -> "Run | str":
    """The run if it was described in full, else its output location."""
    if path is None and "output" in keys and not keys.keys() & {"handler", "command", "llm"}:
        return _narrowed(str(keys["output"]), keys)
    if path is None or os.path.isfile(path) or path.endswith(".toml"):
        return load_run(path, keys)
    invocation.current.stage = path
    return _narrowed(path, keys)


def _narrowed(output: str, keys: Keys) -> str:
    if "step" not in keys:
        return output
    from shardfleet.output.pipeline import narrowed

    return narrowed(output, keys["step"])
