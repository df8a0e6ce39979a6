"""The middle stage: lease fetched shards, run them, and send each to its commit or its judgement."""

import itertools
import logging
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardfleet.consumers.committing import Committer
from shardfleet.consumers.context import Context, Work
from shardfleet.consumers.courier import Courier
from shardfleet.consumers.fetching import Fetcher
from shardfleet.consumers.handler_process import HandlerProcess
from shardfleet.consumers.host import disk_free
from shardfleet.consumers.judging import Judge
from shardfleet.consumers.readiness import Readiness
from shardfleet.consumers.seat import Seat, is_shared
from shardfleet.consumers.watching import Watch
from shardfleet.gpu.faults import gpu_fault_in_text
from shardfleet.ledger.consumer_ledger import Grants
from shardfleet.model import blame
from shardfleet.model.errors import StoreError
from shardfleet.model.failure import Fault, History
from shardfleet.model.receipt import add_counts

log = logging.getLogger(__name__)


class Handling:
    def __init__(
        self,
        context: Context,
        seat: Seat,
        readiness: Readiness,
        fetcher: Fetcher,
        committer: Committer,
        courier: Courier,
        judge: Judge,
    ) -> None:
        self.shard_seconds: float | None = None  # recent handler time; rises at once and falls slowly
        self._context = context
        self._seat = seat
        self._readiness = readiness
        self._fetcher = fetcher
        self._committer = committer
        self._courier = courier
        self._judge = judge
        self._numbers = itertools.count()

    def handle(self, works: Sequence[Work], process: HandlerProcess) -> bool:
        """False if the ledger is granting nothing just now."""
        context = self._context
        works, grants = self._begin(works)
        granted = self._sort_out(works, grants)
        tried_before = grants.histories.keys() | grants.losses.keys()
        # A shard with a past runs alone, so that whatever it does falls on no neighbour.
        batch = (
            list(itertools.takewhile(lambda work: work.job.id not in tried_before, granted)) or granted[:1]
        )
        self._unstart(granted[len(batch) :])
        if not batch:
            return "wait" not in grants.verdicts
        first = batch[0]
        history, losses = grants.histories.get(first.job.id, History()), grants.losses.get(first.job.id, 0)
        if first.job.id in tried_before:
            if not self._judge.admits(first, history, losses):
                return True
            first.checkpointed = True
            while losses and not self._committer.wait(0, 0.1) and not context.stopping.is_set():
                pass
        self._run(batch, process, history)
        return True

    def _begin(self, works: Sequence[Work]) -> tuple[list[Work], Grants]:
        context = self._context
        fresh = []
        for work in works:
            if context.in_hand.setdefault(work.job.id, work) is work:
                fresh.append(work)
            else:  # a second message for a shard that we are running or committing
                self._courier.defer(work, blame.DEFER_DELAY)
        context.token += 1
        jobs = [work.job for work in fresh]
        return fresh, context.persist(lambda: context.ledger.begin(jobs, context.token)) if jobs else Grants(
            [], {}, {}
        )

    def _sort_out(self, works: Sequence[Work], grants: Grants) -> list[Work]:
        context = self._context
        granted, waiting = [], []
        for work, verdict in zip(works, grants.verdicts, strict=True):
            if verdict == "granted" or (verdict == "held" and work.source == "backup"):
                work.token, work.leased, work.outranked = context.token, True, verdict == "held"
                granted.append(work)
                continue
            context.let_go([work])
            if verdict == "wait":
                waiting.append(work)
            elif verdict == "held":
                self._courier.defer(work, blame.DEFER_DELAY)
            else:
                work.drop_downloads()
                if verdict == "unknown":
                    self._courier.reject(
                        work.body, work.delivery, f"foreign: the run has no shard {work.job.id!r:.200}"
                    )
                else:
                    self._courier.ack([work])
        self._fetcher.put_back(waiting)
        return granted

    def _unstart(self, works: Sequence[Work]) -> None:
        if not works:
            return
        context = self._context
        for work in works:
            work.leased = False
        context.persist(lambda: context.ledger.release([work.job.id for work in works], works[0].token))
        context.let_go(works)
        self._fetcher.put_back(works)

    def _run(self, batch: Sequence[Work], process: HandlerProcess, history: History) -> None:
        context = self._context
        for position, work in enumerate(batch):
            if work.missing_input and position:
                self._unstart(batch[position:])
                batch = batch[:position]
                break
            if work.missing_input:
                self._unstart(batch[1:])
                self._settle(
                    work,
                    Fault(cause="exception", error=f"The input {work.missing_input} is missing."),
                    history,
                )
                return
        tasks = [self._task(work, process.code_hash) for work in batch]
        started = time.monotonic()
        context.handler_time.start()
        ending = Watch(context, self._seat, process, self._done, self._unstart).follow(batch, tasks)
        context.handler_time.stop()
        if batch[0].source == "backup":
            context.spent["backup"] += time.monotonic() - started
        if ending is not None:
            work, fault = ending
            with suppress(OSError):
                shutil.rmtree(tasks[batch.index(work)]["scratch"], ignore_errors=True)
            self._settle(work, fault, history if work is batch[0] else History())

    def _task(self, work: Work, code_hash: str) -> dict[str, Any]:
        context, number = self._context, next(self._numbers)
        # Libraries choose a format by the suffix, so the temporary name ends as the final one does.
        work.output = f"{context.staging}/{number}-{work.name.rpartition('/')[2][-48:]}"
        work.code_hash = code_hash
        task = {
            "id": work.job.id,
            "inputs": work.inputs,
            "output": work.output,
            "scratch": f"{context.spec.scratch}/work-{number}",
            "fields": work.job.fields,
            "attempt": work.attempt,
            "oom_count": work.ooms,
        }
        # The last attempt starts afresh, in case the checkpoint is what keeps failing.
        if work.checkpointed and not 1 < context.run.max_attempts <= work.attempt:
            work.downloads = work.downloads or Path(context.spec.scratch, f"checkpoint-{number}")
            folder = work.downloads / f".checkpoint-{number}"
            if found := context.persist(lambda: self._load_checkpoint(work, code_hash, folder)):
                work.inherited = work.counts = found[1]
                task |= {"checkpoint": str(found[0]), "counts": found[1]}
        return task

    def _load_checkpoint(
        self, work: Work, code_hash: str, folder: Path
    ) -> tuple[Path, dict[str, float]] | None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"Cannot write to {folder}: {error.strerror}.", "Set SHARDFLEET_SCRATCH."
            ) from None
        return self._context.checkpoints.load(work.job, code_hash, folder)

    def _done(self, works: Sequence[Work]) -> None:
        self._committer.add(works)
        for work in works:
            self._judge.succeeded()
            work.drop_downloads()
            add_counts(
                self._context.counted, {n: v - work.inherited.get(n, 0) for n, v in work.counts.items()}
            )
        mean = sum(work.seconds for work in works) / len(works)
        recent = mean if self.shard_seconds is None else self.shard_seconds
        self.shard_seconds = mean if mean > 10 * recent else 0.7 * recent + 0.3 * mean

    def _settle(self, work: Work, fault: Fault, history: History) -> None:
        context = self._context
        fault = self._look_closer(fault)
        self._remove_leftovers(work)
        if fault.cause == "gpu_error":
            self._readiness.unload()
        card_shared = False
        if fault.cause == "oom":
            # With our process gone, whatever still fills the card is a neighbour's.
            before = self._seat.cards(fresh=True)
            if before:
                self._readiness.unload()
                cards = self._seat.cards(fresh=True)
                if card_shared := is_shared(cards):
                    self._readiness.wait_for_room(cards)
        charged = self._judge.faulted(work, fault, history, card_shared=card_shared)
        if (
            charged
            and fault.cause != "permanent"
            and blame.should_reload(self._judge.streak)
            and not context.stopping.is_set()
        ):
            self._readiness.unload()

    def _look_closer(self, fault: Fault) -> Fault:
        """An exception may be the symptom of a lost card, a full disk or a vanished folder."""
        context = self._context
        if fault.cause in ("handed_back", "gpu_lost"):
            return fault
        if self._seat.lost_card(fresh=True):
            return fault.model_copy(update={"cause": "gpu_lost"})
        try:
            context.records.confirm(context.spec.run_id)
            self._fetcher.inputs.check_root()
            full = any(free is not None and free < 65536 for free in map(disk_free, self._readiness.folders))
            gone = context.staging is None or not context.staging.is_dir()
        except StoreError:
            full = gone = True
        in_log = context.run.command is not None and "No space left on device" in fault.log
        if full or gone or in_log or fault.cause == "storage":
            self._readiness.recheck()
            return fault.model_copy(update={"cause": "storage"})
        if context.run.command is not None and (kind := gpu_fault_in_text(fault.log)):
            return fault.model_copy(update={"cause": "oom" if kind == "oom" else "gpu_error"})
        return fault

    def _remove_leftovers(self, work: Work) -> None:
        folder, name = os.path.split(work.output)
        with suppress(OSError):
            for entry in os.scandir(folder):
                if entry.name.startswith(name.partition("-")[0] + "-"):
                    shutil.rmtree(entry.path) if entry.is_dir(follow_symlinks=False) else os.unlink(
                        entry.path
                    )
