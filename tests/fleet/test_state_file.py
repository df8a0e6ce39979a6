"""The store, and nothing else, decides who controls a fleet."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardfleet.fleet.state import FleetState, Rental
from shardfleet.fleet.state_file import StateFile, SupersededError
from shardfleet.spec.errors import StoreError, UsageError
from shardfleet.storage import open_store


def blank():
    return FleetState(run_id="0123456789ab", provider="vast")


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    store = open_store(
        str(tmp_path) if request.param == "disk" else f"{request.getfixturevalue('bucket')}/out"
    )
    store.prepare()
    return store


def test_of_controllers_that_start_together_one_wins(store):
    together = threading.Barrier(4)

    def compete(_):
        file = StateFile(store)
        together.wait()
        try:
            state = file.claim(blank(), lease=5)
        except UsageError as error:
            refusals.append(str(error))
            return False
        while len(refusals) < 3:
            file.save(state)
        return True

    refusals = []
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(compete, range(4))) == [False, False, False, True]
    assert all("already has a controller" in refusal for refusal in refusals)


@pytest.mark.parametrize("saves_meanwhile", [0, 6])
def test_a_controller_that_slept_through_its_lease_cannot_save(store, saves_meanwhile):
    sleeper, successor = StateFile(store), StateFile(store)
    old = sleeper.claim(blank(), lease=0.2)
    new = successor.claim(blank(), lease=0.2)
    for _ in range(saves_meanwhile):
        successor.save(new)

    old.rentals.append(Rental(label="late", requested_at=1))
    for _ in range(2):
        with pytest.raises(SupersededError):
            sleeper.save(old)

    successor.save(new)
    assert StateFile(store).read().rentals == []
    assert len(list(store.list("_shardfleet/fleet/state"))) <= 3


def test_a_save_whose_answer_was_lost_does_not_cost_the_lead(store, monkeypatch):
    file = StateFile(store)
    state = file.claim(blank(), lease=60)
    create = store.create

    def unanswered(name, content):
        create(name, content)
        raise StoreError("timed out")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(store, "create", unanswered)
        file.save(state)
    state.step = 2
    file.save(state)
    assert StateFile(store).read().step == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [(json.dumps({"format": 2}), "Upgrade shardfleet"), ("{", "damaged"), ("[]", "damaged")],
)
def test_a_newer_or_damaged_state_is_refused(tmp_path, content, message):
    store = open_store(str(tmp_path))
    store.prepare()
    store.write("_shardfleet/fleet/state/000000000007.json", content.encode())
    with pytest.raises(UsageError, match=message):
        StateFile(store).claim(blank(), lease=1)
