"""Checking a handler's signature against the run's params."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.text.display import suggestion


def call_of(target: Callable[..., Any]) -> object:
    """The function that gets the shard: the handler itself, or its `__call__`. None if a class has none."""
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        return target
    for kind in inspect.getmro(target if inspect.isclass(target) else type(target)):
        if "__call__" in vars(kind):
            call = vars(kind)["__call__"]
            return getattr(call, "__func__", call)
    return None


def arguments_for(
    target: Callable[..., Any],
    arguments: Mapping[str, Any],
    optional: Collection[str] = (),
    each: str = "shard",
) -> Mapping[str, Any]:
    """The arguments to give the handler. It must accept all but the `optional` ones, and need no others."""
    name = getattr(target, "__name__", "the handler")
    _require_a_plain_call(target, name, each)
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return arguments
    if not inspect.isclass(target):
        if not parameters or parameters[0].kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
            raise UsageError(f"{name} takes no {each}.", f"Write it as `def {name}({each}, ...)`.")
        parameters = parameters[1:]
    by_keyword = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    named = {parameter.name: parameter for parameter in parameters if parameter.kind in by_keyword}
    takes_any = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)
    if not takes_any:
        arguments = {key: value for key, value in arguments.items() if key in named or key not in optional}
        if unknown := sorted(arguments.keys() - named.keys()):
            accepted = (
                f"It accepts: {', '.join(named) or 'nothing else'}. Other keys go above the first [table]."
            )
            raise UsageError(
                f"{name} does not accept `{unknown[0]}`, which is in [params] or [tuning].",
                suggestion(unknown[0], named) or accepted,
            )
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise UsageError(f"{name} needs `{key}`.", f"Add it under [params], or pass --param {key}=VALUE.")
    return arguments


def _require_a_plain_call(target: Callable[..., Any], name: str, each: str) -> None:
    call = call_of(target)
    if call is None:
        raise UsageError(f"The class {name} has no `__call__`.", f"Add `def __call__(self, {each}): ...`.")
    if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
        fix = (
            "Remove its `yield`."
            if each == "shard"
            else "To make several items of a row, yield them in `prepare`."
        )
        raise UsageError(f"{name} is a generator, so calling it would do nothing.", fix)
