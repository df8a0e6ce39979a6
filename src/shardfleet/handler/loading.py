"""From a run's `handler` or `command` to something that takes a Shard."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, cast

from shardfleet.handler.command import Command
from shardfleet.model.errors import UsageError
from shardfleet.model.shard import Shard
from shardfleet.model.text import suggestion

Handler = Callable[[Shard], object]
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Found(NamedTuple):
    """A handler that has been imported and checked, but not built."""

    target: Callable[..., Any]
    arguments: Mapping[str, Any]
    code_hash: str


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours or the import system's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(
        (_OUR_FOLDER, "<frozen", *importlib.__path__)
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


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


def find(
    handler: str | None, command: Sequence[str] | None, arguments: Mapping[str, Any], base_dir: str
) -> Found:
    if handler is None:
        program = Command(command or (), arguments, base_dir)
        return Found(program, {}, _hash(program.scripts, program.words))
    where, _, name = handler.rpartition(":")
    path = handler_file(handler, base_dir)
    folder = os.path.dirname(path) if path else base_dir
    if folder not in sys.path:
        sys.path.insert(0, folder)
    already_loaded = set(sys.modules)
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
    check_signature(target, arguments)
    imported = [loaded for key, loaded in list(sys.modules.items()) if key not in already_loaded]
    return Found(target, arguments, _hash({module.__file__ or "", *_files_in(folder, imported)}))


def _files_in(folder: str, modules: Iterable[ModuleType]) -> Iterator[str]:
    """The user's own files, leaving out a virtual environment that lies among them."""
    for module in modules:
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module may load on getattr
        if (
            isinstance(file, str)
            and file.startswith(folder + os.sep)
            and "-packages" not in file[len(folder) :]
        ):
            yield file


def failed_to_load(handler: str, error: BaseException) -> UsageError:
    return UsageError(
        f"The handler {handler} failed to load:\n{users_traceback(error)}",
        "Mend it; `shardfleet try` runs it in the foreground.",
    )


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


def _hash(files: Iterable[str], words: Iterable[str] = ()) -> str:
    hasher = hashlib.sha256("\0".join(words).encode())
    for path in sorted(files):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                hasher.update(file.read())
    return hasher.hexdigest()[:16]


def check_signature(target: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    name = getattr(target, "__name__", "the handler")
    is_class = inspect.isclass(target)
    call: object = target
    if inspect.isclass(target):
        call = next(
            (vars(kind)["__call__"] for kind in inspect.getmro(target) if "__call__" in vars(kind)), None
        )
    if call is None:
        raise UsageError(f"The class {name} has no `__call__`.", "Add `def __call__(self, shard): ...`.")
    if inspect.iscoroutinefunction(call) or inspect.isgeneratorfunction(call):
        raise UsageError(
            f"{name} is async or a generator, so calling it would do nothing.",
            "Make it a plain function; it may call asyncio.run().",
        )
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return
    if not is_class:
        if not parameters or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
            raise UsageError(f"{name} takes no shard.", f"Write it as `def {name}(shard, ...)`.")
        parameters = parameters[1:]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        for key in sorted(arguments.keys() - named.keys()):
            raise UsageError(
                f"{name} does not accept `{key}`, which is in [params] or [tuning].",
                suggestion(key, named)
                or f"It accepts: {', '.join(named) or 'nothing else'}. Other keys go above the first [table].",
            )
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise UsageError(f"{name} needs `{key}`.", f"Add it under [params], or pass --param {key}=VALUE.")


def build(target: Callable[..., Any], arguments: Mapping[str, Any]) -> Handler:
    if inspect.isclass(target):
        return cast(Handler, target(**arguments))
    return functools.partial(target, **arguments)
