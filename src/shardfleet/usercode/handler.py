"""A handler that has been imported, and one that has been built."""

import functools
import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shardfleet.host.gpu.fallback import refuse_cpu_fallback
from shardfleet.spec.shard import Shard
from shardfleet.usercode.signatures import call_of
from shardfleet.usercode.tracebacks import users_traceback

T = TypeVar("T")

if TYPE_CHECKING:
    from shardfleet.usercode.sidecar import SidecarProcess


class ImportedHandler(NamedTuple):
    """A handler that has been imported and checked, but not built."""

    target: Callable[..., Any]
    arguments: Mapping[str, Any]
    prepare_arguments: Mapping[str, Any] = {}


class Handler:
    """Built, and ready for shards. An async one is built, called and closed on one event loop."""

    def __init__(self, found: ImportedHandler, sidecar: "SidecarProcess | None" = None) -> None:
        self.sidecar = sidecar
        self.is_async = inspect.iscoroutinefunction(call_of(found.target))
        self.is_cancellable = self.is_async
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
        if result is not None and inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                "The handler returned a coroutine. Make it, and any wrapper around it, `async def`."
            )
        self.after_call()

    async def awaited(self, shard: Shard) -> None:
        """In place of a call, if it `is_async`."""
        await self.target(shard)
        self.after_call()

    def after_call(self) -> None:
        """Check once that the card was used, since a model may not load until the first call."""
        if self.must_show_gpu_use:
            refuse_cpu_fallback(has_worked=True)
            self.must_show_gpu_use = False

    def while_calling(self, action: Callable[[], T]) -> T:
        """Shards are given to the handler inside `action`. A row handler makes its calls on this thread meanwhile."""
        return action()

    def complete(self, work: Awaitable[Any]) -> Any:
        """Run `work` on the handler's event loop."""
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
            result = close() if callable(close) else None
            if inspect.isawaitable(result):
                self.complete(result)
        except (Exception, SystemExit) as error:
            print(f"The handler's close() failed:\n{users_traceback(error)}", file=sys.stderr)
        if self._runner:
            self._runner.close()
        os.close(self.folder)
