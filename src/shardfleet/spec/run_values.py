"""The values of a run's keys that people write in several ways, each brought to one form."""

import inspect
import os
import re
import sys
from contextlib import suppress
from typing import Annotated
from urllib.parse import unquote

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from shardfleet.spec.key_table import Whole
from shardfleet.spec.shard_spec import MAX_FILES_PER_SHARD
from shardfleet.text import locations

NOTEBOOK = "<notebook>"  # in place of the file of a handler that has none


def _location(value: object) -> object:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        return text
    if not text.strip() or "\0" in text:
        raise ValueError("a path or a URL is needed")
    if re.match(r"\w+(://.*)?::\w+://", text):
        raise ValueError("a chained URL cannot be read; give the plain one")
    if locations.has_stray_query(text):
        raise ValueError(
            "only an https:// URL may have a query; give a driver its credentials in its own variables"
        )
    if text.startswith("file:///"):
        text = unquote(text.removeprefix("file://"))
    return os.path.expanduser(text)


def one_or_more_locations(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    given = [_location(one) for one in values]
    if not given or not all(isinstance(one, str) for one in given):
        raise ValueError("a path, a glob or a URL is needed, or a list of them")
    return given if len(given) > 1 else given[0]


def handler_name(value: object) -> object:
    """For a function or a class, the name by which another process finds it."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return value
    file = getattr(inspect.getmodule(value), "__file__", None)
    is_in_a_cell = value.__module__ == "__main__" and not (file and os.path.isfile(file))
    if is_in_a_cell:
        names = [name for name, one in vars(sys.modules["__main__"]).items() if one is value]
        if names:
            return f"{NOTEBOOK}:{value.__name__ if value.__name__ in names else names[0]}"
    if is_in_a_cell or file is None or "<" in value.__qualname__:
        raise ValueError("it runs in another process, so define it at the top level of a .py file or a cell")
    is_in_a_package = "." in value.__module__
    where = value.__module__ if is_in_a_package else os.path.abspath(file)
    return f"{where}:{value.__qualname__}"


def group_size(value: object) -> int | str:
    if str(value).strip().lower() == "all":
        return "all"
    with suppress(ValidationError):
        size: int = TypeAdapter(Whole).validate_python(value)
        if 1 <= size <= MAX_FILES_PER_SHARD:
            return size
    raise ValueError(f'{value!r:.40} should be from 1 to {MAX_FILES_PER_SHARD}, or "all"')


Location = Annotated[str, BeforeValidator(_location)]
