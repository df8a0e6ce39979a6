"""`pool = "processes"`: a process that runs `prepare`, one row at a time, so that a crash is known to be that row's."""

import faulthandler
import inspect
import io
import os
import pickle
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from shardfleet.host.machine import THREAD_VARIABLES
from shardfleet.host.processes import ending_of
from shardfleet.rows.faults import RowFault, fault_from
from shardfleet.spec.code import Code
from shardfleet.spec.compat import module_command
from shardfleet.usercode import watcher
from shardfleet.usercode.imports import resolve
from shardfleet.usercode.project import CodePlaces

_NO_CARDS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class PrepareError(Exception):
    def __init__(self, fault: RowFault) -> None:
        self.fault = fault


class _EndedError(Exception):
    """The process has gone."""


@contextmanager
def _detecting_exit() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise _EndedError from None


def lower_priority() -> None:
    """Let calls have a core first: preparing works ahead and can wait, but launching kernels cannot.

    On Linux this lowers the priority of the calling thread alone.
    """
    with suppress(OSError):
        os.nice(10)


def items_from(prepared: Any) -> Iterator[Any]:
    return prepared if inspect.isgenerator(prepared) else iter([prepared])


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle a slice of a tensor as a copy, or it would take the whole tensor along."""
        torch = sys.modules.get("torch")
        is_tensor = isinstance(value, getattr(torch, "Tensor", ()))
        if not is_tensor or str(value.layout) != "torch.strided":
            return NotImplemented
        if value.untyped_storage().nbytes() <= value.numel() * value.element_size():
            return NotImplemented
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _send(link: Connection, message: object) -> None:
    """Send a plain pickle. With `link.send`, torch sends a handle that only multiprocessing's children can open."""
    pickled = io.BytesIO()
    _TensorPickler(pickled, pickle.HIGHEST_PROTOCOL).dump(message)
    link.send_bytes(pickled.getbuffer())


class Worker:
    """The parent's side of one process. It is started and not forked, since the parent has threads and a card."""

    def __init__(self, places: CodePlaces, arguments: Mapping[str, Any]) -> None:
        self._setup = (places, arguments)
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*module_command(__name__), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **dict.fromkeys(THREAD_VARIABLES, "1"), **dict.fromkeys(_NO_CARDS, "")},
            )
        self._link = Connection(ours.detach())
        _send(self._link, (sys.path, *self._setup))

    def prepare(self, row: Any) -> Iterator[Any]:
        """Yield a row's items. If the process dies, the row gets a second one: it may have been killed from outside."""
        given = 0
        for _ in range(2):
            try:
                for item in islice(self._items(row), given, None):
                    given += 1
                    yield item
                return
            except _EndedError:
                ending = ending_of(self._process.wait())
                self._restart()
            except PrepareError:  # the process has finished with this row, so it is still in step
                raise
            except BaseException:  # the rest of this row's items would be taken for the next row's
                self._restart()
                raise
        raise PrepareError(RowFault(f"The `prepare` process {ending}.", "exception", "prepare"))

    def _items(self, row: Any) -> Iterator[Any]:
        request = pickle.dumps(row, pickle.HIGHEST_PROTOCOL)
        with _detecting_exit():
            self._link.send_bytes(request)
        while True:
            with _detecting_exit():
                data = self._link.recv_bytes()
            answer = pickle.loads(data)  # which runs the user's code, and may raise anything
            if answer is None:
                return
            if isinstance(answer, RowFault):
                raise PrepareError(answer)
            if isinstance(answer, Code):
                watcher.pass_on(answer)
                continue
            [item] = answer  # wrapped, since None marks the end
            yield item

    def _restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._link.close()


def _serve(link: Connection) -> None:
    import_path, places, arguments = link.recv()
    sys.path[:] = import_path
    used: deque[Code] = deque()
    code_watcher = watcher.Watcher(places, used.append)
    prepare = resolve(places.handler, places.base_dir).prepare  # type: ignore[attr-defined]
    code_watcher.imported()

    def answer(message: object) -> None:
        while used:
            _send(link, used.popleft())
        _send(link, message)

    while True:
        row = link.recv()
        if isinstance(row.get("file"), Path):
            watcher.note_inputs([str(row["file"])])
        try:
            with code_watcher.calling():
                for item in items_from(prepare(row.copy(), **arguments)):
                    answer((item,))
        except (Exception, SystemExit) as error:
            answer(fault_from(error, "prepare", row))
        else:
            answer(None)


if __name__ == "__main__":
    lower_priority()
    faulthandler.enable()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv.pop())))
