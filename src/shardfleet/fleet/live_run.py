"""The controller's access to the run's real ledger and store."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from shardfleet.fleet import labels
from shardfleet.fleet.notes import ExitReport, Notes
from shardfleet.fleet.state import FleetState
from shardfleet.fleet.state_file import StateFile
from shardfleet.fleet.view import MachineOutput, MachineView, RunView
from shardfleet.output.records import Records
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.spec.errors import LedgerError, ShardfleetError
from shardfleet.spec.fleet_report import FleetReport
from shardfleet.spec.status import ConsumerState, ConsumerStatus, RunState, RunStatus
from shardfleet.text.display import printable
from shardfleet.text.redaction import redact

_ACTIVITIES: dict[str, ConsumerState] = {
    ConsumerState.IDLE: ConsumerState.IDLE,
    ConsumerState.BUSY: ConsumerState.BUSY,
    ConsumerState.QUARANTINED: ConsumerState.QUARANTINED,
    ConsumerState.DOWN: ConsumerState.QUARANTINED,
}


class LiveRun:
    def __init__(
        self, records: Records, ledger: RunLedger, file: StateFile, on_status: Callable[[RunStatus], None]
    ) -> None:
        self._records = records
        self._ledger = ledger
        self._file = file
        self._on_status = on_status
        self._notes = Notes(records.store)
        self._since = time.time()
        self._last_error: str | None = None

    def view(self) -> RunView:
        status = self._ledger.status(failures=1)
        if status is None:
            raise LedgerError("Redis has lost this run.", "Run `shardfleet publish` again.")
        self._on_status(status)
        consumers: dict[str, list[ConsumerStatus]] = defaultdict(list)
        elsewhere = 0
        for consumer in status.consumers:
            if consumer.state == ConsumerState.STALE:
                continue
            if consumer.instance and labels.run_of(consumer.instance):
                consumers[consumer.instance].append(consumer)
            else:
                elsewhere += len(consumer.shards)
        self._last_error = self._find_error(status) or self._last_error
        has_ended = status.ended or status.state == RunState.PARTIAL
        return RunView(
            state=status.state,
            remaining=status.shards.queued + max(0, status.shards.running - elsewhere),
            machines={
                label: _machine(label, consumers[label], status) for label in {*consumers, *status.machines}
            },
            exit_status=status.exit_status if has_ended else None,
            reason=printable(redact(status.reason)) if status.reason else None,
            last_error=printable(redact(self._last_error)).strip() if self._last_error else None,
        )

    def _find_error(self, status: RunStatus) -> str | None:
        if status.state == RunState.FAILED and status.failures:
            return f"{status.failures[0].shard}: {status.failures[0].error}"
        failing = next((c for c in status.consumers if c.streak and c.instance), None)
        log = self._ledger.log("consumer", failing.id) if failing else None
        if log:
            return "\n".join(log.splitlines()[-5:])
        events = [e for e in status.events if e.kind == "consumer_failed" and e.at >= self._since]
        return events[-1].message if events else None

    def exit_reports(self, labels: list[str]) -> dict[str, ExitReport]:
        return self._notes.exit_reports(labels)

    def save(self, state: FleetState, funded_until: float | None) -> None:
        self._records.confirm(state.run_id)
        self._file.save(state)
        self._notes.fund(funded_until)

    def announce(self, report: FleetReport) -> None:
        self._ledger.report_fleet(report)

    def block(self, reason: str) -> None:
        """Block the run. Consumers then exit, and their machines destroy themselves faster than we could."""
        with suppress(ShardfleetError):
            self._records.set_stop(RunState.BLOCKED, reason)
        with suppress(ShardfleetError):
            self._ledger.set_state(RunState.BLOCKED, reason)


def _machine(label: str, consumers: list[ConsumerStatus], status: RunStatus) -> MachineView:
    tally = status.machines.get(label)
    return MachineView(
        consumers=tuple(_ACTIVITIES.get(consumer.state, ConsumerState.LOADING) for consumer in consumers),
        tally=MachineOutput(tally.shards, dict(tally.counts)) if tally else None,
        failures=max((consumer.streak for consumer in consumers), default=0),
        detail=next((printable(redact(c.detail)) for c in consumers if c.detail), None),
    )
