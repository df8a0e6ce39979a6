"""What Vast.ai and RunPod are documented to answer, and what the fleet makes of it."""

import pytest

from shardfleet.fleet.notes import Notes
from shardfleet.fleet.providers.base import ProviderError, RejectedError
from shardfleet.fleet.providers.registry import open_provider
from shardfleet.fleet.providers.runpod import destroy_this_pod
from shardfleet.spec.errors import UsageError
from shardfleet.spec.fleet_keys import FleetKeys
from shardfleet.storage import open_store
from tests.fleet.project import VAST, cli
from tests.fleet.test_providers import NOTHING, new_label, provider_for
from tests.fleet.test_vendor_faults import controller_on
from tests.support.fake_vendor import answer
from tests.support.waiting import wait_for

WAYS = ["delete", "podTerminate", "stop", "podStop"]
EXPIRED = answer(404, {"success": False, "msg": "Session expired. Please log in again."})


@pytest.fixture
def own_pod(runpod, monkeypatch):
    pod = runpod.add(new_label())
    monkeypatch.setenv("RUNPOD_POD_ID", pod.id)
    monkeypatch.setenv("RUNPOD_API_KEY", pod.key)
    return pod


@pytest.mark.parametrize("first_allowed", range(4), ids=WAYS)
def test_a_pod_ends_itself_in_the_first_way_that_its_key_allows(runpod, own_pod, first_allowed):
    runpod.pod_key_may = set(WAYS[first_allowed:])
    destroy_this_pod()
    assert len(runpod.requests) == first_allowed + 1
    assert own_pod.destroyed_itself if first_allowed < 2 else own_pod.status == "EXITED"


def test_a_graphql_error_under_status_200_is_no_success(runpod, own_pod):
    runpod.pod_key_may = set()
    with pytest.raises(ProviderError, match="Unauthorized"):
        destroy_this_pod()


def test_a_400_from_every_gpu_type_ends_the_fleet_with_runpods_words(runpod):
    runpod.broken_rule = "Container disk exceeds the limit"
    controller = controller_on(runpod, machines=1)
    ending = wait_for(controller.run_pass, "the fleet to end")
    assert "Container disk exceeds" in ending.reason and "`disk`" in ending.reason
    assert len(runpod.calls(runpod.create_route)) == 2


def test_a_400_for_capacity_is_waited_out(runpod):
    runpod.capacity = dict.fromkeys(runpod.capacity, 0)
    controller = controller_on(runpod, machines=1)

    def asked_again():
        assert controller.run_pass() is None
        return len(runpod.calls(runpod.create_route)) > 4

    wait_for(asked_again, "each type to be tried again")


def test_a_401_that_wants_two_factors_names_the_login(vast):
    vast.inject(vast.list_route, answer(401, {"msg": "This requires Two Factor Authentication."}))
    with pytest.raises(RejectedError, match="vastai tfa login"):
        open_provider("vast").list()


@pytest.mark.parametrize("route", ["search_route", "list_route", "create_route"])
def test_an_expired_session_is_final_and_warns_of_billing(vast, route):
    vast.inject(getattr(vast, route), EXPIRED)
    provider = provider_for("vast")
    with pytest.raises(RejectedError, match="may still be billing"):
        provider.list()
        provider.create(provider.offers()[0], new_label(), NOTHING)


@pytest.mark.parametrize(
    ("message", "state"),
    [
        ("Error response from daemon: pull access denied for example/encoder", "no image"),
        ("ERROR: manifest for example/encoder:3 not found", "no image"),
        ("3: Pulling from example/encoder\nresolving manifest", "booting"),
        ("error pulling layer, retrying in 5 seconds", "booting"),
        ("Error: OCI runtime create failed: nvidia-container-cli: libnvidia-ml.so not found", "stopped"),
    ],
)
def test_a_failed_pull_is_told_from_progress(vast, message, state):
    vast.add(new_label())
    vast.status_msg = message
    assert [machine.state for machine in open_provider("vast").list()] == [state]


