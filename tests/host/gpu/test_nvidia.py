import inspect
import os
import subprocess
import sys

import pynvml as real_nvml
import pytest

from shardfleet.host.gpu.probe import read_gpus
from shardfleet.host.gpu.watch import survey_cards
from shardfleet.spec.errors import DriverError
from shardfleet.spec.gpu import Gpu
from tests.support.cards import GIB


def test_readings_come_in_base_units(cards):
    cards.fill(1, free=2 * GIB)
    cards.heat(1)
    cards.set(2, throttle_reasons=0x4)
    gpus = read_gpus()
    assert [gpu.throttled for gpu in gpus] == [False, True, False, False]
    assert gpus[1] == Gpu(
        uuid=cards.uuids[1],
        index=1,
        vendor="nvidia",
        name="Synthetic GPU",
        driver="999.0",
        compute_capability="8.9",
        utilization=1.0,
        memory_total=24 * GIB,
        memory_used=22 * GIB,
        temperature=95,
        power=50,
        power_limit=450,
        throttled=True,
        ecc_errors=0,
    )


def test_each_field_fails_alone_and_older_calls_are_tried(cards):
    newer = ["nvmlDeviceGetTemperatureV", "nvmlDeviceGetCurrentClocksEventReasons"]
    cards.set(0, memory_total=None, ecc_errors=None, errors=dict.fromkeys(newer, "FunctionNotFound"))
    gpu = read_gpus()[0]
    assert (gpu.memory_total, gpu.memory_free, gpu.ecc_errors) == (None, None, None)
    assert (gpu.up, gpu.temperature, gpu.throttled, gpu.power) == (True, 40, False, 50)


def test_lost_cards_are_down_with_no_readings(cards):
    cards.lose(1)
    cards.set(2, errors={"nvmlDeviceGetPowerUsage": "GpuIsLost"})
    assert [(gpu.up, gpu.temperature) for gpu in read_gpus()] == [
        (True, 40),
        *[(False, None)] * 2,
        (True, 40),
    ]


def test_a_forbidden_card_is_not_counted(cards):
    cards.set(0, errors={"nvmlDeviceGetHandleByIndex": "NoPermission"})
    assert [(gpu.index, gpu.uuid) for gpu in read_gpus()] == list(enumerate(cards.uuids[1:]))


def test_a_card_with_no_uuid_is_named_by_its_address(cards):
    cards.set(3, uuid=None)
    assert "00000000:04:00.0" in read_gpus()[3].uuid
    assert read_gpus() == read_gpus()


def test_a_mig_card_appears_as_its_slices(cards):
    cards.set(0, mig=[{"uuid": f"MIG-{n}", "memory_total": 5 * GIB, "memory_used": 0} for n in "ab"])
    found = [(gpu.uuid, gpu.index, gpu.memory_total // GIB) for gpu in read_gpus()]
    assert found[:3] == [("MIG-a", 0, 5), ("MIG-b", 0, 5), (cards.uuids[1], 1, 24)]


@pytest.mark.parametrize(("error", "count"), [(None, "4"), ("DriverNotLoaded", "0")])
def test_a_subprocess_sees_the_stand_in_and_prints_nothing_of_its_own(cards, error, count):
    cards.fail(error)
    code = "from shardfleet.host.gpu.probe import read_gpus; print(len(read_gpus()), end='')"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | cards.env, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == (count, "")


@pytest.mark.parametrize(
    ("error", "named"), [("LibRmVersionMismatch", "different versions"), ("Unknown", "999")]
)
def test_a_broken_driver_is_not_taken_for_no_gpu(cards, error, named):
    cards.fail(error)
    with pytest.raises(DriverError, match=f"(?s){named}.*Reboot"):
        survey_cards()
    cards.fail("LibraryNotFound")
    assert survey_cards() == []


def test_a_driver_that_hangs_is_not_taken_for_no_gpu(cards):
    cards.hang()
    with pytest.raises(DriverError, match="has not answered"):
        survey_cards(0.1)


def test_the_stand_in_matches_the_real_bindings(cards):
    if not hasattr(real_nvml, "nvmlDeviceGetTemperatureV"):
        pytest.skip("The stand-in follows newer bindings")
    for name, fake in vars(sys.modules["pynvml"]).items():
        if name.startswith("nvml"):
            inspect.signature(getattr(real_nvml, name)).bind(*inspect.signature(fake).parameters)
        elif name.startswith("NVMLError_"):
            assert getattr(real_nvml, name)().value == fake.value
        elif name.startswith("NVML_"):
            assert getattr(real_nvml, name) == fake
