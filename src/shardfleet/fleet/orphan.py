"""When a machine should destroy itself, whether or not a controller is alive. No I/O."""

from shardfleet.fleet.notes import ExitReport
from shardfleet.spec.status import ConsumerState, RunStatus
from shardfleet.text.units import show_duration


class OrphanWatch:
    def __init__(self, label: str, orphan_timeout: float, boot_timeout: float, now: float) -> None:
        self._label = label
        self._timeout = orphan_timeout
        self._booting_until = now + boot_timeout
        self._contact_at = self._work_at = now
        self._shards = 0
        self._obstacle: str | None = None

    def note(self, status: RunStatus, now: float) -> None:
        mine = [c for c in status.consumers if c.instance == self._label and c.state != ConsumerState.STALE]
        states = {consumer.state for consumer in mine}
        shards = status.machines[self._label].shards if self._label in status.machines else 0
        if (
            shards != self._shards
            or ConsumerState.BUSY in states
            or (ConsumerState.LOADING in states and now < self._booting_until)
        ):
            self._work_at = now
        self._contact_at = now
        self._shards = shards
        self._obstacle = next((consumer.detail for consumer in mine if consumer.detail), None)

    def exit_report(self, now: float, funded_until: float | None) -> ExitReport | None:
        waited = show_duration(self._timeout)
        if funded_until is not None and now >= funded_until:
            return ExitReport(
                at=now, kind="unneeded", reason="The fleet has ended, or has reached max_spend."
            )
        if now - self._contact_at >= self._timeout:
            return ExitReport(
                at=now, kind="broken", reason=f"No contact with the run's servers for {waited}."
            )
        if now - self._work_at < self._timeout:
            return None
        if self._obstacle:
            return ExitReport(at=now, kind="broken", reason=f"No work for {waited}. {self._obstacle}")
        return ExitReport(at=now, kind="unneeded", reason=f"No work for {waited}.")
