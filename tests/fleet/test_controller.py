"""The real controller, on a simulated clock."""

import pytest

from shardfleet.fleet.providers.base import RejectedError, UnsureCreateError
from shardfleet.fleet.state import FleetState
from shardfleet.fleet.view import MachineOutput, Rules
from tests.fleet.simulation import START, World

RAMP = (1, 5, 25, 50, 100, 200, 250)
SMALL = Rules(ramp=(1, 2, 4), max_spend=1000, stale_after=120)


def finish(world, rules=SMALL, controller=None):
    controller = controller or world.controller(rules)
    ending = controller.run()
    teardown = controller.tear_down()
    assert (teardown.problem, world.live) == (None, {})
    return ending, controller.report(None)


def run_until(world, controller, condition):
    while not condition():
        assert controller.run_pass() is None
        world.sleep(20)


def working(world):
    return [box for box in world.live.values() if box.phase == "busy"]


@pytest.mark.slow
def test_ramp_from_1_to_250_over_4350_shards_with_preemptions_and_short_supply():
    world = World(shards=4350, shard_seconds=1800, hosts=70)
    world.mean_life, world.snatched = 12 * 3600, 0.1
    world.after(4 * 3600, lambda: setattr(world, "hosts", 600))
    early = []

    def check(box):
        proven = sum(each.tally.shards > 0 for each in world.boxes)
        earned = [1, 2, 4, 14, 27, 52, 102]  # one more than the machines that must have committed
        if len(world.live) > RAMP[sum(proven + 1 >= need for need in earned) - 1]:
            early.append(box)

    world.on_create = check
    ending, report = finish(world, Rules(RAMP, max_price=0.45, max_spend=2000, stale_after=600))

    assert (ending.status, world.done, world.peak, early) == (0, 4350, 250, [])
    assert any("Short of machines" in (each.note or "") for each in world.reports)
    preempted = [box for box in world.boxes if box.phase == "destroyed while preempted"]
    assert len(preempted) > 100
    assert all(box is [b for b in world.boxes if b.host == box.host][-1] for box in preempted)
    interrupted = [box for box in world.boxes if box.phase == "destroyed while busy"]
    assert all(box.destroyed_at - box.busy_since < 30 for box in interrupted)
    assert world.bill() <= report.spend_dollars <= world.bill() * 1.01
    halfway = next(each for each in world.reports if each.machines_running >= 240)
    assert halfway.forecast_dollars == pytest.approx(world.bill(), rel=0.1)
    assert halfway.updated_at + halfway.eta_seconds == pytest.approx(world.now(), abs=3600)
    print(f"{len(world.boxes)} rented, {len(preempted)} preempted, {(world.now() - START) / 3600:.1f} h")
    print(f"bill {world.bill():.2f}, counted {report.spend_dollars:.2f}")
    print(f"forecast at full size {halfway.forecast_dollars:.2f}")


def test_250_machines_stop_within_a_minute_of_their_cost_of_max_spend():
    world = World(shards=100_000, shard_seconds=60, hosts=300)
    ending, _ = finish(world, Rules((1, 250), max_spend=40))
    a_minute = max(report.dollars_per_hour for report in world.reports) / 60

    assert (ending.status, ending.blocks_run, world.peak) == (5, True, 250)
    assert "max_spend" in ending.reason
    assert world.bill() == pytest.approx(40, abs=a_minute)
    print(f"bill {world.bill():.2f}, a minute {a_minute:.2f}")


def test_spend_carries_on_across_controllers_and_counts_the_time_between_them():
    world, rules = World(shards=1000), SMALL._replace(max_spend=5)
    run_until(world, world.controller(rules), lambda: len(working(world)) == 4)
    world.sleep(3600)

    ending, report = finish(world, rules)

    assert (ending.status, len(world.boxes)) == (5, 4)
    assert report.spend_dollars == pytest.approx(world.bill(), rel=0.01)
    assert world.bill() == pytest.approx(5, abs=0.03)
    assert finish(world, rules)[0].status == 5
    assert len(world.boxes) == 4


def test_failed_checks_fail_the_first_gate_on_one_machine():
    world = World(shards=100)
    world.passes_checks = False
    ending, _ = finish(world)
    assert (ending.status, len(world.boxes)) == (4, 1)
    assert "3 attempts failed" in ending.reason


@pytest.mark.parametrize(
    ("phase", "rented", "why"),
    [("loading", 1, "handler did not load"), ("booting", 3, "did not boot"), ("busy", 1, "no result")],
)
def test_no_result_is_never_a_pass(phase, rented, why):
    world = World(shards=100)
    world.on_boot = lambda box: phase
    ending, _ = finish(world, SMALL._replace(result_timeout=3000))
    assert (ending.status, world.peak, len({box.host for box in world.boxes})) == (4, 1, rented)
    assert why in ending.reason


