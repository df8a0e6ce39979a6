"""The supervisor: starts this machine's consumers, replaces those that end, and obeys the monitor."""

import json
import logging
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from typing_extensions import Self

from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.spec import STOPPED, ConsumerSpec
from shardfleet.consumer.starter import (
    AT_A_CHECKPOINT,
    AT_THE_END,
    Standbys,
    StartedConsumer,
    close_pipe,
    start_consumer,
)
from shardfleet.host import machine as host
from shardfleet.host.processes import end_tree, ending_of, is_running, wait_until
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.settings import load_settings
from shardfleet.spec import backoff
from shardfleet.spec.errors import (
    ExitStatus,
    HostError,
    LedgerError,
    ShardfleetError,
    StoppedError,
    UnreachableError,
    UsageError,
)
from shardfleet.spec.grace import close_patience, exit_patience
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.spec.status import ENDED
from shardfleet.storage import open_store
from shardfleet.text.display import one_line

log = logging.getLogger(__name__)

_ERRORS: dict[int, type[ShardfleetError]] = {
    ExitStatus.UNEXPECTED: ShardfleetError,
    ExitStatus.USAGE: UsageError,
    ExitStatus.UNREACHABLE: UnreachableError,
    ExitStatus.STOPPED: StoppedError,
    ExitStatus.HOST: HostError,
}
_MAX_QUICK_CRASHES = 8


def respawn_delay(quick_exits: int) -> float:
    return 0 if quick_exits <= 1 else backoff.delay(quick_exits, 0.1, 30)


def _scratch_folder() -> Path:
    return Path(load_settings().scratch or tempfile.gettempdir()).absolute()


def retire_dead_consumers(run: Run, ledger: RunLedger) -> None:
    """Free at once what consumers killed on this machine still hold, instead of waiting for it to lapse."""
    space = host.pid_space()
    for consumer in ledger.consumers():
        if space and consumer.pid_space == space and not is_running(consumer.pid):
            ledger.retire(consumer.id)
            _sweep(run, consumer.id)


def _sweep(run: Run, consumer: str) -> None:
    end_tree(owner=consumer)
    shutil.rmtree(_scratch_folder() / f"shardfleet-{Path(consumer).name}", ignore_errors=True)
    store = open_store(run.output_location)
    if not store.remote:
        store.tidy(lambda writer: writer == consumer)


@dataclass
class _Slot:
    name: str
    id: str = ""
    process: "subprocess.Popen[str] | None" = None
    started: float = 0
    due: float = 0
    quick_exits: int = 0
    error: ShardfleetError | None = None
    ordered: bool = False
    unsent_spec: ConsumerSpec | None = None


