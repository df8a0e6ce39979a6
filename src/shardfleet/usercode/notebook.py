"""A handler from a notebook's cell or from `python -`, as a file that other processes can load."""

import io
import linecache
import marshal
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.spec.run_values import NOTEBOOK
from shardfleet.usercode.cell_hash import CellHash
from shardfleet.usercode.old_hashes import old_cell_hash
from shardfleet.usercode.project import NOTEBOOK_FILE

# The last line stands for the handler. A pickle cannot, since its bytes differ from one kernel to the next.
# The other lines are what formats 1 and 2 hashed.
_SOURCE = """\
# {old_hash}
import linecache as _linecache, pickle as _pickle, sys as _sys

with open(__file__ + ".pickle", "rb") as _file:
    _path, _cells = _pickle.load(_file)
    _sys.path += [_one for _one in _path if _one not in _sys.path]
    _linecache.cache.update(_cells)
    {name} = _pickle.load(_file)
_cell_hash = "{cell_hash}"
"""


@contextmanager
def in_a_file(run: Run) -> Iterator[Run]:
    """The same run, with such a handler saved as it is defined now."""
    if run.pool:  # whose hosts need a file that lasts
        yield run
        return
    if not run.steps:
        with _saved(run.handler) as handler:
            yield run.model_copy(update={"handler": handler})
        return
    with ExitStack() as files:
        steps = {}
        for name, step in run.step_runs.items():
            handler = files.enter_context(_saved(step.handler))
            steps[name] = run.steps[name] | ({"handler": handler} if handler else {})
        yield Run.from_keys(run.model_dump(exclude_unset=True) | {"steps": steps, "base_dir": run.base_dir})


@contextmanager
def _saved(handler: str | None) -> Iterator[str | None]:
    where, _, name = (handler or "").rpartition(":")
    if where != NOTEBOOK:
        yield handler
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
    walk = CellHash()
    walk.add(target)
    cells = {file: (0, None, linecache.getlines(file), file) for file in walk.files}  # for tracebacks
    with tempfile.TemporaryDirectory(prefix="shardfleet-notebook-") as folder:
        file = Path(folder, NOTEBOOK_FILE)
        source = _SOURCE.format(name=name, cell_hash=walk.hasher.hexdigest(), old_hash=old_cell_hash(target))
        file.write_text(source, "utf-8")
        Path(f"{file}.pickle").write_bytes(_pickled(([*map(os.path.abspath, sys.path)], cells)) + saved)
        yield f"{file}:{name}"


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
