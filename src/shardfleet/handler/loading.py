"""From a run's `handler` or `command` to something that takes a Shard."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardfleet.handler.code_files import hash_of, own_files
from shardfleet.handler.command import Command, check_words
from shardfleet.handler.wire import Recipe, RowSetup, SidecarSetup
from shardfleet.host.gpu.fallback import refuse_cpu_fallback
from shardfleet.host.redaction import keep_secret, redact, secrets_among
from shardfleet.model.errors import UsageError
from shardfleet.model.placeholders import placeholders
from shardfleet.model.shard import Shard
from shardfleet.model.text import suggestion

if TYPE_CHECKING:
    from shardfleet.handler.sidecar import Sidecar
    from shardfleet.model.run import Run

T = TypeVar("T")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class LoadError(UsageError):
    """The user's code failed, rather than one of our checks."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Mend it; `shardfleet try` runs it in the foreground.")


class Found(NamedTuple):
    """A handler that has been imported and checked, but not built."""

    target: Callable[..., Any]
    arguments: Mapping[str, Any]
    code_hash: str
    prepare_arguments: Mapping[str, Any] = {}


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours or the import system's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(
        (_OUR_FOLDER, "<frozen", *importlib.__path__)
    ):
        frames = frames.tb_next
    return redact("".join(traceback.format_exception(type(error), error, frames)).rstrip())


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


def recipe_of(
    run: "Run",
    *,
    import_only: bool = False,
    rows: RowSetup | None = None,
    has_card: bool = False,
    thread_variables: Collection[str] = (),
) -> Recipe:
    """`thread_variables` are those that we have set. A server chooses its own threads."""
    sidecar = None
    if run.sidecar:
        sidecar = SidecarSetup(
            run.sidecar.command, run.sidecar.ready, run.stall_timeout, list(thread_variables)
        )
    return Recipe(
        run.handler, run.command, run.arguments, run.base_dir, run.checks, sidecar, run.shard_slots,
        has_card, import_only, (rows or RowSetup(run)) if run.by_rows else None, run.writes,
    )  # fmt: skip


@contextmanager
def opened(recipe: Recipe) -> Iterator["Handler"]:
    """The handler, built once its sidecar is ready. Both are closed afterwards."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # a fork is unsafe beside our threads
    if (recipe.rows.run.concurrency if recipe.rows else recipe.concurrency) > 1:
        from shardfleet.host.processes import raise_file_limit

        raise_file_limit()  # each call may have a connection
    with ExitStack() as stack:
        sidecar = None
        if recipe.sidecar:
            from shardfleet.handler.sidecar import Sidecar

            _check_sidecar(recipe)
            sidecar = stack.enter_context(closing(Sidecar(recipe.sidecar, recipe.arguments)))
        found = check(recipe)
        build = stack.enter_context(builder(found, recipe.rows))
        if sidecar and (ending := sidecar.await_ready()):
            raise LoadError(ending)
        try:
            handler = build(sidecar)
        except (Exception, SystemExit) as error:
            raise _failed_to_load(recipe.handler or "", error) from error
        stack.enter_context(closing(handler))
        if recipe.has_card and not sidecar:
            refuse_cpu_fallback(has_worked=False)
            handler.must_show_gpu_use = True
        yield handler


@contextmanager
def builder(found: Found, rows: RowSetup | None) -> Iterator[Callable[["Sidecar | None"], "Handler"]]:
    """A row handler's pipeline is at work from here on, so before the handler is built."""
    if rows is None:
        yield functools.partial(Handler, found)
        return
    from shardfleet.handler.rows.pipeline import Pipeline, RowHandler

    with closing(Pipeline(found, rows)) as pipeline:
        yield lambda sidecar: RowHandler(found, sidecar, rows, pipeline)


def _check_sidecar(recipe: Recipe) -> set[str]:
    """Returns the placeholders that it uses."""
    if not recipe.sidecar:
        return set()
    check_words("sidecar.command", recipe.sidecar.command, recipe.arguments, ["port"], recipe.base_dir)
    return placeholders(recipe.sidecar.command)


def check(recipe: Recipe) -> Found:
    keep_secret(secrets_among(recipe.arguments))
    optional = _check_sidecar(recipe)
    if recipe.handler is not None:
        target, code_hash = resolve(recipe.handler, recipe.base_dir)
        return examine(target, recipe.arguments, recipe.rows, optional, code_hash)
    program = Command(recipe.command or (), recipe.arguments, recipe.base_dir, optional, recipe.writes)
    return Found(program, {}, hash_of(program.scripts, program.words))


def examine(
    target: Callable[..., Any],
    arguments: Mapping[str, Any],
    rows: RowSetup | None,
    optional: Collection[str] = (),
    code_hash: str = "",
) -> Found:
    if rows is None:
        return Found(target, arguments_for(target, arguments, optional), code_hash)
    from shardfleet.handler.rows.user_code import arguments_of_prepare

    for_prepare = arguments_of_prepare(target, arguments, rows.run.rows)
    return Found(
        target,
        arguments_for(target, arguments, {*optional, *for_prepare}, rows.run.each),
        code_hash,
        for_prepare,
    )


