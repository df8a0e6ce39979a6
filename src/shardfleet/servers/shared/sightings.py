"""What a command has seen of a run's host record over time, and so whether its host has gone silent. No I/O."""

from dataclasses import dataclass

from shardfleet.output.host_record import HostRecord

_SLOWEST_BEAT = 2.0
_MOST_PATIENCE = 20  # times our own `stale_after`, whatever a record asks for


def beat_interval(stale_after: float) -> float:
    """How often the serving host rewrites its record."""
    return min(stale_after / 5, _SLOWEST_BEAT)


@dataclass
class Sightings:
    """Silence is measured on this host's clock, and only while this host was looking."""

    stale_after: float
    looked_at: float
    record: HostRecord | None = None
    changed_at: float = 0
    has_beaten: bool = False  # its host has rewritten it since we first saw it

    def note(self, record: HostRecord | None, now: float) -> None:
        before = self.record
        if record != before:
            self.has_beaten = record is not None and before is not None and record.servers == before.servers
            self.changed_at = now
        elif now - self.looked_at > max(self.stale_after / 2, 1):  # we were frozen or cut off ourselves
            self.changed_at = now
        self.record = record
        self.looked_at = now

    @property
    def is_vacant(self) -> bool:
        """Whether there is no record, or only one that has gone stale."""
        if self.record is None:
            return True
        patience = min(self.record.stale_after, _MOST_PATIENCE * self.stale_after)
        return self.looked_at - self.changed_at > patience
