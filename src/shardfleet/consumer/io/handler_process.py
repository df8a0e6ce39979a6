"""A consumer's side of its handler process."""

import logging
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from shardfleet.consumer.io.handler_start import StartedHandler
from shardfleet.consumer.io.log_tail import LogTail, PipeReader
from shardfleet.consumer.io.redraws import as_last_drawn
from shardfleet.consumer.machine import pacing
from shardfleet.consumer.machine.events import Died, Event, Heard, Overdue, Signalled
from shardfleet.handler import wire
from shardfleet.host import processes
from shardfleet.host.gpu.faults import gpu_fault_in_text
from shardfleet.spec.code import Code
from shardfleet.spec.compat import module_command
from shardfleet.spec.failure import Fault
from shardfleet.spec.run import Run
from shardfleet.text.redaction import fit_for_a_log

log = logging.getLogger(__name__)

# Ends the handler's tree when its input closes, which happens however the consumer dies.
_WATCHDOG = ["/bin/sh", "-c", 'trap "" TERM USR1; read _; exec "$@"', "shardfleet-watchdog"]
_LOG_KEPT = 8 * 1024
_ERROR_KEPT = 16 * 1024
_SEARCH_SHARE = 0.0005  # of a core, for finding the handler's new children among a host's processes


class HandlerProcess:
    """Posts Heard, Signalled and Died. `send` never waits, even for a frozen process."""

    def __init__(
        self,
        run: Run,
        owner: str,
        started: StartedHandler,
        echo: Callable[[str], None],
        post: Callable[[Event], None],
        number: int = 0,
        on_code: Callable[[Code], None] = lambda code: None,
    ) -> None:
        self._on_code = on_code
        self.heard_until = time.monotonic()
        self._run = run
        self._owner = owner
        self._post = post
        self._number = number
        self._output = LogTail(echo)
        self._log_start = 0
        self._printed: dict[int, str] = {}  # by call, when several share the output
        self._unsent = bytearray()
        self._sending = threading.Lock()
        self._measure_after = 0.0
        self._batch_left = 0
        self._answers_trace = False
        self._process, self._socket, self._signals, log_in = started
        self._tree: set[psutil.Process] = set()
        self._search_after = 0.0
        self._watchdog = subprocess.Popen(
            [*_WATCHDOG, *module_command(processes.__name__), owner],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._pump = PipeReader(log_in, self._output)
        self._listener = threading.Thread(target=self._listen, name="handler", daemon=True)
        self._listener.start()

    def send(self, order: wire.Order) -> None:
        if isinstance(order, wire.Start):
            self._log_start = self._output.written
            self._batch_left = len(order.requests)
        self._flush(wire.encode(order))
        with self._sending, suppress(BlockingIOError):
            if self._unsent and self._socket.fileno() >= 0:
                os.write(self._signals[1], b"\0")  # no signal; it wakes the listener

    def _flush(self, more: bytes = b"") -> None:
        with self._sending, suppress(OSError):  # the listener sends the rest, or reports the death
            self._unsent += more
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_DONTWAIT)]

    def _listen(self) -> None:
        received = bytearray()
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        poll.register(self._signals[0], select.POLLIN)
        slow_tick = pacing.slow_tick(self._run.stale_after, self._run.stall_timeout, self._run.shard_timeout)
        while True:
            looked_at = time.monotonic()
            data = None
            poll.modify(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            ready = dict(poll.poll(1000 * (pacing.TICK if self._batch_left > 1 else slow_tick)))
            if self._signals[0] in ready and signal.SIGTERM in os.read(self._signals[0], 4096):
                self._post(Signalled(self._number))
            flags = ready.get(self._socket.fileno(), 0)
            if flags & select.POLLOUT:
                self._flush()
            if flags & ~select.POLLOUT:
                data = b""
                with suppress(ConnectionError):
                    data = self._socket.recv(wire.CHUNK)
            # Its own children may keep the socket open after it has died.
            if data == b"" or (data is None and self._process.poll() is not None and not poll.poll(0)):
                break
            if data:
                received += data
                self._pass_on(wire.decode(received))
            if not data or len(data) < wire.CHUNK:
                self.heard_until = looked_at
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._post(Died(self._number, self._process.returncode, self._log_of(None)))

    def _pass_on(self, reports: list[wire.Report | wire.Used]) -> None:
        passed: list[wire.Report] = []
        memory, batch_log = None, None
        for report in reports:
            match report:
                case wire.Done():
                    if batch_log is None or self._run.shard_slots > 1:
                        batch_log = self._log_of(report.call)
                    report = report._replace(log=batch_log) if batch_log else report
                case wire.Printed():
                    printed = self._printed.get(report.call, "") + report.text
                    self._printed[report.call] = printed[-_LOG_KEPT:]
                    continue
                case wire.Used():
                    self._on_code(report.code)
                    continue
                case wire.Raised():
                    report = self._explained(report)
                case wire.Loaded():
                    self._answers_trace = report.answers_trace
                case wire.LoadFailed():
                    report = report._replace(cause=fit_for_a_log(report.cause), log=self._log_of(None))
            passed.append(report)
        has_a_call_ended = any(type(one) in (wire.Done, wire.Raised) for one in passed)
        if has_a_call_ended and time.monotonic() >= self._measure_after:
            memory = self._measure()
        if passed:
            self._batch_left -= sum(type(one) is wire.Done for one in passed)
            left = self._batch_left  # read before the next batch can start
            self._post(Heard(self._number, passed, memory))
            last = passed[-1]
            if left > 1 and isinstance(last, wire.Done):
                # Waking for each result would cost more than these shards do, so most of the rest gather first.
                time.sleep(min(0.8 * left * last.seconds, 0.02))

    def _measure(self) -> int:
        began = time.thread_time()
        if self._run.max_memory or time.monotonic() >= self._search_after:
            self._tree = processes.tree_of(self._process.pid, self._owner)
            self._search_after = time.monotonic() + (time.thread_time() - began) / _SEARCH_SHARE
        memory = processes.memory_of(self._tree)
        pause = max(20 * (time.thread_time() - began), 0 if self._run.max_memory else 1)
        self._measure_after = time.monotonic() + pause
        return memory

    def _log_of(self, call: int | None) -> str:
        if call is None or self._run.shard_slots == 1:
            self._pump.drain()
            text = self._output.since(self._log_start, _LOG_KEPT)
        else:
            text = fit_for_a_log(as_last_drawn(self._printed.pop(call, "")))
        return text if text.endswith("\n") or not text else f"{text}\n"

    def _explained(self, raised: wire.Raised) -> wire.Raised:
        call, cause, error, _ = raised
        text = self._log_of(call)
        error = fit_for_a_log(error)
        if len(error) > _ERROR_KEPT:
            error = f"{error[: _ERROR_KEPT // 2]}\n[...]\n{error[-_ERROR_KEPT // 2 :]}"
        if self._run.command and cause in ("exception", "no_output"):  # only what it printed can tell
            if "No space left on device" in text:
                cause = "storage"
            elif kind := gpu_fault_in_text(text):
                cause = "oom" if kind == "oom" else "gpu_error"
        return wire.Raised(call, cause, error, text)

    def dump_stack(self, call: int | None, fault: Fault | None) -> Overdue | None:
        """Have every thread's stack written to the log, even while the GIL is held."""
        before = self._output.written
        if call is not None:
            self.send(wire.Trace(call))
        self._process.send_signal(signal.SIGUSR1)
        awaited = wire.TRACED if call is not None and self._answers_trace else ""
        for _ in range(40):
            seen = self._output.written
            time.sleep(0.05)
            self._pump.drain()
            if before < seen == self._output.written and awaited in self._output.since(before, _LOG_KEPT):
                break
        if call is None or fault is None:
            return None
        stacks = self._output.since(before, _LOG_KEPT) if self._run.shard_slots > 1 else ""
        return Overdue(call, fault.model_copy(update={"log": self._log_of(call) + stacks}))

    def close(self, patience: float) -> None:
        """End it and everything that it started. With `patience`, it may first close the handler and exit."""
        if patience:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            if not processes.wait_until(lambda: self._process.poll() is not None, patience):
                log.warning("The handler process had not ended after %gs, and is killed.", patience)
        processes.end_tree(self._process.pid if self._process.poll() is None else None, owner=self._owner)
        self._watchdog.kill()
        self._watchdog.communicate()
        self._listener.join(6)
        self._pump.drain()
        if not self._listener.is_alive():
            with self._sending:
                self._socket.close()
            for descriptor in self._signals:
                os.close(descriptor)
