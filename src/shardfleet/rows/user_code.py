"""The user's `prepare`, `size` and call. What needs no instance may run while the model still loads."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardfleet.rows.worker import items_from
from shardfleet.spec.errors import UsageError
from shardfleet.spec.row_keys import RowKeys
from shardfleet.tables.declared import parse_types
from shardfleet.usercode.handler import ImportedHandler
from shardfleet.usercode.torch_threads import limit_threads


def _is_static(target: object, name: str) -> bool:
    return isinstance(inspect.getattr_static(target, name, None), staticmethod | classmethod)


def arguments_of_prepare(target: object, arguments: Mapping[str, Any], rows: RowKeys) -> Mapping[str, Any]:
    """Return the params that `prepare` asks for. Raises UsageError if the handler does not suit [rows]."""
    prepare = getattr(target, "prepare", None)
    parse_types(rows.types)
    if inspect.iscoroutinefunction(prepare) or inspect.isasyncgenfunction(prepare):
        raise UsageError("`prepare` runs on threads, so it cannot be `async def`.", "Remove its `async`.")
    if rows.pool == "processes" and not _is_static(target, "prepare"):
        raise UsageError(
            'pool = "processes" needs a `prepare` that is a staticmethod, since those processes have no model.',
            "Write `@staticmethod` above `def prepare(row, ...)`. It gets the params that it names.",
        )
    if rows.batch_as == "arrow" and (prepare or hasattr(target, "size")):
        raise UsageError(
            'batch_as = "arrow" is for a handler with no `prepare` or `size`.', "Remove one or the other."
        )
    if not callable(prepare):
        return {}
    leading = 2 if inspect.isclass(target) and not _is_static(target, "prepare") else 1
    parameters = list(inspect.signature(prepare).parameters.values())
    if len(parameters) < leading:
        raise UsageError(
            "`prepare` takes no row.", "Write `def prepare(self, row)`, or make it a staticmethod."
        )
    named = [one for one in parameters[leading:] if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    for one in named:
        if one.default is one.empty and one.name not in arguments:
            raise UsageError(f"`prepare` needs `{one.name}`.", "Add it under [params].")
    return {one.name: arguments[one.name] for one in named if one.name in arguments}


class RowCode:
    """The handler's `prepare` and `size`. A method that needs the instance waits until that is built."""

    def __init__(self, found: ImportedHandler) -> None:
        self._class = found.target
        self._instance: Any = None
        self.prepare_arguments: Mapping[str, Any] = found.prepare_arguments
        self.has_prepare = callable(getattr(found.target, "prepare", None))
        self.has_size = callable(getattr(found.target, "size", None))
        self._static = {name for name in ("prepare", "size") if _is_static(found.target, name)}
        self._settled = threading.Event()

    def built(self, instance: Any) -> None:
        """Hand over the handler's instance, or None if it could not be built."""
        self._instance = instance if inspect.isclass(self._class) else self._class
        self._settled.set()

    def _method(self, name: str) -> Callable[..., Any]:
        if self._instance is None and name not in self._static:
            self._settled.wait()
        method: Callable[..., Any] = getattr(self._class if name in self._static else self._instance, name)
        return method

    def size(self, item: Any) -> float:
        return float(self._method("size")(item)) if self.has_size else 0

    def prepare(self, row: Any) -> Iterator[Any]:
        if not self.has_prepare:
            return iter([row])
        prepare = self._method("prepare")
        limit_threads(1)  # there is a `prepare` thread for each core already
        return items_from(prepare(row, **self.prepare_arguments))
