"""A server beside the handler. As the handler process's child it has the same cards, log and end."""

import http.client
import os
import shlex
import subprocess
import threading
from collections.abc import Callable, Mapping
from typing import Any

from shardfleet.host.ports import LOOPBACK, free_port
from shardfleet.host.processes import end_tree, ending_of
from shardfleet.text.redaction import OWN_SECRETS
from shardfleet.text.units import show_duration
from shardfleet.usercode.placeholders import fill
from shardfleet.usercode.setup import SidecarSetup

URL_VARIABLE = "SHARDFLEET_SIDECAR_URL"
_PROBE_INTERVAL = 3.0
_READY_PATIENCE = 30.0  # SGLang generates a token to answer
_BAD_PROBES = 3
_EXIT_PATIENCE = 2.0


class SidecarProcess:
    def __init__(self, setup: SidecarSetup, arguments: Mapping[str, Any]) -> None:
        self._port = free_port()
        self._ready = setup.ready
        self._closing = False
        self._longest_silence = setup.longest_silence
        self._words = [fill(word, {**arguments, "port": self._port}) for word in setup.command]
        os.environ[URL_VARIABLE] = f"http://{LOOPBACK}:{self._port}"
        hidden = {*OWN_SECRETS, *setup.hidden_variables}
        environment = {name: value for name, value in os.environ.items() if name not in hidden}
        self._process = subprocess.Popen(self._words, stdin=subprocess.DEVNULL, env=environment)

    def _status(self, patience: float) -> int | None:
        """The HTTP status of its `ready` path: 0 if it takes no connection, and None if it does not answer in time."""
        connection = http.client.HTTPConnection(LOOPBACK, self._port, timeout=patience)
        try:
            connection.request("GET", self._ready)
            return connection.getresponse().status
        except TimeoutError:
            return None
        except (OSError, http.client.HTTPException):
            return 0
        finally:
            connection.close()

    def _exit_within(self, seconds: float) -> str | None:
        """How it ended, if it does so within that time."""
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return f"The sidecar {ending_of(code)}: {shlex.join(self._words)[:500]}"

    def await_ready(self) -> str | None:
        """Wait until it is ready. If it never will be, return why."""
        told = None
        pause = 0.02
        while True:
            status = self._status(_READY_PATIENCE)
            if status == 200:
                return self._exit_within(0)
            if status and status != told:
                told = status
                print(f"Waiting for the sidecar, whose {self._ready} answers {status}.")
            pause = min(pause * 1.2, 0.5)
            if ending := self._exit_within(pause):
                return ending

    def trouble(self) -> str | None:
        """Why it cannot serve just now, if it cannot. One that is only slow to answer is busy."""
        return self._trouble_with(self._status(_PROBE_INTERVAL))

    def _trouble_with(self, status: int | None) -> str | None:
        if status in (200, None):
            return self._exit_within(0)
        answer = f"answers {status}" if status else "takes no connection"
        return self._exit_within(0.1) or f"The sidecar's {self._ready} {answer}."

    def watch(self, on_death: Callable[[str], None]) -> None:
        def follow() -> None:
            reason = self._await_death()
            if not self._closing:
                on_death(reason)

        threading.Thread(target=follow, name="sidecar", daemon=True).start()

    def _await_death(self) -> str:
        bad_probes = 0
        while True:
            if ending := self._exit_within(_PROBE_INTERVAL):
                return ending
            status = self._status(self._longest_silence)
            if status is None:
                silence = show_duration(self._longest_silence)
                return f"The sidecar's {self._ready} has not answered for stall_timeout ({silence})."
            trouble = self._trouble_with(status)
            bad_probes = bad_probes + 1 if trouble else 0
            if trouble and bad_probes == _BAD_PROBES:
                return trouble

    def close(self) -> None:
        self._closing = True
        if self._process.poll() is None:
            end_tree(self._process.pid, patience=_EXIT_PATIENCE)
