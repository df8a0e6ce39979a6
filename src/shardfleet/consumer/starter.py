"""Starting consumer processes. One does its imports and waits for its spec, so it can be started ahead of need."""

import json
import os
import secrets
import signal
import subprocess
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, NamedTuple

from shardfleet.host.machine import free_cores, host_name, thread_variables
from shardfleet.host.processes import end_tree
from shardfleet.spec.compat import module_command

STANDBY = "standby"
AT_THE_END, AT_A_CHECKPOINT = "end", "checkpoint"  # where a consumer may be told to leave its shards


class Standby(NamedTuple):
    """What a consumer is told first, if it is to start its handler process ahead as well."""

    id: str
    variables: Mapping[str, str]  # for the handler
    for_rows: bool
    environment: str | None


class StartedConsumer(NamedTuple):
    id: str
    process: "subprocess.Popen[str]"

    def tell(self, line: str) -> None:
        assert self.process.stdin is not None
        with suppress(OSError, ValueError):
            print(line, file=self.process.stdin, flush=True)


def close_pipe(pipe: IO[str] | None) -> None:
    if pipe is not None:
        with suppress(OSError):
            pipe.close()


def start_consumer(*words: str, pipes_stderr: bool) -> StartedConsumer:
    """The first of the `words` is for lists of processes."""
    # The child inherits the mask, so Ctrl-C cannot hit it before it has chosen to ignore that.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        process = subprocess.Popen(
            [*module_command("shardfleet.consumer"), *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if pipes_stderr else None,
            encoding="utf-8",
            errors="replace",
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return StartedConsumer(f"{host_name()}-{secrets.token_hex(4)}", process)


class Standbys:
    """Consumers whose two processes have done their imports, so that work waits only for the model's load.

    Thread counts are read during those imports, so all that it gives have the same. The free `cores` are counted
    before any starts, or its imports would look like a neighbour's load.
    """

    def __init__(self, title: str, consumers_on_the_host: int, *, pipes_stderr: bool) -> None:
        self.cores = free_cores()
        self.variables = thread_variables(self.cores, consumers_on_the_host, os.environ)
        self._title = title
        self._pipes_stderr = pipes_stderr
        self._ready: deque[StartedConsumer] = deque()

    def _start(self, for_rows: bool, environment: str | None) -> StartedConsumer:
        consumer = start_consumer(self._title, STANDBY, pipes_stderr=self._pipes_stderr)
        consumer.tell(json.dumps(Standby(consumer.id, self.variables, for_rows, environment)))
        return consumer

    def fill(self, count: int, *, for_rows: bool) -> None:
        while len(self._ready) < count:
            self._ready.append(self._start(for_rows, None))

    def take(self, environment: str | None, *, for_rows: bool) -> StartedConsumer:
        """Those that are ready have this process's own libraries."""
        if self._ready and environment is None:
            return self._ready.popleft()
        return self._start(for_rows, environment)

    def close(self) -> None:
        while self._ready:
            consumer_id, process = self._ready.pop()
            end_tree(process.pid, owner=consumer_id)
            process.wait()
            for pipe in (process.stdin, process.stdout, process.stderr):
                close_pipe(pipe)