def test_the_first_machines_shards_do_not_pass_the_second_gate():
    world = World(shards=1000)
    world.on_boot = lambda box: "idle" if box.id == "1" else "loading"
    ending, _ = finish(world)
    assert (ending.status, world.peak) == (4, 2)
    assert world.done > 3


def test_shards_from_an_earlier_fleet_pass_no_gate():
    world = World(shards=100)
    controller = world.controller(SMALL)
    run_until(world, controller, lambda: world.done >= 5)
    controller.tear_down()
    state = FleetState.model_validate_json(world.saved)
    state.step, state.step_started_at = 0, world.now()
    world.saved, world.peak, world.passes_checks = state.model_dump_json(), 0, False

    assert finish(world)[0].status == 4
    assert world.peak == 1


@pytest.mark.parametrize(
    ("phase", "cured", "restarts", "verdict"),
    [
        ("preempted", False, 0, "preempted"),
        ("quarantined", False, 0, "quarantined"),
        ("frozen", False, 1, "stale"),
    ],
)
def test_a_sick_machine_is_replaced_and_its_host_never_rented_again(phase, cured, restarts, verdict):
    world = World(shards=100)
    world.cured_by_restart = cured
    controller = world.controller(SMALL)
    run_until(world, controller, lambda: len(working(world)) == 4)
    sick = world.boxes[0]
    world.strike(sick, phase)
    run_until(world, controller, lambda: sick.destroyed_at)

    ending, report = finish(world)  # the ban has to outlast the controller

    assert (ending.status, sick.restarts, len(world.boxes), world.peak) == (0, restarts, 5, 4)
    assert [box.host for box in world.boxes].count(sick.host) == 1
    assert next(host.state for host in report.hosts if host.host == str(sick.host)) == verdict


def test_a_machine_that_a_restart_cures_is_kept():
    world = World(shards=100)
    controller = world.controller(SMALL)
    run_until(world, controller, lambda: len(working(world)) == 4)
    world.strike(world.boxes[0], "frozen")
    assert finish(world, controller=controller)[0].status == 0
    assert (len(world.boxes), world.boxes[0].restarts) == (4, 1)


def test_a_fleet_that_goes_silent_all_at_once_is_given_time():
    world = World(shards=100)
    controller = world.controller(SMALL)
    run_until(world, controller, lambda: len(working(world)) == 4)
    controller.run_pass()
    for box in world.boxes:
        world.strike(box, "frozen")
    soon = world.now() + SMALL.orphan_timeout - 60
    run_until(world, controller, lambda: world.now() > soon)
    assert [box.restarts for box in world.live.values()] == [0, 0, 0, 0]


def test_a_machine_that_costs_more_than_its_offer_said_is_given_up():
    world = World(shards=20)
    world.on_create = lambda box: box.id == "1" and setattr(box, "price", 3.0)
    ending, report = finish(world, SMALL._replace(max_price=0.45))
    assert (ending.status, report.hosts[0].state, report.hosts[0].shards) == (0, "over max_price", 0)


def test_there_are_never_more_machines_than_shards_and_idle_ones_go_as_the_run_drains():
    world = World(shards=12, shard_seconds=3600)
    excess = []
    world.on_create = lambda box: excess.append(len(world.live) - (world.total - world.done))
    controller = world.controller(SMALL._replace(ramp=(1, 30)))
    run_until(world, controller, lambda: world.done >= 7)

    assert max(excess) == 0
    assert len(world.live) < 11
    assert finish(world, controller=controller)[0].status == 0
    idle = [box for box in world.boxes if box.phase == "destroyed while idle"]
    assert len(idle) == len(world.boxes) == 11
    assert all(box.destroyed_at - box.idle_since < 120 for box in idle)


def test_a_paused_run_keeps_no_idle_machine():
    world = World(shards=100)
    controller = world.controller(SMALL)
    run_until(world, controller, lambda: len(working(world)) == 4)
    world.paused = True
    later = world.now() + 3 * 3600
    run_until(world, controller, lambda: world.now() > later)
    assert [box.phase for box in world.boxes] == ["destroyed while idle"] * 4

    world.paused = False
    assert finish(world, controller=controller)[0].status == 0


