"""Keeping one server running: restart it when it dies, and give up its data if that is what stops it."""

import logging
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto

from shardfleet.host.files import write_private
from shardfleet.host.ports import is_free
from shardfleet.servers.local.folder import ProcessFolder
from shardfleet.servers.local.process import ServerCommand, ServerProcess

BOOT_DEADLINE = 120.0
_PAUSE_AFTER_GIVING_UP = 10.0

log = logging.getLogger(__name__)


class Remedy(Enum):
    RETRY = auto()
    SET_DATA_ASIDE = auto()
    REPORT = auto()


def remedy_for(failed_boots: int, *, has_data: bool, port_is_taken: bool) -> Remedy:
    """Choose what to do after a failed boot. The first may have been a kill; a second points to the data."""
    if failed_boots == 1:
        return Remedy.RETRY
    if failed_boots == 2 and has_data and not port_is_taken:
        return Remedy.SET_DATA_ASIDE
    return Remedy.REPORT


class Supervised:
    def __init__(
        self,
        folder: ProcessFolder,
        prepare: Callable[[], ServerCommand],
        answers: Callable[[], bool],
        ports: Sequence[int],
    ) -> None:
        self._folder = folder
        self._prepare = prepare
        self._answers = answers
        self._ports = ports
        self._damaged = folder.data.with_name("data.damaged")
        self._process = folder.running()  # left by a keeper that was killed
        self._started_at = time.monotonic()
        self._next_start = 0.0
        self._failed_boots = 0
        self._data_is_aside = False
        self._began_empty = False
        self.is_ready = False

    def tend(self) -> None:
        """Check the server once, and start it, restart it or note that it is ready."""
        if self._process is None:
            if time.monotonic() >= self._next_start:
                self._start()
        elif not self._process.is_running():
            self._process = None
            if self.is_ready:
                log.warning("%s died; starting it again", self._folder.title)
                self.is_ready = False
            else:
                self._boot_failed("it exited while starting")
        elif not self.is_ready:
            self._watch_boot(self._process)

    def stop(self) -> None:
        if self._process is None:
            return
        if self.is_ready or self._answers():
            self._process.stop(patience=8)  # SIGTERM in the last moment of its boot hangs RabbitMQ
            return
        self.kill()  # RabbitMQ ignores SIGTERM early in its boot
        if self._began_empty:
            shutil.rmtree(self._folder.data, ignore_errors=True)

    def kill(self) -> None:
        if self._process:
            self._process.stop(signal.SIGKILL)

    def _start(self) -> None:
        self._began_empty = not self._folder.data.exists()
        self._started_at = time.monotonic()
        try:
            self._process = ServerProcess.start(self._prepare())
            self._folder.record(self._process.identity)
        except OSError as error:
            self.kill()
            self._process = None
            self._report(str(error))

    def _watch_boot(self, process: ServerProcess) -> None:
        if self._answers():
            log.info("%s is ready after %.1f s", self._folder.title, time.monotonic() - self._started_at)
            self.is_ready = True
            self._failed_boots = 0
            self._data_is_aside = False
            self._folder.failure.unlink(missing_ok=True)
        elif time.monotonic() - self._started_at > BOOT_DEADLINE:
            process.stop(signal.SIGKILL)
            self._process = None
            self._boot_failed(f"it did not answer within {BOOT_DEADLINE:.0f} s")

    def _boot_failed(self, reason: str) -> None:
        self._failed_boots += 1
        log.warning("%s did not start: %s", self._folder.title, reason)
        taken = [port for port in self._ports if not is_free(port)]
        remedy = remedy_for(
            self._failed_boots, has_data=self._folder.data.exists(), port_is_taken=bool(taken)
        )
        if remedy is Remedy.SET_DATA_ASIDE:
            log.warning("Moving %s's data to %s", self._folder.title, self._damaged)
            shutil.rmtree(self._damaged, ignore_errors=True)
            self._folder.data.rename(self._damaged)
            self._data_is_aside = True
        elif remedy is Remedy.REPORT:
            self._report(f"another program has taken port {taken[0]}" if taken else reason)

    def _report(self, reason: str) -> None:
        self._next_start = time.monotonic() + _PAUSE_AFTER_GIVING_UP
        if self._data_is_aside:  # it fails without its data too, so the data was not to blame
            shutil.rmtree(self._folder.data, ignore_errors=True)
            self._damaged.rename(self._folder.data)
            self._data_is_aside = False
        write_private(self._folder.failure, reason)
