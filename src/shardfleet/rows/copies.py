"""Copies of rows and items, so that code which changes one in place changes nothing that is used again."""

import copy
import io
import sys
from collections import UserDict, deque
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from shardfleet.usercode.modules import is_users_own

IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


def copied(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Return a deep copy of containers, arrays, images and the user's own records.

    Any other object is shared: it may be a model, a connection or a lock, which `copy.deepcopy` would copy too.
    """
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is dict or kind is list:
        items = value.values() if kind is dict else value
        if IMMUTABLE.issuperset(map(type, items)):
            return value.copy()
    if copies is None:
        copies = {}  # by id, since a value may hold itself
    if id(value) not in copies:
        copies[id(value)] = _copy_of(value, copies)
    return copies[id(value)]


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, tuple):
        items = [copied(item, copies) for item in value]
        if all(item is original for item, original in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict | UserDict | list | deque):
        duplicate = copies[id(value)] = copy.copy(value)
        entries = value.items() if isinstance(value, dict | UserDict) else enumerate(value)
        for key, item in entries:
            if type(item) not in IMMUTABLE:
                duplicate[key] = copied(item, copies)
        return duplicate
    if isinstance(value, set | bytearray | io.BytesIO | io.StringIO):
        return copy.copy(value)
    if hasattr(value, "clone") and hasattr(value, "__array__"):  # torch and Polars
        return value.clone()
    if hasattr(value, "copy") and hasattr(type(value), "__array_interface__"):
        return _copy_of_pixels_or_numbers(value)
    if hasattr(value, "iloc"):  # pandas
        return value.copy()
    kind: type = type(value)
    if _is_record(kind) and hasattr(value, "__dict__"):
        duplicate = copies[id(value)] = copy.copy(value)
        vars(duplicate).update({name: copied(item, copies) for name, item in vars(value).items()})
        return duplicate
    return value


def _copy_of_pixels_or_numbers(value: Any) -> Any:
    if not hasattr(value, "getbands"):
        return value.copy("K")  # NumPy's, in the order that it has in memory
    # A Pillow image keeps its class and format this way. Its other frames are in its file, and cannot be copied.
    return value if getattr(value, "is_animated", False) else copy.deepcopy(value)


@lru_cache(maxsize=256)
def _is_record(kind: type) -> bool:
    """Whether a class only holds data, as opposed to being a model, a connection or a lock."""
    if any("__call__" in vars(base) or "__enter__" in vars(base) for base in kind.__mro__):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = kind.__module__ == "__main__" or (file is not None and is_users_own(file))
    return is_own or kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__")