class Supervisor:
    """Enter it, call `poll` until that returns True, and leave it to stop whatever still runs.

    While it `is_held`, its consumers do their imports and no more, since their cards are not free yet.
    """

    def __init__(
        self,
        run: Run,
        allocation: ConsumerAllocation,
        urls: ServerUrls,
        ledger: RunLedger,
        echo: Callable[[str], None] | None = None,
        first_shards: Sequence[ShardSpec] = (),
        *,
        is_held: bool = False,
        standbys: Standbys | None = None,
        environment: str | None = None,
    ) -> None:
        self.is_held = is_held
        self._is_draining = False
        self._first_shards = list(first_shards)
        self._run = run
        self._environment = environment
        self._allocation = allocation
        self._urls = urls
        self._ledger = ledger
        self._echo = echo
        numbers = range(allocation.first_slot, allocation.first_slot + allocation.consumers)
        self._slots = [_Slot(f"{host.host_name()}/{os.getpid()}/{number}") for number in numbers]
        self._scratch = _scratch_folder()
        self._cores = standbys.cores if standbys else host.free_cores()
        self._variables = host.thread_variables(self._cores, allocation.on_the_host, os.environ)
        self._standbys = standbys if standbys and standbys.variables == self._variables else None
        self._ended = False
        self._polled = self._obey_after = self._next_orders = time.monotonic()
        self._readers: list[threading.Thread] = []

    @property
    def consumer_ids(self) -> set[str]:
        return {slot.id for slot in self._slots if slot.process}

    def __enter__(self) -> Self:
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            os.rmdir(tempfile.mkdtemp(dir=self._scratch))
        except OSError as error:
            raise UsageError(
                f"Cannot write to the scratch folder {self._scratch}: {error.strerror}.",
                "Set SHARDFLEET_SCRATCH.",
            ) from None
        with suppress(LedgerError):
            retire_dead_consumers(self._run, self._ledger)
        self.poll()
        return self

    def __exit__(self, *_: object) -> None:
        running = [slot.process for slot in self._slots if slot.process]
        try:
            self.terminate()
            with suppress(LedgerError):
                self._ended = self._ended or self._ledger.state() in ENDED
            patience = close_patience(self._run.grace) + 2 if self._ended else exit_patience(self._run)
            self._await(running, patience)
        finally:  # a second Ctrl-C lands here: hand shards back at once
            for process in running:
                close_pipe(process.stdin)
            try:
                self._await(running, 0 if self._ended else 3)
            finally:
                for slot in self._slots:
                    self._clear_up(slot, None)
                for reader in self._readers:
                    reader.join(1)

    def terminate(self) -> None:
        """Begin the consumers' grace period. Leaving the `with` block waits for them."""
        for slot in self._slots:
            if slot.process:
                slot.process.terminate()

    def release(self) -> None:
        """Let consumers that were held begin."""
        self.is_held = False
        for slot in self._slots:
            if slot.process and slot.unsent_spec:
                StartedConsumer(slot.id, slot.process).tell(slot.unsent_spec.as_line())
                slot.unsent_spec = None

    def drain(self, *, at_a_checkpoint: bool = False) -> None:
        """Have the consumers leave after the shards in hand, or at their next checkpoints. None is replaced."""
        self._is_draining = True
        for slot in self._slots:
            if slot.process and slot.unsent_spec:
                close_pipe(slot.process.stdin)
            elif slot.process:
                StartedConsumer(slot.id, slot.process).tell(
                    AT_A_CHECKPOINT if at_a_checkpoint else AT_THE_END
                )

    @staticmethod
    def _await(processes: "list[subprocess.Popen[str]]", patience: float) -> None:
        wait_until(lambda: all(process.poll() is not None for process in processes), patience)

    def poll(self) -> bool:
        """True once the run has ended. Raises when no consumer here can work."""
        now = time.monotonic()
        for slot in self._slots:
            if slot.process is not None and slot.process.poll() is not None:
                self._on_exit(slot, slot.process)
            if slot.process is not None and now - slot.started > 60:
                slot.error, slot.quick_exits = None, 0
        if not self._is_draining and all(slot.error and slot.process is None for slot in self._slots):
            raise next(slot.error for slot in self._slots if slot.error)
        all_erred = all(slot.error for slot in self._slots)
        for slot in self._slots:
            if (
                slot.process is None
                and not (self._ended or self._is_draining)
                and now >= slot.due
                and not all_erred
            ):
                self._spawn(slot)
        if now >= self._next_orders:
            self._next_orders = now + 0.5
            self._obey(now)
        return self._ended

    def _obey(self, now: float) -> None:
        # After our own outage or freeze, our consumers have had the same one; let them speak first.
        if now - self._polled > 2:
            self._obey_after = now + 2
        self._polled = now
        try:
            self._ended |= self._ledger.state() in ENDED
            ordered = self._ledger.restart_orders(self.consumer_ids)
        except LedgerError:
            self._obey_after = time.monotonic() + 3
            return
        for slot in self._slots:
            if slot.process is not None and slot.id in ordered and now >= self._obey_after:
                slot.ordered = True
                end_tree(slot.process.pid)

    def _spawn(self, slot: _Slot) -> None:
        if self._standbys:
            slot.id, process = self._standbys.take(self._environment, for_rows=self._run.by_rows)
        else:
            slot.id, process = start_consumer(one_line(self._run.name), pipes_stderr=bool(self._echo))
        slot.process = process
        spec = ConsumerSpec(
            id=slot.id,
            slot=slot.name,
            run=self._run,
            run_id=self._ledger.run_id,
            urls=self._urls,
            scratch=self._scratch / f"shardfleet-{slot.id}",
            host=host.host_name(),
            pid_space=host.pid_space(),
            instance=os.environ.get("SHARDFLEET_INSTANCE") or None,
            gpus=self._allocation.gpus,
            gpus_each=self._allocation.gpus_each,
            sharers=self._allocation.sharers,
            variables=self._variables,
            environment=self._environment,
            cores=max(self._cores // self._allocation.on_the_host, 1),
            first=self._first_shards.pop(0) if self._first_shards else None,
            memory_share=host.total_memory() // self._allocation.on_the_host,
        )
        slot.started = time.monotonic()
        slot.ordered = False
        slot.unsent_spec = spec
        if not self.is_held:
            self.release()
        if process.stderr is not None:
            self._readers = [reader for reader in self._readers if reader.is_alive()]
            self._readers.append(threading.Thread(target=self._relay, args=[process.stderr], daemon=True))
            self._readers[-1].start()

    def _relay(self, stream: IO[str]) -> None:
        with stream:
            while line := stream.readline(65536):
                if self._echo:
                    self._echo(line.rstrip("\n"))

    def _on_exit(self, slot: _Slot, process: "subprocess.Popen[str]") -> None:
        code = process.returncode
        report = process.stdout.read() if process.stdout else ""
        graceful = code in (ExitStatus.OK, STOPPED, -signal.SIGTERM, -signal.SIGUSR1)
        self._ended |= code == ExitStatus.OK
        slot.quick_exits = 0 if graceful else slot.quick_exits + 1
        slot.due = time.monotonic() + min(respawn_delay(slot.quick_exits), 2 if code < 0 else 30)
        slot.error = None
        why = "was told to stop" if graceful else ending_of(code)
        if slot.ordered:
            why = "was stale"
        if code in _ERRORS and report:
            slot.error = _ERRORS[code](*json.loads(report))
            slot.due += 5
            with suppress(LedgerError):
                self._ledger.record_event("consumer_failed", str(slot.error), slot.id)
            if not all(other.error for other in self._slots):
                log.warning("%s cannot work: %s", slot.id, slot.error.cause.splitlines()[0])
        elif code > 0 and slot.quick_exits >= _MAX_QUICK_CRASHES:
            slot.error = ShardfleetError(
                f"The consumer {why} {slot.quick_exits} times in a row.", "See its log."
            )
        is_replaced = not (self._ended or self._is_draining or slot.error)
        restart = f"Replaced {slot.id}, which {why}." if is_replaced else None
        if restart:
            log.warning("%s", restart)
        self._clear_up(slot, restart)

    def _clear_up(self, slot: _Slot, restart: str | None) -> None:
        process, slot.process = slot.process, None
        if process is None:
            return
        if process.poll() is None:
            end_tree(process.pid)
            process.poll()
        close_pipe(process.stdin)
        close_pipe(process.stdout)
        if restart or process.returncode not in (ExitStatus.OK, STOPPED):
            with suppress(ShardfleetError):
                self._ledger.retire(slot.id, restart, blameless=restart is None)
            _sweep(self._run, slot.id)
