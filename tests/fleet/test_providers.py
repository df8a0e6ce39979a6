"""One suite for all four providers, then what only the vendors and only Docker can do wrong."""

import itertools
import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfleet.fleet import labels
from shardfleet.fleet.providers.base import (
    Launch,
    OfferGoneError,
    ProviderError,
    RejectedError,
    UnsureCreateError,
)
from shardfleet.fleet.providers.docker import ContainerRestarter
from shardfleet.fleet.providers.registry import open_provider
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from tests.support.fake_vendor import Answer, answer, broken_json, error_after_serving, lost_reply
from tests.support.waiting import wait_for

AWKWARD = "a b\"c' $(touch x) `y` \u00e9;"
REPORTER = """
import json, os, sys, time
with open(sys.argv[1], "a") as file:
    print(json.dumps([sys.argv[2], dict(os.environ)]), file=file)
time.sleep(600)
"""
NOTHING = Launch(["python3"], {"HF_TOKEN": "hf_0123456789abcdef"})


def provider_for(name, requires=None, **fleet):
    keys = {"provider": name, "image": "example/encoder:3"} | fleet
    return open_provider(
        name, Run(handler="h.py:f", num_shards=1, output="out", fleet=keys, requires=requires or {})
    )


def new_label():
    return labels.new_label(uuid.uuid4().hex[:12])


def test_a_machines_life(site, tmp_path, monkeypatch):
    monkeypatch.setenv("NOT_FORWARDED", "private")
    provider, label, boots = provider_for(site.name, **site.fleet_keys), new_label(), tmp_path / "boots"
    boots.touch()
    env = {"GREETING": AWKWARD, labels.OUTPUT: "s3://bucket/out"}
    launch = Launch([sys.executable, "-c", REPORTER, str(boots), AWKWARD], env, writes=[str(tmp_path)])

    def mine():  # through a new provider, as a fresh process would
        return [machine for machine in open_provider(site.name).list() if machine.label == label]

    machine_id = provider.create(provider.offers()[0], label, launch)
    try:
        argument, seen = json.loads(wait_for(boots.read_text, "the machine to boot"))
        assert (argument, seen["GREETING"], "NOT_FORWARDED" in seen) == (AWKWARD, AWKWARD, False)
        assert site.vendor is None or site.vendor.key not in seen.values()
        [machine] = mine()
        assert (machine.id, machine.state, machine.output) == (machine_id, "running", "s3://bucket/out")
        assert machine.started_at == pytest.approx(time.time(), abs=60)
        assert (machine.price is None) == (site.vendor is None)

        open_provider(site.name).restart(machine_id)
        wait_for(lambda: boots.read_text().count("\n") == 2 or not mine(), "the machine to boot again")
        if site.name == "docker" and not mine():
            pytest.skip("A loaded Docker engine can take a restart's stop for the end of a --rm container")
        assert json.loads(boots.read_text().splitlines()[1])[1]["GREETING"] == AWKWARD
        assert [machine.id for machine in mine()] == [machine_id]
    finally:
        open_provider(site.name).destroy(machine_id)
    wait_for(lambda: not mine(), "the machine to go")
    provider.destroy(machine_id)
    with pytest.raises(ProviderError):
        provider.restart(machine_id)


def test_a_machine_whose_command_ends_does_not_count_as_running(site):
    provider = provider_for(site.name, **site.fleet_keys)
    machine_id = provider.create(
        provider.offers()[0], new_label(), Launch([sys.executable, "-Sc", "pass"], {})
    )

    def states():
        return {machine.state for machine in provider.list() if machine.id == machine_id}

    wait_for(lambda: states() <= {"stopped"}, "the machine to stop")
    provider.destroy(machine_id)
    assert wait_for(lambda: not states(), "the machine to go")


def test_offers_match_the_table_and_come_cheapest_first(vendor):
    everything = provider_for(vendor.name).offers()
    assert [offer.price for offer in everything] == sorted(offer.price for offer in everything)
    assert {offer.gpu for offer in everything} == {"RTX 4090", "L40S"}
    assert {offer.gpu for offer in provider_for(vendor.name, gpu_types=["RTX_4090"]).offers()} == {"RTX 4090"}
    assert {offer.gpu for offer in provider_for(vendor.name, {"free_vram": "30GiB"}).offers()} == {"L40S"}
    assert {offer.price for offer in provider_for(vendor.name, max_price=0.401).offers()} == {0.4}
    assert not vendor.instances


def test_each_vendors_own_filters(vast, runpod):
    assert len(provider_for("vast", filter={"inet_down": {"gte": 1100}}).offers()) == 2
    assert provider_for("runpod", filter={"cloud": "COMMUNITY"}).offers()[0].price == 0.2
    for name, table in [
        ("vast", {"inet_down": {"over": 1}}),
        ("vast", {"dph_total": {"lte": 9}}),
        ("runpod", {"country": "NO"}),
        ("runpod", {"cloud": "cheap"}),
    ]:
        with pytest.raises(UsageError, match=next(iter(table))):
            provider_for(name, filter=table)


def test_a_listing_follows_every_page_and_holds_only_our_labels(vendor):
    ours = [vendor.add(new_label()).id for _ in range(60)]
    for label in (None, "notebook", "shardfleet-test", f"{new_label()}-copy", f"{new_label()}\n"):
        vendor.add(label)
    assert [machine.id for machine in open_provider(vendor.name).list()] == ours
    assert len(vendor.calls(vendor.list_route)) == 3


def test_a_listing_whose_later_page_fails_is_an_error(vendor):
    for _ in range(30):
        vendor.add(new_label())
    vendor.inject(vendor.list_route, lambda request, serve: serve(), times=1)
    vendor.inject(vendor.list_route, answer(500, {"detail": "database is down"}))
    with pytest.raises(ProviderError, match="500: database is down"):
        open_provider(vendor.name).list()


