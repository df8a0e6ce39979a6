"""Checking a handler's signature against the run's params."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.text.display import suggestion


def call_of(target: Callable[..., Any]) -> object:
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
    is_class, call = inspect.isclass(target), call_of(target)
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