def test_an_image_that_cannot_be_pulled_ends_the_fleet_and_bans_no_host(vast):
    vast.status_msg = "Error response from daemon: manifest for example/encoder:3 not found"
    controller = controller_on(vast, machines=1)
    ending = wait_for(controller.run_pass, "the fleet to end")
    assert "could not pull the image" in ending.reason and "`image`" in ending.reason
    assert (len(vast.instances), controller._state.banned_hosts) == (1, set())


@pytest.mark.parametrize(
    ("keys", "floor"),
    [
        ({"image": "example/encoder:3"}, "13.0"),
        ({"image": "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"}, "12.4"),
        ({"image": "nvidia/cuda:13.0.1-runtime-ubuntu24.04"}, "13.0"),
        ({"image": "runpod/pytorch:1.0.2-cu1281-torch280"}, "12.8"),
        ({"image": "example/encoder:cu118"}, "11.8"),
        ({"image": "example/encoder:cu118", "min_cuda": 12.2}, "12.2"),
        ({"image": "example/encoder:3", "min_cuda": " 13 "}, "13.0"),
        ({"image": "example/encoder:3", "min_cuda": "Any"}, None),
        ({"image": "example/encoder:3", "gpu_types": ["MI300X"]}, None),
    ],
)
def test_the_cuda_floor_suits_the_image(keys, floor):
    assert FleetKeys(provider="vast", **keys).cuda_floor == floor


def test_hosts_whose_driver_is_too_old_are_not_rented(vendor):
    vendor.boots, vendor.cuda = False, 12.4
    provider = provider_for(vendor.name)
    assert (provider.offers(), "CUDA 13.0" in provider.search_terms) == ([], True)
    own_filter = {"cuda_max_good": {"gte": 12}} if vendor.name == "vast" else {"minCudaVersion": "12.0"}
    assert provider_for(vendor.name, filter=own_filter).offers()
    provider = provider_for(vendor.name, min_cuda="12.4")
    provider.create(provider.offers()[0], new_label(), NOTHING)
    assert vendor.name == "vast" or vendor.requests[-1].body["gpu"]["minCudaVersion"] == "12.4"
    with pytest.raises(UsageError, match="min_cuda"):
        provider_for(vendor.name, min_cuda="new")


def test_only_nvidia_is_rented_unless_another_maker_is_named(vast, runpod):
    vast.arch, vast.cuda = "amd", 0
    assert provider_for("vast", min_cuda="any").offers() == []
    assert provider_for("vast", filter={"gpu_arch": "amd"}).offers()
    assert "MI300X" not in [offer.gpu for offer in provider_for("runpod").offers()]
    for keys in ({"gpu_types": ["MI300X"]}, {"filter": {"manufacturer": "amd"}}):
        provider, runpod.boots = provider_for("runpod", **keys), False
        [offer] = provider.offers()
        assert (offer.gpu, provider.create(offer, new_label(), NOTHING) in runpod.instances) == (
            "MI300X",
            True,
        )


def test_a_card_sold_with_24_gb_is_not_rented_for_24_gib_and_the_gap_is_explained(vendor):
    provider = provider_for(vendor.name, {"free_vram": "24GiB"}, gpu_types=["RTX_4090"])
    assert (provider.offers(), '"22GiB"' in provider.search_terms) == ([], True)
    assert provider_for(vendor.name, {"free_vram": "22GiB"}, gpu_types=["RTX_4090"]).offers()


@pytest.mark.slow
def test_doctor_and_plan_name_what_the_vendor_shows(project, vast, bucket, tls_servers):
    project.describe(VAST, output=f"{bucket}/tokens")
    vast.cuda = 12.2
    assert "CUDA 13.0 (`min_cuda`" in cli("doctor", project.file)[1]
    assert "CUDA 13.0 (`min_cuda`" in cli("fleet", "plan", project.file)[1]
    vast.inject(vast.list_route, EXPIRED)
    status, said = cli("doctor", project.file)
    assert (status, "may still be billing" in said) == (3, True)


def test_an_unchanged_funding_note_is_not_written_again(tmp_path):
    (store := open_store(str(tmp_path))).prepare()
    notes = Notes(store)
    found = []
    for until in (None, None, 100.0, 100.4, 101.5, 0.0):
        notes.fund(until)
        found.append([path.unlink() for path in tmp_path.rglob("funding.json")] != [])
    assert found == [True, False, True, False, True, True]
