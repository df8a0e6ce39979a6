"""The election of a shared run's host, simulated: kills, freezes, cuts and races on a made-up clock."""

import random
from dataclasses import dataclass, field

import pytest

from shardfleet.output.host_record import HostRecord, SharedEndpoint
from shardfleet.servers.shared import election
from shardfleet.servers.shared.election import Election
from shardfleet.servers.shared.errors import DisplacedError
from shardfleet.servers.shared.sightings import Sightings, beat_interval

STALE_AFTER = 10
BOOT = 4
TICK = 0.25
PATIENCE = 600
TAKEOVER = STALE_AFTER + 3 * beat_interval(STALE_AFTER) + BOOT + 2  # the longest that one may take


@dataclass
class Host:
    """Like the real one, it acts on what it saw some time ago: an instruction waits until its next turn."""

    name: str
    world: "World"
    may_serve: bool = True
    is_dead: bool = False
    frozen_until: float = 0
    look_at: float = 0
    number: int = 0  # of the newest record that it has seen
    held: HostRecord | None = None
    boots_at: float | None = None  # while its servers run
    to_do: list = field(default_factory=list)
    told: list = field(default_factory=list)

    def __post_init__(self):
        now = self.world.now
        self.state = Election(self.may_serve, STALE_AFTER, PATIENCE, now, now, now)
        self.sightings = Sightings(STALE_AFTER, now)

    @property
    def is_awake(self):
        return not self.is_dead and self.world.now >= self.frozen_until

    @property
    def has_booted(self):
        return self.boots_at is not None and self.world.now >= self.boots_at

    @property
    def holds(self):
        newest = self.world.newest
        return bool(self.held and newest and newest.servers == self.held.servers)

    def post(self, event):
        self.to_do += election.step(self.state, event, self.world.now)

    def take_turn(self):
        self.post(election.Pinged(self.state.leads_to, self.world.answers(self, self.state.leads_to)))
        if self.to_do:
            self.carry_out(self.to_do.pop(0))
        elif self.world.now >= self.look_at:
            self.look()

    def look(self):
        world = self.world
        self.number = max(world.files, default=0)
        self.sightings.note(world.newest, world.now)
        self.post(
            election.Looked(
                world.newest,
                is_vacant=self.sightings.is_vacant,
                is_ours=self.holds,
                has_beaten=self.sightings.has_beaten,
                is_run_complete=world.is_complete,
                have_servers_booted=self.has_booted,
            )
        )
        self.look_at = world.now + (beat_interval(STALE_AFTER) if self.state.is_settled(world.now) else 0)

    def record(self, servers):
        peers = sum(self.world.answers(other, servers) for other in self.world.followers_of(self, servers))
        endpoint = SharedEndpoint(
            addresses=[self.name],
            ports={"amqp": 1, "redis": 2},
            fingerprint="",
            ready=self.has_booted,
            peers=peers,
        )
        beat = self.held.beat + 1 if self.held else 0
        return HostRecord(
            servers=servers, host=self.name, pid=1, stale_after=STALE_AFTER, beat=beat, endpoint=endpoint
        )

    def carry_out(self, instruction):
        world = self.world
        match instruction:
            case election.Claim():
                servers = (
                    self.held.servers if self.state.is_serving else f"{world.random.getrandbits(64):016x}"
                )
                record = self.record(servers)
                has_won = self.number + 1 > max(world.files, default=0)
                world.files.setdefault(self.number + 1, record)
                if has_won:
                    self.number += 1
                    self.held = record
                    world.files = {self.number: record}
                self.post(election.Claimed(record if has_won else None))
            case election.StartServers():
                assert self.boots_at is None, "it runs two sets of servers"
                self.boots_at = world.now + BOOT
                world.starts.append(self.name)
            case election.StopServers():
                self.boots_at = None
            case election.NameServers():
                self.post(election.ServersNamed())
            case election.RewriteRecord():
                self.held = world.files[self.number] = self.record(self.held.servers)
            case election.Tell(text):
                self.told.append(text)


