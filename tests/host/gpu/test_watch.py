import pytest

from shardfleet.host.gpu import watch
from shardfleet.host.gpu.watch import GpuWatcher
from tests.support.waiting import wait_for


@pytest.fixture
def watcher(cards):
    watcher = GpuWatcher(interval=600)
    assert len(watcher.fresh(10)) == 4
    yield watcher
    watcher.stop()


def test_fresh_sees_a_change_at_once(cards, watcher):
    cards.fill(0)
    assert watcher.fresh(10)[0].memory_free == 0


@pytest.mark.parametrize("how", ["lose", "remove"])
def test_a_card_that_disappears_is_down_under_its_own_name(cards, watcher, how):
    getattr(cards, how)(1)
    for _ in range(2):
        assert {gpu.uuid: gpu.up for gpu in watcher.fresh(10)} == {
            uuid: uuid != cards.uuids[1] for uuid in cards.uuids
        }


def test_a_card_whose_uuid_call_fails_is_still_up(cards, watcher):
    cards.set(2, errors={"nvmlDeviceGetUUID": "Unknown"})
    assert [(gpu.uuid, gpu.up) for gpu in watcher.fresh(10)] == [(uuid, True) for uuid in cards.uuids]


def test_one_failed_probe_marks_nothing_down_but_a_dead_driver_does(cards, watcher):
    cards.fail()
    assert [(gpu.up, gpu.temperature) for gpu in watcher.fresh(10)] == [(True, None)] * 4
    watcher.fresh(10)
    assert [gpu.up for gpu in watcher.fresh(10)] == [False] * 4
    cards.fail(None)
    assert [(gpu.up, gpu.temperature) for gpu in watcher.fresh(10)] == [(True, 40)] * 4


def test_a_hanging_probe_blocks_nobody_and_old_readings_go(cards, monkeypatch):
    monkeypatch.setattr(watch, "_LEAST_SECONDS_UNTIL_OLD", 0.2)
    watcher = GpuWatcher(interval=0.02)
    watcher.fresh(10)
    cards.hang()
    wait_for(lambda: watcher.latest()[0].temperature is None, "the readings to grow old")
    assert [(gpu.uuid, gpu.up) for gpu in watcher.fresh(0.05)] == [(uuid, True) for uuid in cards.uuids]
    cards.hang(False)
    wait_for(lambda: watcher.latest()[0].temperature, "the readings to return")
    watcher.stop()


def test_with_no_gpu_there_is_only_one_probe():
    probes = []
    watcher = GpuWatcher(interval=0, probe=lambda: probes.append(1) or [])
    watcher.start()
    assert [watcher.fresh(600), watcher.fresh(600), watcher.latest()] == [[], [], []]
    assert probes == [1]