def test_a_runpod_listing_that_silently_lacks_a_known_pod_is_an_error(runpod):
    pod = runpod.add(new_label())
    runpod.inject(runpod.list_route, answer(200, {"pods": []}))
    with pytest.raises(ProviderError, match="incomplete"):
        open_provider("runpod").list([pod.id])
    runpod.remove(pod)
    assert open_provider("runpod").list([pod.id]) == []


def test_passing_faults_are_retried_and_retry_after_is_honoured(vendor):
    vendor.inject(vendor.list_route, answer(429, "API requests too frequent", Retry_After="0.2"), times=1)
    vendor.inject(vendor.list_route, lost_reply, times=1)
    assert open_provider(vendor.name).list() == []
    first, second, _ = vendor.calls(vendor.list_route)
    assert second.at - first.at >= 0.2


def test_a_spent_search_quota_is_not_asked_again(vast):
    reset = str(int(time.time() + 7200))
    vast.inject(vast.search_route, answer(429, {"error": "search_quota_exceeded"}, X_RateLimit_Reset=reset))
    provider = provider_for("vast")
    for _ in range(2):
        with pytest.raises(ProviderError, match="search_quota_exceeded"):
            provider.offers()
    assert len(vast.requests) == 1


def test_parallel_creates_overlap_yet_keep_their_distance(vast, monkeypatch):
    monkeypatch.setenv("SHARDFLEET_API_PACE", "0.04")
    vast.boots = False

    def slow(request, serve):
        wait_for(lambda: len(vast.calls(vast.create_route)) == 3, "all three creates to be in flight", 10)
        return serve()

    vast.inject(vast.create_route, slow)
    provider = provider_for("vast")
    offers, started = provider.offers()[:3], time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        ids = set(pool.map(lambda offer: provider.create(offer, new_label(), NOTHING), offers))
    assert len(ids) == 3
    for turn, request in zip(itertools.count(), vast.calls(vast.create_route)):
        assert request.at - started >= turn * 4.5 * 0.04


@pytest.mark.parametrize("fault", [lost_reply, error_after_serving, broken_json])
def test_a_create_that_may_have_worked_is_not_repeated(vendor, fault):
    vendor.boots = False
    vendor.inject(vendor.create_route, fault)
    provider, label = provider_for(vendor.name), new_label()
    with pytest.raises(UnsureCreateError):
        provider.create(provider.offers()[0], label, NOTHING)
    assert [machine.label for machine in provider.list()] == [label]


def test_an_offer_that_has_gone_is_told_from_a_refusal(vendor):
    provider = provider_for(vendor.name)
    offer = provider.offers()[0]
    vendor.stock, vendor.capacity = 0, {}
    with pytest.raises(OfferGoneError, match=r"no_such_ask|no longer any instances"):
        provider.create(offer, new_label(), NOTHING)
    vendor.inject(vendor.create_route, answer(402, {"detail": "Balance too low"}))
    with pytest.raises(RejectedError, match="Balance too low"):
        provider.create(offer, new_label(), NOTHING)


def test_a_404_for_a_bad_key_does_not_mean_destroyed(vast):
    vast.inject(vast.destroy_route, answer(404, {"success": False, "msg": "Invalid user key"}))
    with pytest.raises(RejectedError, match="VAST_API_KEY"):
        open_provider("vast").destroy(vast.add(new_label()).id)


def test_what_a_vendor_echoes_is_shown_without_secrets_or_escapes(vendor):
    def echo(request, serve):
        return Answer(422, {"detail": f"\x1b[2J {request.key} {request.body['env']}"})

    vendor.inject(vendor.create_route, echo)
    provider = provider_for(vendor.name)
    with pytest.raises(RejectedError, match="HF_TOKEN") as caught:
        provider.create(provider.offers()[0], new_label(), NOTHING)
    vendor.add(new_label(), env=dict(NOTHING.env))
    shown = f"{caught.value} {provider.list()} {NOTHING}"
    assert not any(secret in shown for secret in ("\x1b", vendor.key, "hf_0123456789abcdef"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VAST_API_KEY", ""),
        ("VAST_API_KEY", "first\nsecond"),
        ("SHARDFLEET_VAST_URL", "ftp://127.0.0.1"),
        ("SHARDFLEET_API_PACE", "fast"),
    ],
)
def test_a_bad_variable_is_named(vast, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name):
        open_provider("vast")


def test_docker_names_a_missing_image(engine):
    with pytest.raises(RejectedError, match="no image"):
        provider_for("docker", image=f"{engine.image}-absent").offers()


def test_the_restarter_touches_only_its_stacks_containers(engine):
    stack = uuid.uuid4().hex
    ours = engine.start_sleeper({"test.stack": stack}, hostname=f"ours-{stack}")
    others = [
        engine.start_sleeper({}, hostname=f"plain-{stack}"),
        engine.start_sleeper({"test.stack": f"{stack}-other"}),
    ]
    before = {container: engine.state(container)["StartedAt"] for container in (ours, *others)}
    engine.api.pause(ours)
    restarter = ContainerRestarter(f"test.stack={stack}")

    strangers = (f"plain-{stack}", others[0], others[1][:12], "", ours[:2])
    assert [restarter.restart(host) for host in strangers] == [False] * 5
    assert restarter.restart(f"ours-{stack}")
    assert restarter.restart(ours[:12])

    assert [engine.state(each)["StartedAt"] == before[each] for each in before] == [False, True, True]
    assert engine.state(ours)["Status"] == "running"
    engine.api.kill(ours)
    assert not restarter.restart(ours)
