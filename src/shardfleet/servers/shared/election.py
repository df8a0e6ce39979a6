"""The election of the host that serves a shared run, as a pure step: an event goes in, and instructions come out.

Every host looks at the run's host record again and again. It follows the host that the record names, and claims the
next record if that host has gone silent or is cut off. The store lets only one claim win.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shardfleet.output.host_record import HostRecord
from shardfleet.servers.shared.errors import DisplacedError, out_of_reach
from shardfleet.spec.errors import ShardfleetError

_WARN_AFTER = 5.0  # seconds without reaching servers that are said to be ready
_SHARERS_FIRST = (
    3.0  # seconds for a host with --share to claim a vacant run, before one without gives up on it
)

# Events


class Looked(NamedTuple):
    """The newest host record has been read."""

    record: HostRecord | None
    is_vacant: bool
    is_ours: bool = False
    has_beaten: bool = False
    shares_secret: bool = True
    is_run_complete: bool = False
    have_servers_booted: bool = False  # this host's own


class Claimed(NamedTuple):
    """The answer to Claim."""

    record: HostRecord | None  # None if another host was quicker


class ServersNamed(NamedTuple):
    """The answer to NameServers, if Redis took it."""


class Pinged(NamedTuple):
    servers: str | None  # those that the relay led to when the ping was sent
    answered: bool


class Leaving(NamedTuple):
    """The command is ending, so it should start no servers."""


ElectionEvent = Looked | Claimed | ServersNamed | Pinged | Leaving

# Instructions


class Claim(NamedTuple):
    """Create the next record: for the servers that run here, or else for new ones."""


class StartServers(NamedTuple):
    pass


class StopServers(NamedTuple):
    pass


class NameServers(NamedTuple):
    """Tell our Redis which record it belongs to, so that its locks stop counting once that is replaced."""


class RewriteRecord(NamedTuple):
    """Show that this host is alive."""


class ForwardStops(NamedTuple):
    """Pass on a pause or a cancellation that came through the store."""


class LeadTo(NamedTuple):
    """Point the relay at these servers."""

    record: HostRecord


class Tell(NamedTuple):
    text: str
    is_warning: bool = False


ElectionInstruction = (
    Claim | StartServers | StopServers | NameServers | RewriteRecord | ForwardStops | LeadTo | Tell
)


@dataclass
class Election:
    """One host's part in the election. Only `step` changes it."""

    may_serve: bool
    stale_after: float
    patience: float  # for servers whose host is alive and out of reach
    looked_at: float
    occupied_at: float  # when another host last had the run
    reached_at: float  # when the servers last answered, or were last not expected to
    record: HostRecord | None = None  # as last looked at
    own_servers: str | None = None  # the last that this host started
    is_serving: bool = False
    leads_to: str | None = None  # the servers that the relay points at
    is_ready: bool = False  # those have booted
    is_reached: bool = False  # and answered the last ping
    had_contact: bool = False  # with another host's servers, since this host last served
    has_warned: bool = False
    is_leaving: bool = False
    error: ShardfleetError | None = None  # ends the command's use of these servers

    def is_settled(self, now: float) -> bool:
        """Whether nothing is about to happen, so that the next look can wait."""
        return self.is_serving or (self.is_ready and self.is_reached and now - self.reached_at < 1)


def step(election: Election, event: ElectionEvent, now: float) -> list[ElectionInstruction]:
    match event:
        case Looked() if election.error is None:
            return _looked(election, event, now)
        case Claimed():
            return _claimed(election, event.record, now)
        case ServersNamed():
            election.is_ready = True
        case Pinged() if event.servers == election.leads_to:
            _pinged(election, event.answered, now)
        case Leaving():
            election.is_leaving = True
    return []


def _looked(election: Election, look: Looked, now: float) -> list[ElectionInstruction]:
    if now - election.looked_at > max(election.stale_after, 5):  # we were frozen ourselves
        election.reached_at = now
    election.looked_at = now
    election.record = record = look.record
    if election.is_serving:
        return _serve(election, look)
    if record is None or look.is_vacant or _is_cut_off(election, record, now):
        return _fill_vacancy(election, look, now)
    election.occupied_at = now
    return _follow(election, look, record, now)


def _serve(election: Election, look: Looked) -> list[ElectionInstruction]:
    if look.record is None:  # someone has deleted it
        return [Claim()]
    if not look.is_ours:
        return _step_down(election)
    if look.have_servers_booted and not election.is_ready:
        return [NameServers(), RewriteRecord()]
    if election.is_ready and election.is_reached:
        return [RewriteRecord(), ForwardStops()]
    return [RewriteRecord()]


def _step_down(election: Election) -> list[ElectionInstruction]:
    election.is_serving = False
    election.is_reached = False
    return [
        Tell("Another host has taken the run over, so the servers here stop.", is_warning=True),
        StopServers(),
    ]


def _is_cut_off(election: Election, record: HostRecord, now: float) -> bool:
    """Whether a host that still writes its record has lost the network, rather than we.

    Only a host that has had contact may say so. Otherwise two hosts with a firewall between them would take the run
    from each other for ever.
    """
    if not (election.may_serve and election.had_contact and election.is_ready):
        return False
    if record.servers != election.leads_to or record.endpoint is None:
        return False
    is_alone = record.endpoint.ready and record.endpoint.peers == 0
    return is_alone and now - election.reached_at > record.stale_after


def _fill_vacancy(election: Election, look: Looked, now: float) -> list[ElectionInstruction]:
    if election.is_leaving:
        return []
    if election.leads_to and look.is_run_complete:  # its host has left because the work is done
        if not election.is_reached:
            election.error = DisplacedError()
        return []
    if election.may_serve:
        return [Claim()]
    if now - election.occupied_at > _SHARERS_FIRST:
        election.error = DisplacedError()
    return []


def _claimed(election: Election, won: HostRecord | None, now: float) -> list[ElectionInstruction]:
    if election.is_serving:
        return [] if won else _step_down(election)
    if won is None:
        return []
    election.is_serving = True
    election.own_servers = won.servers
    election.had_contact = False
    news = "Starting the run's RabbitMQ and Redis here."
    if election.record:
        news = f"{election.record.who} has gone silent or is cut off. {news}"
    return [Tell(news), StartServers(), _lead_to(election, won, now)]


def _follow(election: Election, look: Looked, record: HostRecord, now: float) -> list[ElectionInstruction]:
    if record.endpoint is None or not look.shares_secret:
        election.error = DisplacedError()
        return []
    instructions: list[ElectionInstruction] = []
    if record.servers != election.leads_to:
        if election.may_serve:
            instructions.append(Tell(f"Joining the run that {record.who} serves."))
        instructions.append(_lead_to(election, record, now))
    if not election.is_ready:
        election.is_ready = record.endpoint.ready
        election.reached_at = now
    unreached_for = now - election.reached_at
    if unreached_for > election.patience and look.has_beaten:
        election.error = out_of_reach(record)
    elif unreached_for > _WARN_AFTER and not election.has_warned:
        election.has_warned = True
        error = out_of_reach(record)
        instructions.append(Tell(f"{error.cause} If this lasts:\n{error.fix}", is_warning=True))
    return instructions


def _lead_to(election: Election, record: HostRecord, now: float) -> LeadTo:
    election.leads_to = record.servers
    election.is_ready = False
    election.is_reached = False
    election.reached_at = now
    return LeadTo(record)


def _pinged(election: Election, answered: bool, now: float) -> None:
    election.is_reached = answered
    if answered:
        election.reached_at = now
        election.has_warned = False
        election.had_contact = election.leads_to != election.own_servers