def resolve(handler: str, base_dir: str) -> tuple[Callable[..., Any], str]:
    """What a handler's name stands for, and the hash of its code."""
    where, _, name = handler.rpartition(":")
    path = handler_file(handler, base_dir)
    folder = os.path.dirname(path) if path else base_dir
    if folder not in sys.path:
        sys.path.insert(0, folder)
    already_loaded = set(sys.modules)
    try:
        module = _import_file(path) if path else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise _failed_to_load(handler, error) from error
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
    imported = [loaded for key, loaded in list(sys.modules.items()) if key not in already_loaded]
    return target, hash_of(own_files(module.__file__ or "", imported, sys.path))


def hash_without_importing(run: "Run") -> str | None:
    """The hash of a handler's code by its `import` statements alone. This imports nothing."""
    path = run.handler and handler_file(run.handler, run.base_dir)
    return hash_of(own_files(path, (), [os.path.dirname(path), *sys.path])) if path else None


def _failed_to_load(handler: str, error: BaseException) -> LoadError:
    return LoadError(f"The handler {handler} failed to load:\n{users_traceback(error)}")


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


def _call_of(target: Callable[..., Any]) -> object:
    """The function that gets the shard."""
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        return target
    kinds = inspect.getmro(target if inspect.isclass(target) else type(target))
    call = next((vars(kind)["__call__"] for kind in kinds if "__call__" in vars(kind)), None)
    return getattr(call, "__func__", call)


def arguments_for(
    target: Callable[..., Any],
    arguments: Mapping[str, Any],
    optional: Collection[str] = (),
    each: str = "shard",
) -> Mapping[str, Any]:
    """Those that it takes, which must be all but the `optional` ones."""
    name = getattr(target, "__name__", "the handler")
    is_class, call = inspect.isclass(target), _call_of(target)
    if call is None:
        raise UsageError(f"The class {name} has no `__call__`.", f"Add `def __call__(self, {each}): ...`.")
    if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
        fix = (
            "Remove its `yield`."
            if each == "shard"
            else "To make several items of a row, yield them in `prepare`."
        )
        raise UsageError(f"{name} is a generator, so calling it would do nothing.", fix)
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return arguments
    if not is_class:
        if not parameters or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
            raise UsageError(f"{name} takes no {each}.", f"Write it as `def {name}({each}, ...)`.")
        parameters = parameters[1:]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        arguments = {key: value for key, value in arguments.items() if key in named or key not in optional}
        for key in sorted(arguments.keys() - named.keys()):
            raise UsageError(
                f"{name} does not accept `{key}`, which is in [params] or [tuning].",
                suggestion(key, named)
                or f"It accepts: {', '.join(named) or 'nothing else'}. Other keys go above the first [table].",
            )
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise UsageError(f"{name} needs `{key}`.", f"Add it under [params], or pass --param {key}=VALUE.")
    return arguments


class Handler:
    """Built, and ready for shards. An async one is built, called and closed on one event loop."""

    def __init__(self, found: Found, sidecar: "Sidecar | None" = None) -> None:
        self.code_hash, self.sidecar = found.code_hash, sidecar
        self.is_async = self.is_cancellable = inspect.iscoroutinefunction(_call_of(found.target))
        self.must_show_gpu_use = False
        self._runner: Any = None
        self._is_class = inspect.isclass(found.target)
        self.target: Callable[..., Any] = functools.partial(found.target, **found.arguments)

        async def build_on_the_loop() -> Any:
            return self.target()

        if self._is_class:
            self.target = self.complete(build_on_the_loop()) if self.is_async else self.target()
        self.folder = os.open(os.curdir, os.O_RDONLY)  # each call starts in the one where building ended

    def __call__(self, shard: Shard) -> None:
        result = self.target(shard)
        if self.is_async:
            self.complete(result)
        elif result is not None and inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                "The handler returned a coroutine. Make it, and any wrapper around it, `async def`."
            )
        self.after_call()

    def after_call(self) -> None:
        """A model that loads in the first call is not there to be looked at before."""
        if self.must_show_gpu_use:
            refuse_cpu_fallback(has_worked=True)
            self.must_show_gpu_use = False

    def while_calling(self, action: Callable[[], T]) -> T:
        """Shards are given to the handler inside `action`. A row handler makes its calls on this thread meanwhile."""
        return action()

    def complete(self, work: Awaitable[Any]) -> Any:
        if sys.version_info >= (3, 11):
            from asyncio import Runner
        else:
            from backports.asyncio.runner import Runner

        async def awaited() -> Any:
            return await work

        self._runner = self._runner or Runner()
        return self._runner.run(awaited())

    def close(self) -> None:
        try:
            close = getattr(self.target, "close", None) if self._is_class else None
            if callable(close) and inspect.isawaitable(result := close()):
                self.complete(result)
        except (Exception, SystemExit) as error:
            print(f"The handler's close() failed:\n{users_traceback(error)}", file=sys.stderr)
        if self._runner:
            self._runner.close()
        os.close(self.folder)