class World:
    def __init__(self, seed, names="abc"):
        self.random = random.Random(seed)
        self.now = 0.0
        self.files = {}
        self.cut = set()  # pairs of hosts that cannot reach each other; all can reach the store
        self.starts = []
        self.is_complete = False
        self.hosts = {}
        for name in names:
            self.join(name)

    def join(self, name, **keys):
        self.hosts[name] = Host(name, self, **keys)
        return self.hosts[name]

    @property
    def newest(self):
        return self.files[max(self.files)] if self.files else None

    @property
    def alive(self):
        return [host for host in self.hosts.values() if not host.is_dead]

    @property
    def server(self):
        [server] = [host for host in self.alive if host.state.is_serving and host.is_awake]
        return server

    def followers_of(self, server, servers):
        return [
            host
            for host in self.alive
            if host is not server and host.is_awake and host.state.leads_to == servers
        ]

    def answers(self, asker, servers):
        return any(
            host.held and host.held.servers == servers and host.has_booted and host.is_awake
            for host in self.alive
            if frozenset({host.name, asker.name}) not in self.cut
        )

    def cut_off(self, host):
        self.cut |= {frozenset({host.name, other}) for other in self.hosts if other != host.name}

    def go_on(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now += TICK
            for host in self.random.sample(self.alive, len(self.alive)):
                if host.is_awake:
                    host.take_turn()

    def assert_agreed(self):
        server = self.server
        assert server.holds
        for host in self.alive:
            assert (host.state.leads_to, host.state.is_reached, host.state.error) == (
                server.held.servers,
                True,
                None,
            )
            assert (host.boots_at is not None) == (host is server)


@pytest.fixture
def world():
    world = World(0)
    world.go_on(TAKEOVER)
    world.assert_agreed()
    return world


@pytest.mark.parametrize("seed", range(10))
def test_hosts_that_start_together_start_one_set_of_servers_and_keep_it(seed):
    world = World(seed, "abcdefgh")
    world.go_on(20 * STALE_AFTER)
    world.assert_agreed()
    assert len(world.starts) == 1


@pytest.mark.parametrize("seed", range(60))
def test_after_any_faults_all_that_are_left_agree_on_one_host(seed):
    world = World(seed, "abcd")
    draw = world.random
    for number in range(8):
        world.go_on(draw.uniform(0, 2 * STALE_AFTER))
        host = draw.choice([host for host in world.alive if host.state.is_serving] + world.alive[:2])
        match draw.choice(["kill", "freeze", "cut", "mend", "delete"]):
            case "kill":
                host.is_dead = True
                world.join(f"late-{number}")
            case "freeze":
                host.frozen_until = world.now + draw.uniform(0, 3 * STALE_AFTER)
            case "cut":
                world.cut_off(host)
            case "mend":
                world.cut.clear()
            case "delete":
                world.files.clear()
    world.cut.clear()
    world.go_on(3 * STALE_AFTER + 2 * TAKEOVER)
    world.assert_agreed()
    starts = len(world.starts)
    world.go_on(5 * STALE_AFTER)
    assert len(world.starts) == starts


@pytest.mark.parametrize("fault", ["kill", "freeze", "cut"])
def test_a_server_that_is_lost_is_replaced_once_and_in_time(world, fault):
    old = world.server
    old.is_dead = fault == "kill"
    if fault == "freeze":
        old.frozen_until = world.now + TAKEOVER + 1
    if fault == "cut":
        world.cut_off(old)
    world.go_on(STALE_AFTER / 2)
    assert len(world.starts) == 1
    world.go_on(TAKEOVER - STALE_AFTER / 2)
    assert world.server is not old
    assert all(host.state.is_reached for host in world.alive if host is not old)
    world.cut.clear()
    world.go_on(5 * STALE_AFTER)
    world.assert_agreed()
    assert len(world.starts) == 2


@pytest.mark.parametrize("fault", ["freeze", "cut"])
def test_a_follower_does_not_blame_the_server_for_its_own_fault(world, fault):
    follower = next(host for host in world.alive if host is not world.server)
    if fault == "freeze":
        follower.frozen_until = world.now + 5 * STALE_AFTER
    else:
        world.cut_off(follower)
    world.go_on(10 * STALE_AFTER)
    assert len(world.starts) == 1


def test_two_hosts_with_a_firewall_between_them_do_not_take_turns_for_ever():
    world = World(0, "ab")
    world.go_on(TAKEOVER)
    first = world.server
    world.cut_off(first)
    world.go_on(PATIENCE + 3 * TAKEOVER)
    assert len(world.starts) == 2
    assert "Cannot reach the run's servers" in first.state.error.cause
    assert sum("If this lasts" in text for text in first.told) == 1


def test_a_host_without_share_follows_and_never_serves():
    world = World(0, "a")
    world.go_on(TAKEOVER)
    guest = world.join("guest", may_serve=False)
    world.go_on(STALE_AFTER)
    world.assert_agreed()
    world.server.is_dead = True
    world.go_on(TAKEOVER)
    assert isinstance(guest.state.error, DisplacedError) and world.starts == ["a"]


@pytest.mark.parametrize("reason", ["complete", "leaving"])
def test_nobody_starts_servers_that_are_no_longer_wanted(world, reason):
    world.server.is_dead = True
    world.files.clear()
    world.is_complete = reason == "complete"
    for host in world.alive if reason == "leaving" else ():
        host.post(election.Leaving())
    world.go_on(2 * TAKEOVER)
    assert len(world.starts) == 1
