"""A handler from a notebook's cell or from `python -`, as a file that other processes can load."""

import copyreg
import dis
import functools
import hashlib
import inspect
import io
import linecache
import marshal
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.run_values import NOTEBOOK

_FILE = "notebook_cell.py"  # part of the recipe
# The file's hash is the handler's. A pickle cannot be, since its bytes differ from one kernel to the next.
_SOURCE = """\
# {fingerprint}
import linecache as _linecache, pickle as _pickle, sys as _sys

with open(__file__ + ".pickle", "rb") as _file:
    _path, _cells = _pickle.load(_file)
    _sys.path += [_one for _one in _path if _one not in _sys.path]
    _linecache.cache.update(_cells)
    {name} = _pickle.load(_file)
"""
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
    "__dataclass_fields__",
}


@contextmanager
def in_a_file(run: Run) -> Iterator[Run]:
    """The same run, with such a handler saved as it is defined now."""
    where, _, name = (run.handler or "").rpartition(":")
    if where != NOTEBOOK:
        yield run
        return
    target = getattr(sys.modules["__main__"], name, None)
    if target is None:
        raise UsageError(f"`{name}` is no longer defined.", "Run its cell again.")
    try:
        saved = _pickled(target)
    except Exception as error:
        raise UsageError(
            f"`{name}` uses something that cannot be sent to another process: {error}.",
            "Make models, connections and open files inside the handler, such as in a class's `__init__`.",
        ) from None
    walk = _Walk()
    walk.add(target)
    cells = {file: (0, None, linecache.getlines(file), file) for file in walk.files}  # for tracebacks
    with tempfile.TemporaryDirectory(prefix="shardfleet-notebook-") as folder:
        file = Path(folder, _FILE)
        file.write_text(_SOURCE.format(fingerprint=walk.hasher.hexdigest(), name=name), "utf-8")
        Path(f"{file}.pickle").write_bytes(_pickled(([*map(os.path.abspath, sys.path)], cells)) + saved)
        yield run.model_copy(update={"handler": f"{file}:{name}"})


def _pickled(value: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, one: object) -> Any:
            if isinstance(one, CodeType):  # with its cell's name, which cloudpickle would drop
                return marshal.loads, (marshal.dumps(one),)
            return super().reducer_override(one)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Walk:
    """Hashes what a handler does and all that it uses, but not where or when its cells were run."""

    def __init__(self) -> None:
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
            yield from (value.__name__, _users_source(value))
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


def _users_source(module: ModuleType) -> bytes:
    """Of a file beside the notebook."""
    file = vars(module).get("__file__") or ""
    is_users = file.startswith(os.getcwd() + os.sep) and "-packages" not in file and os.path.isfile(file)
    return Path(file).read_bytes() if is_users else b""
