"""The hash of a handler that a notebook's cells define."""

import copyreg
import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
    "__dataclass_fields__",
}


class CellHash:
    """Hashes what a handler does and all that it uses, but not where or when its cells were run.

    A module counts by its name and `content_of`. The handler process notices its file, like any that it loads.
    """

    def __init__(self, content_of: Callable[[ModuleType], bytes] = lambda module: b"") -> None:
        self._content_of = content_of
        self.hasher = hashlib.sha256()
        self.files: set[str] = set()
        self._seen: dict[int, object] = {}  # kept alive, so that no id is used twice

    def add(self, value: Any) -> None:
        if isinstance(value, bytes | bytearray):
            self.hasher.update(b"%d:%s" % (len(value), value))
        elif value is None or value is ... or isinstance(value, str | int | float | complex):
            self.hasher.update(f"{value!a},".encode())
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value
            self.add(type(value).__name__)
            for part in self._parts(value):
                self.add(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple):
            yield from (len(value), *value)
        elif isinstance(value, Mapping):
            yield from (len(value), *value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, CodeType):
            self.files.add(value.co_filename)
            yield from (value.co_code, value.co_names, value.co_varnames, value.co_consts)
        elif isinstance(value, ModuleType):
            yield from (value.__name__, self._content_of(value))
        elif isinstance(value, FunctionType | type) and value.__module__ != "__main__":
            yield from (value.__qualname__, sys.modules.get(value.__module__))
        elif isinstance(value, FunctionType):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            with suppress(ValueError):  # a cell that has no value yet
                yield [cell.cell_contents for cell in value.__closure__ or ()]
            yield [value.__globals__.get(name) for name in sorted(_names_in(value.__code__))]
        elif isinstance(value, type):
            yield from (value.__bases__, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING})
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod) or (
            callable(value) and hasattr(value, "__wrapped__")
        ):
            yield inspect.unwrap(value)
        else:
            with suppress(Exception):
                reduce = copyreg.dispatch_table.get(type(value), lambda one: one.__reduce_ex__(4))
                yield [[*part] if isinstance(part, Iterator) else part for part in reduce(value)]


def _names_in(code: CodeType) -> set[str]:
    """Of the globals that it reads, and not of attributes, which a notebook's other variables may share."""
    names = {one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
