"""Playing one schedule from publish to verdict."""

import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from typing import NamedTuple

from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.status import ENDED
from tests.chaos.faults import FAULTS
from tests.chaos.promises import violations_of
from tests.chaos.schedule import LEDGER_LOSSES
from tests.chaos.stage import Stage
from tests.support.waiting import wait_for

END_PATIENCE = 90  # after the last fault
_STALL = 3  # a fault waits this long for its share of outputs; then it strikes during the recovery


class Outcome(NamedTuple):
    violations: list[tuple[str, object]]
    injected: Counter  # only faults that struck while outputs were still missing
    seconds: float


def play(schedule, folder, rabbit, redis):
    started, stage, violations = time.monotonic(), Stage(schedule, folder, rabbit, redis), []
    try:
        with stage:
            stage.begin()
            try:
                _inject_all(stage)
                violations += _await_end(stage)
                violations += violations_of(stage)
            finally:
                _keep_evidence(stage)
        violations += stage.watcher.violations.items()
        stage.delete_queues()
    except Exception:
        stage.errors.append(traceback.format_exc())
    violations += [("harness", error) for error in stage.errors]
    return Outcome(violations, stage.injected + Counter(schedule.conditions), time.monotonic() - started)


def within(seconds, condition):
    with suppress(AssertionError):
        return wait_for(condition, "", seconds)
    return False


def _inject_all(stage):
    wait_for(lambda: stage.progress, "the first output", END_PATIENCE)
    threads = []
    for fault in stage.schedule.faults:
        within(_STALL, lambda at=fault.at: stage.progress >= at)
        threads.append(threading.Thread(target=_inject, args=(stage, fault), daemon=True))
        threads[-1].start()
    for thread in threads:
        thread.join()


def _inject(stage, fault):
    action, needs = FAULTS[fault.kind]
    with ExitStack() as held:
        for name in sorted(needs):
            held.enter_context(stage.locks[name])
        if stage.progress == 1:
            return
        _note(stage, f"{fault} begins")
        try:
            if action(stage, fault) is not False:
                stage.injected[fault.kind] += 1
        except Exception:
            stage.errors.append(traceback.format_exc())
        _note(stage, f"{fault.kind} is over")


def _note(stage, text):
    now = time.time()
    stage.log.append(f"{time.strftime('%H:%M:%S')} {now:.3f} {len(stage.watcher.first_seen)} outputs: {text}")


def _await_end(stage):
    if not within(END_PATIENCE, lambda: all(host.command.poll() is not None for host in stage.hosts)):
        yield "run did not end", f"{len(stage.watcher.first_seen)} of {len(stage.shards)} outputs"
        return
    # A ledger that was lost as the run ended has nobody left to rebuild it, and a consumer may leave on
    # seeing _SUCCESS a moment before the ledger hears of it.
    if not within(2, lambda: stage.ledger.state() in ENDED) and stage.injected.keys() & LEDGER_LOSSES:
        _note(stage, "publishing once more, for the ledger")
        stage.project.publish()
    for monitor in stage.monitors:
        if monitor.command.poll() is not None:
            yield "monitor died", monitor.command.log.name
        monitor.command.terminate()
    if not within(30, lambda: not stage.project.processes()):
        yield "process left", [process.cmdline() for process in stage.project.processes()]


def _keep_evidence(stage):
    stage.project.write("faults.log", "\n".join([repr(stage.schedule), *stage.log, ""]))
    with suppress(ShardfleetError):
        if status := stage.ledger.status():
            stage.project.write("status.json", status.model_dump_json(indent=2))
