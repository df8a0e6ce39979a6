"""The real controller and providers, against vendors that answer badly."""

import pytest

from shardfleet.fleet import labels
from shardfleet.fleet.controller import Controller
from shardfleet.fleet.machines import Clock
from shardfleet.fleet.providers.base import Launch
from shardfleet.fleet.providers.registry import open_provider
from shardfleet.fleet.state import FleetState
from shardfleet.fleet.view import Rules
from shardfleet.spec.run import Run
from tests.fleet.project import VAST, cli
from tests.fleet.simulation import World
from tests.support.fake_vendor import answer, broken_json, error_after_serving, lost_reply
from tests.support.waiting import wait_for

RUN_ID = "0123456789ab"
LISTING_FAULTS = {
    "401": lambda vendor: answer(401, {"success": False, "error": "auth_error"}),
    "410": lambda vendor: answer(410, {"success": False, "error": "deprecated_endpoint"}),
    "429": lambda vendor: answer(429, "API requests too frequent"),
    "broken JSON": lambda vendor: broken_json,
    "an empty object": lambda vendor: answer(200, {}),
    "half the pages": lambda vendor: vendor.half_the_pages,
}


@pytest.fixture(autouse=True)
def brisk(no_real_vendor, monkeypatch):
    monkeypatch.setenv("SHARDFLEET_API_PACE", "0.0005")


def controller_on(vendor, machines):
    vendor.boots = False
    fleet = VAST | {"provider": vendor.name}
    provider = open_provider(vendor.name, Run(handler="h.py:f", num_shards=1, output="out", fleet=fleet))
    state, rules = FleetState(run_id=RUN_ID, provider=vendor.name), Rules((machines,), max_spend=100)
    return Controller(state, rules, provider, lambda label: Launch(["agent"], {}), World(shards=100), Clock())


@pytest.mark.parametrize("fault", LISTING_FAULTS)
def test_a_bad_listing_causes_no_rental_and_confirms_no_teardown(vendor, fault):
    controller = controller_on(vendor, machines=4)
    ours = [vendor.add(labels.new_label(RUN_ID)).id for _ in range(2)]
    vendor.inject(vendor.list_route, LISTING_FAULTS[fault](vendor))

    for _ in range(3):
        controller.run_pass()
    blind = controller.tear_down()

    assert vendor.calls(vendor.create_route) == []
    assert blind.problem and [instance.id for instance in vendor.alive] == ours

    vendor.heal()
    controller.run_pass()
    assert len(vendor.alive) == 4
    everyone = [instance.id for instance in vendor.alive]
    vendor.add("someone else's")
    vendor.inject(vendor.list_route, LISTING_FAULTS[fault](vendor))

    unconfirmed = controller.tear_down()

    assert (sorted(unconfirmed.unconfirmed), bool(unconfirmed.problem)) == (everyone, True)
    assert [instance.label for instance in vendor.alive] == ["someone else's"]
    vendor.heal()
    assert controller.tear_down().problem is None


def test_fleet_up_rents_nothing_when_it_cannot_list(project, vast, bucket, tls_servers):
    project.describe(VAST, output=f"{bucket}/tokens")
    vast.inject(vast.list_route, LISTING_FAULTS["410"](vast))
    status, said = cli("fleet", "up", project.file, "--yes")
    assert (status, "410: deprecated_endpoint" in said, vast.instances) == (3, True, {})


@pytest.mark.parametrize("fault", [lost_reply, error_after_serving])
def test_a_create_with_no_clear_answer_is_found_by_its_label_and_not_repeated(vendor, fault):
    controller = controller_on(vendor, machines=1)
    vendor.inject(vendor.create_route, fault)
    for _ in range(3):
        controller.run_pass()
    assert (len(vendor.calls(vendor.create_route)), controller.report(None).machines_booting) == (1, 1)
    assert (controller.tear_down(), vendor.alive) == ((1, [], None), [])


def test_a_teardown_waits_for_a_machine_that_appears_late(vendor, monkeypatch):
    monkeypatch.setenv("SHARDFLEET_API_PACE", "0.05")
    controller, late = controller_on(vendor, machines=1), []
    vendor.inject(
        vendor.create_route, lambda request, serve: late.append(serve) or answer(504)(request, serve)
    )
    controller.run_pass()
    vendor.inject(vendor.list_route, lambda request, serve: (serve(), late[0]())[0], times=1)

    assert controller.tear_down() == (1, [], None)
    assert (len(vendor.instances), vendor.alive) == (1, [])


def test_a_failed_create_that_returns_a_contract_is_destroyed(vast):
    controller = controller_on(vast, machines=1)
    vast.inject(vast.create_route, vast.failed_create_with_contract, times=1)
    wait_for(lambda: controller.run_pass() or len(vast.instances) == 2, "a replacement")
    useless, replacement = vast.instances.values()
    assert (vast.alive, vast.peak, useless.host != replacement.host) == ([replacement], 1, True)


def test_a_destroy_that_is_accepted_and_ignored_is_not_believed(vendor):
    controller = controller_on(vendor, machines=1)
    controller.run_pass()
    vendor.inject(vendor.destroy_route, answer(200, {"success": True}))
    assert controller.tear_down() == (0, [vendor.alive[0].id], "the provider still lists them")


def test_runpod_moves_to_the_next_gpu_type_when_one_runs_out(runpod, monkeypatch):
    monkeypatch.setenv("SHARDFLEET_API_PACE", "0.02")
    runpod.capacity["NVIDIA GeForce RTX 4090"] = 1
    controller = controller_on(runpod, machines=3)
    wait_for(lambda: controller.run_pass() or len(runpod.alive) == 3, "three pods")
    assert [pod.host for pod in runpod.alive] == ["NVIDIA GeForce RTX 4090", "NVIDIA L40S", "NVIDIA L40S"]