@pytest.mark.parametrize("part", ["servers", "store", "listing"])
def test_nothing_is_rented_or_blamed_during_an_outage(part):
    world = World(shards=100)
    controller = world.controller(SMALL)
    run_until(world, controller, lambda: working(world))
    world.away.add(part)
    later = world.now() + 800
    run_until(world, controller, lambda: world.now() > later)
    assert (world.done, len(world.boxes), len(world.live)) == (1, 1, 1)

    world.away.clear()
    assert finish(world, controller=controller)[0].status == 0
    assert len(world.boxes) == 4


@pytest.mark.parametrize("part", ["servers", "store"])
def test_an_outage_that_lasts_ends_the_fleet(part):
    world = World(shards=1000)
    world.after(2000, lambda: world.away.add(part))
    ending, _ = finish(world)
    assert (ending.status, "is away" in ending.reason) == (3, True)
    assert world.now() < START + 2000 + SMALL.orphan_timeout + 120


def test_the_cap_holds_while_listings_fail_but_the_teardown_is_not_confirmed():
    world = World(shards=1000)
    world.after(3000, lambda: world.away.add("listing"))
    controller = world.controller(SMALL._replace(max_spend=1))
    assert controller.run().status == 5

    teardown = controller.tear_down()

    assert (world.live, world.bill() < 1.01) == ({}, True)
    assert (teardown.unconfirmed, "410" in teardown.problem) == (["1", "2", "3", "4"], True)
    assert controller.report(None).machines_running is None


def test_a_machine_that_cannot_be_destroyed_is_named():
    world = World(shards=1)
    world.away.add("destroy")
    controller = world.controller(SMALL)
    assert controller.run().status == 0
    assert controller.tear_down() == (0, ["1"], "Vast.ai answered 500")


def test_a_flushed_ledger_loses_no_shards_from_a_hosts_cost():
    world = World(shards=40)
    controller = world.controller(SMALL)
    run_until(world, controller, lambda: world.done >= 10)
    controller.run_pass()
    for box in world.boxes:
        box.tally = MachineOutput()
    _, report = finish(world, controller=controller)

    assert sum(host.shards for host in report.hosts) == 40
    first = report.hosts[0]
    assert first.dollars_per_unit["audio_seconds"] == pytest.approx(
        first.spend_dollars / (first.shards * 90_000)
    )


def test_an_unanswered_create_holds_its_place_until_listings_rule_it_out():
    world, asked_at = World(shards=1), []
    create = world.create

    def unanswered_once(offer, label, launch):
        asked_at.append(world.now())
        if len(asked_at) == 1:
            raise UnsureCreateError("timed out")
        return create(offer, label, launch)

    world.create = unanswered_once
    ending, report = finish(world)
    assert (ending.status, len(world.boxes)) == (0, 1)
    assert asked_at[1] - asked_at[0] >= world.pace.settle
    assert report.spend_dollars == pytest.approx(world.bill(), rel=0.02)


def test_with_no_supply_the_wait_has_a_deadline_and_a_reason():
    world = World(shards=10, hosts=0)
    ending, _ = finish(world)
    assert (ending.status, "no offer matches" in ending.reason) == (5, True)
    assert world.now() == pytest.approx(START + SMALL.boot_timeout, abs=60)


def test_an_empty_account_ends_the_fleet_in_the_providers_words():
    world = World(shards=10)

    def refuse(offer, label, launch):
        raise RejectedError("Vast.ai answered 400: insufficient_credit")

    world.create = refuse
    ending, report = finish(world)
    assert (ending.status, "insufficient_credit" in ending.reason, report.spend_dollars) == (5, True, 0)


def test_what_is_not_measured_yet_is_not_reported():
    world = World(shards=10)
    world.controller(SMALL).run_pass()
    report = world.reports[0]
    assert (report.forecast_dollars, report.eta_seconds, report.shards_per_hour) == (None, None, None)
    assert (report.machines_booting, report.dollars_per_hour) == (1, 0.30)


@pytest.mark.parametrize("why", ["502", "still listed"])
def test_a_fleet_that_can_never_get_a_machine_ends(why):
    world = World(shards=10)

    def unanswered(offer, label, launch):
        raise UnsureCreateError("Vast.ai answered 502")

    if why == "502":
        world.create = unanswered
    else:
        world.on_boot = lambda box: "preempted"
        world.away.add("destroy")
    ending = world.controller(SMALL).run()
    assert (ending.status, why in ending.reason) == (5, True)


def test_a_teardown_spends_no_calls_on_machines_that_have_destroyed_themselves():
    world = World(shards=1000, hosts=100)
    controller = world.controller(SMALL._replace(ramp=(100,)))
    run_until(world, controller, lambda: len(world.live) == 100)
    started = world.now()
    world.after(10, world.live.clear)
    assert controller.tear_down().problem is None
    assert world.now() - started < 90
