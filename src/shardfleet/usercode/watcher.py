"""Noticing which of the user's files a process loads and reads, through Python's audit hook."""

import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache

from shardfleet.spec.code import Code
from shardfleet.usercode.modules import is_users_own
from shardfleet.usercode.project import CodePlaces, Project, has_content

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + "/"
_EVENTS = frozenset({"open", "os.rename", "import"})
_MOST_INPUTS = 100_000
_MOST_WRITES_REPORTED = 100
_FIRST_CALLS = 3
_CLOCK_TICK = 10_000_000  # nanoseconds, by which a file's time may lag

_inputs: OrderedDict[str, None] = OrderedDict()  # the latest ones
_watchers: list["Watcher"] = []  # this process's, if it has one


def note_inputs(paths: Iterable[str]) -> None:
    """These are data, though they may lie beside the code."""
    for path in paths:
        _inputs[path] = None
        if len(_inputs) > _MOST_INPUTS:
            _inputs.popitem(last=False)


def pass_on(code: Code) -> None:
    """Report what a child process has used."""
    for watcher in _watchers:
        watcher.report(code)


class Watcher:
    """`report` is told of the code at once, and of each file when it is first used or is found to have changed."""

    def __init__(self, places: CodePlaces, report: Callable[[Code], None]) -> None:
        self.report = report
        self._project = project = Project(places)
        self._hashes: dict[str, str] = {}  # as reported, by name
        self._written: set[str] = set()  # paths
        self._calls: list[int] = []  # when each that is under way began
        self._calls_ended = 0
        self._busy = threading.local()
        self._modules_read_at = time.time_ns()
        report(Code(project.modules()))
        self._empty_places = [path for path in project.named_paths if not _is_filled(path)]
        _watchers.append(self)
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[object, ...]) -> None:
        if event not in _EVENTS or getattr(self._busy, "is_hearing", False):
            return
        self._busy.is_hearing = True
        try:
            with suppress(OSError, ValueError, TypeError):  # the user's own call then meets the same fault
                self._take_in(event, arguments, sys._getframe(1).f_code.co_filename)
        finally:
            self._busy.is_hearing = False

    def _take_in(self, event: str, arguments: tuple[object, ...], caller: str) -> None:
        given = arguments[0] if event == "open" else arguments[1]
        if not isinstance(given, str | bytes | os.PathLike):
            return
        if caller.startswith(_OUR_FOLDER) or caller.endswith("/tokenize.py"):  # which reads for tracebacks
            return
        path = os.path.abspath(os.fsdecode(given))
        if path in _inputs or not is_users_own(path):
            return
        flags = arguments[2] if event == "open" else 0
        if event == "os.rename" or (isinstance(flags, int) and flags & (os.O_WRONLY | os.O_RDWR)):
            self._wrote(path)
        elif path.endswith(".pyc") and "/__pycache__/" in path:
            source = source_from_cache(path)
            _remove_if_older(path, source)
            self._loaded(source)
        elif event == "import" or path.endswith(".py"):
            self._loaded(path)
        elif self._project.holds(path) or self._named_above(path):
            self._read(path)

    def _named_above(self, path: str) -> list[str]:
        return [named for named in self._project.named_paths if f"{path}/".startswith(f"{named}/")]

    def _wrote(self, path: str) -> None:
        project = self._project
        named = self._named_above(path)
        if path in self._written or not (named or project.holds(path) or path.endswith(".py")):
            return
        if not project.may_be_code(path):
            return
        self._written.add(path)
        name = project.name_of(path)
        # A handler may write a file for each row. Most of those matter to no other process.
        if len(self._written) <= _MOST_WRITES_REPORTED or name in self._hashes or path in named:
            folders = {project.name_of(folder) + "/" for folder in named if folder != path}
            self.report(Code(written={name, *folders}))

    def _loaded(self, path: str) -> None:
        if path not in self._project.module_paths:
            self._read(path)
        elif os.stat(path).st_ctime_ns >= self._modules_read_at - _CLOCK_TICK:
            self._report_modules()

    def _report_modules(self) -> None:
        self._modules_read_at = time.time_ns()
        self.report(Code(self._project.modules()))

    def _read(self, path: str) -> None:
        project = self._project
        if path in self._written or not project.may_be_code(path):
            return
        name = project.name_of(path)
        if name not in self._hashes and self._is_as_young_as_a_call(path):
            return  # a program that the handler has started has made it
        state = project.state_of(name)
        if state and self._hashes.get(name) != state.hash:
            self._hashes[name] = state.hash
            self.report(Code(files={name: state}))

    def _is_as_young_as_a_call(self, path: str) -> bool:
        oldest_call = self._calls[:1]
        if not oldest_call or path.endswith(".py"):
            return False
        return os.stat(path).st_ctime_ns >= oldest_call[0] - _CLOCK_TICK

    def imported(self) -> None:
        """Call it once the handler has been imported, in case its own file was edited meanwhile."""
        for _, path in self._project.first_modules():
            with suppress(OSError):
                self._loaded(path)

    @contextmanager
    def calling(self, inputs: Iterable[object] = ()) -> Iterator[None]:
        note_inputs(map(str, inputs))
        began = time.time_ns()
        self._calls.append(began)
        try:
            yield
        finally:
            self._calls.remove(began)
        self._calls_ended += 1
        if self._calls_ended <= _FIRST_CALLS:
            self._look_for_logs()

    def _look_for_logs(self) -> None:
        """A named place that the first calls have filled is the handler's own. The hook misses other programs."""
        for path in filter(_is_filled, self._empty_places):
            name = self._project.name_of(path)
            self.report(Code(written={name + "/" if os.path.isdir(path) else name}))


def _is_filled(path: str) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return any(entries)
    return has_content(path)


def _remove_if_older(bytecode: str, source: str) -> None:
    """Python would take it for current after an edit that keeps the file's size and the second of its time."""
    with suppress(OSError):
        if os.stat(bytecode).st_mtime_ns <= os.stat(source).st_ctime_ns:
            os.unlink(bytecode)
