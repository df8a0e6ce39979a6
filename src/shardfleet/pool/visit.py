"""All that a host does for one ticket and that may be slow, in a thread, so that it holds up no other run."""

import logging
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.lender import Borrower, borrower_for
from shardfleet.output.records import records_of
from shardfleet.planning.run_upkeep import RunUpkeep
from shardfleet.pool.environments import Environments
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.shared.secret import Secret
from shardfleet.snapshot import archive
from shardfleet.snapshot.archive import DependencyLock
from shardfleet.spec.errors import HostError, ShardfleetError, StoreError
from shardfleet.spec.pool import Ticket
from shardfleet.spec.run import Run
from shardfleet.spec.steps import naming_the_step

log = logging.getLogger(__name__)

_LOOKS_BEFORE_STALE = 6


class HostMeans(NamedTuple):
    """What a pool's host has for its guests."""

    urls: ServerUrls
    server: Ledger
    secret: Secret
    gpus: str | None
    core_shares: Sequence[str]
    environments: Environments


class Visit:
    """It unpacks the snapshot and builds the environments. It keeps them until `end`, even after an error."""

    def __init__(self, ticket: Ticket, means: HostMeans) -> None:
        self.doing = "fetching its code"
        self.borrowers: dict[str, Borrower] = {}  # by run id, once it `is_ready`
        self.unfit: dict[str, HostError] = {}  # the steps that this host cannot serve
        self._ticket = ticket
        self._means = means
        self._upkeep: RunUpkeep | None = None
        self._error: ShardfleetError | None = None
        self._lost_at = float("inf")  # when the output counts as out of reach, unless it answers before
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._stay, name="visit", daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return self._upkeep is not None

    @property
    def error(self) -> ShardfleetError | None:
        if time.monotonic() > self._lost_at:
            return StoreError(f"{self._ticket.output} cannot be reached.", "Check that it is mounted here.")
        if self._upkeep and self._upkeep.error:
            return _as_expected(self._upkeep.error)
        return self._error

    def is_behind(self) -> bool:
        return self._upkeep is not None and self._upkeep.is_behind()

    def set_pace(self, *, is_at_work: bool) -> None:
        """A pool may have many runs that only wait, and each of its hosts keeps up all of them."""
        if self._upkeep:
            self._upkeep.is_leisurely = not is_at_work

    def end(self) -> None:
        self._ended.set()

    def join(self, patience: float) -> None:
        self._thread.join(patience)

    def _stay(self) -> None:
        with ExitStack() as stack:
            try:
                self._watch(self._prepare(stack))
            except Exception as error:
                self._error = _as_expected(error)
                self._ended.wait()

    def _prepare(self, stack: ExitStack) -> dict[str, Run]:
        """Returns the steps whose records ask for this ticket, by their ids."""
        ticket, means = self._ticket, self._means
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="shardfleet-code-", ignore_cleanup_errors=True)
        )
        runs, locks, _ = archive.unpack(records_of(ticket.output).store, ticket.snapshot, Path(folder))
        steps = {}
        for run_id, run, lock in zip(ticket.runs, runs, locks, strict=True):
            stored = records_of(run).require_run().ticket
            if stored and stored.work == ticket.work:
                steps[run_id] = run
                with naming_the_step(run.step):
                    self._admit(run_id, run, lock, stack)
        if not steps:
            raise StoreError(f"{ticket.output} no longer asks for this code.", "Publish it again.")
        ledgers = [RunLedger(means.server, run_id) for run_id in steps]
        self._upkeep = stack.enter_context(
            RunUpkeep([*steps.values()], ledgers, means.urls, source_goes_on=True)
        )
        return steps

    def _admit(self, run_id: str, run: Run, lock: DependencyLock | None, stack: ExitStack) -> None:
        means = self._means
        try:
            allocation = ConsumerAllocation.for_run(run, means.gpus, means.core_shares)
        except HostError as error:
            self.unfit[run_id] = error
            return
        environment = None
        if lock:
            self.doing = "building its environment"
            environment = str(stack.enter_context(means.environments.using(lock.pins, self._ended)))
        self.borrowers[run_id] = borrower_for(run, RunLedger(means.server, run_id), allocation, environment)

    def _watch(self, steps: dict[str, Run]) -> None:
        """A mount that hangs raises nothing, so the output is judged by its silence."""
        run_id, run = next(iter(steps.items()))
        records = records_of(run)
        self._lost_at = time.monotonic() + run.stale_after
        while not self._ended.wait(run.stale_after / _LOOKS_BEFORE_STALE):
            try:
                records.confirm(run_id)
                self._lost_at = time.monotonic() + run.stale_after
            except StoreError as error:
                log.debug("Could not reach %s: %s", run.name, error.cause)


def _as_expected(error: Exception) -> ShardfleetError:
    """Whatever one run brings about, the host goes on."""
    if isinstance(error, ShardfleetError):
        return error
    return ShardfleetError(f"{type(error).__name__}: {error}")
