"""The middle stage: lease fetched shards, run them, and send each to its commit or its judgement."""

import itertools
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardfleet.consumer.committing import Committer
from shardfleet.consumer.context import Context, Work
from shardfleet.consumer.courier import Courier
from shardfleet.consumer.diagnosis import true_cause
from shardfleet.consumer.fetching import Fetcher
from shardfleet.consumer.handler_process import HandlerProcess
from shardfleet.consumer.judging import Judge
from shardfleet.consumer.readiness import Readiness
from shardfleet.consumer.seat import Seat, is_shared
from shardfleet.consumer.watching import Watch
from shardfleet.host.machine import make_scratch
from shardfleet.ledger.consumer_ledger import Grants
from shardfleet.model import blame
from shardfleet.model.failure import Fault, History
from shardfleet.model.receipt import add_counts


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

        def runs_alone(work: Work) -> bool:
            """So that whatever it does falls on no neighbour."""
            return work.job.id in tried_before or work.missing_input is not None

        batch = list(itertools.takewhile(lambda work: not runs_alone(work), granted)) or granted[:1]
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
        if not fresh:
            return fresh, Grants([], {}, {})
        jobs = [work.job for work in fresh]
        return fresh, context.persist(lambda: context.ledger.begin(jobs, context.token))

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
        if missing := batch[0].missing_input:
            self._settle(
                batch[0], Fault(cause="exception", error=f"The input {missing} is missing."), history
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
            self._settle(work, fault, history if work is batch[0] else History())

    def _task(self, work: Work, code_hash: str) -> dict[str, Any]:
        context, number = self._context, next(self._numbers)
        # Libraries choose a format by the suffix, so the temporary name ends as the final one does.
        work.output = f"{context.staging}/{number}-{work.name.rpartition('/')[2][-48:]}"
        work.scratch = f"{context.spec.scratch}/work-{number}"
        work.code_hash = code_hash
        task = {
            "id": work.job.id,
            "inputs": work.inputs,
            "output": work.output,
            "scratch": work.scratch,
            "fields": work.job.fields,
            "attempt": work.attempt,
            "oom_count": work.ooms,
        }
        # The last attempt starts afresh, in case the checkpoint is what keeps failing.
        if work.checkpointed and not 1 < context.run.max_attempts <= work.attempt:
            work.downloads = work.downloads or Path(context.spec.scratch, f"checkpoint-{number}")
            folder = work.downloads / f".checkpoint-{number}"
            load = context.checkpoints.load
            if found := context.persist(lambda: load(work.job, code_hash, make_scratch(folder))):
                work.inherited = work.counts = found[1]
                task |= {"checkpoint": str(found[0]), "counts": found[1]}
        return task

    def _done(self, works: Sequence[Work]) -> None:
        self._committer.add(works)
        for work in works:
            self._judge.succeeded()
            work.drop_downloads()
            add_counts(self._context.counted, work.fresh_counts)
        mean = sum(work.seconds for work in works) / len(works)
        recent = mean if self.shard_seconds is None else self.shard_seconds
        self.shard_seconds = mean if mean > 10 * recent else 0.7 * recent + 0.3 * mean

    def _settle(self, work: Work, fault: Fault, history: History) -> None:
        context, readiness = self._context, self._readiness
        fault.cause = true_cause(fault, context, self._seat, self._fetcher.inputs)
        _remove_leftovers(work)
        card_shared = False
        if fault.cause == "storage":
            readiness.recheck()
        elif fault.cause == "gpu_error":
            readiness.unload()
        elif fault.cause == "oom" and self._seat.cards():
            # With our process gone, whatever still fills the card is a neighbour's.
            readiness.unload()
            cards = self._seat.cards(fresh=True)
            if card_shared := is_shared(cards):
                readiness.wait_for_room(cards)
        charged = self._judge.faulted(work, fault, history, card_shared=card_shared)
        if charged and fault.cause != "permanent" and blame.should_reload(self._judge.streak):
            readiness.unload()


def _remove_leftovers(work: Work) -> None:
    """Its scratch folder, its output, and whatever the handler wrote under a longer name."""
    if not work.output:  # it never started
        return
    shutil.rmtree(work.scratch, ignore_errors=True)
    folder, name = os.path.split(work.output)
    with suppress(OSError):
        for entry in [entry for entry in os.scandir(folder) if entry.name.startswith(name)]:
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            else:
                os.unlink(entry.path)
