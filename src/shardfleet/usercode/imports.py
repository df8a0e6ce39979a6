"""From a handler's name to the function or class that it stands for."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.text.display import suggestion
from shardfleet.usercode.tracebacks import users_traceback


class LoadError(UsageError):
    """The user's code failed, rather than one of our checks."""

    def __init__(self, cause: str, fix: str = "Mend it; `shardfleet try` runs it in the foreground.") -> None:
        super().__init__(cause, fix)


def handler_file(handler: str, base_dir: str) -> str | None:
    """The file that a `file.py:name` handler names, which must exist. None for `package.module:name`."""
    where = handler.rpartition(":")[0]
    if not where.endswith(".py"):
        return None
    path = os.path.normpath(os.path.join(base_dir, os.path.expanduser(where)))
    if not os.path.isfile(path):
        raise UsageError(
            f"The handler's file {path} does not exist.",
            "Correct `handler`. In a run file, its path is relative to the run file.",
        )
    return path


def resolve(handler: str, base_dir: str) -> Callable[..., Any]:
    """What a handler's name stands for."""
    where, _, name = handler.rpartition(":")
    path = handler_file(handler, base_dir)
    folder = os.path.dirname(path) if path else base_dir
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = _import_file(path) if path else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise failed_to_load(handler, error) from error
    try:
        target = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(
            f"{where} has no `{name}`.",
            suggestion(name, defined) or f"It defines: {', '.join(defined[:20]) or 'nothing callable'}.",
        ) from None
    if not callable(target):
        raise UsageError(f"{handler} is not a function or a class.", "Name one that takes a shard.")
    return target


def failed_to_load(handler: str, error: BaseException) -> LoadError:
    cause = f"The handler {handler} failed to load:\n{users_traceback(error)}"
    if isinstance(error, ModuleNotFoundError):
        return LoadError(
            cause, f"Install it for the Python that runs the handler, {sys.executable}, or correct its name."
        )
    return LoadError(cause)


def _import_file(path: str) -> ModuleType:
    # Its own name lets child processes (data loaders) import it again; a taken one, such as `json`, cannot be used.
    name = os.path.basename(path).removesuffix(".py")
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == path:
        return sys.modules[name]
    if name in sys.modules or "." in name:
        name = "_handler_" + name.replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compiled from source: cached bytecode misses a same-sized fix made within the same second.
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec", dont_inherit=True), vars(module))
    return module
