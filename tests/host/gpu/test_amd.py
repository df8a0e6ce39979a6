"""Captured reports are read from ../shared/reference/amd. Every report written out below is synthetic."""

import json
from pathlib import Path

import pytest

from shardfleet.host.gpu.amd_reports import parse_amd_smi, parse_rocm_smi
from shardfleet.host.gpu.probe import read_gpus

SAMPLES = Path(__file__).parents[4] / "shared/reference/amd"
MIB = 2**20
NAVI = "Navi 22 [Radeon RX 6700/6700 XT / 6800M]"
MI100 = "Arcturus GL-XL [Instinct MI100]"
# Name, utilisation, total and used memory, temperature, power, power limit.
CAPTURED = {
    "rocm-smi_rx6700xt_rocm430": [(None, 0, 12868124672, 1622728704, 45, 6, 211)],
    "rocm-smi_rx6700xt_rocm571": [(NAVI, 0, 12868124672, 1564491776, 45, 6, 211)],
    "rocm-smi_rx6700xt_rocm602": [(NAVI, 0, 12868124672, 1572757504, 45, None, 211)],
    "rocm-smi_rx6700xt_rocm612": [(NAVI, 0, 12868124672, 1572745216, 45, 6, 211)],
    "rocm-smi_mi100_rocm602": [
        (MI100, 0, 34342961152, 6750208, celsius, watts, 290)
        for celsius, watts in [(53, 36), (55, 44), (54, 43), (51, 39)]
    ],
    "rocm-smi_apu_plus_dgpu": [
        ("Rembrandt [Radeon 680M]", 0, 536870912, 482263040, 47, 9.215, None),
        ("Navi 31 [Radeon RX 7900 XT]", pytest.approx(0.203), 25753026560, 794341376, 49, 19, None),
    ],
    "amd-smi_metric_power_rocm61": [(None, None, None, None, None, 10, None)],
}


def summary(gpu):
    return (
        gpu.name,
        gpu.utilization,
        gpu.memory_total,
        gpu.memory_used,
        gpu.temperature,
        gpu.power,
        gpu.power_limit,
    )


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the captured reports are not beside this checkout")
@pytest.mark.parametrize("sample", CAPTURED)
def test_captured_reports(sample):
    parse = parse_amd_smi if sample.startswith("amd-smi") else parse_rocm_smi
    gpus = parse((SAMPLES / f"{sample}.json").read_text())
    assert [summary(gpu) for gpu in gpus] == CAPTURED[sample]
    assert len({gpu.uuid for gpu in gpus}) == len(gpus)


SYNTHETIC_MI300X = {
    "Unique ID": "0xab12",
    "Temperature (Sensor junction) (C)": "71.0",
    "Current Socket Graphics Package Power (W)": "612.0",
    "GPU use (%)": "97",
    "Card Series": "0x74a1",
    "Device Name": "MI300X",
}
SYNTHETIC_ROCM7_METRIC = {
    "gpu_data": [
        {
            "gpu": 0,
            "usage": {"gfx_activity": {"value": 97, "unit": "%"}},
            "power": {"socket_power": {"value": 612, "unit": "W"}, "throttle_status": "THROTTLED"},
            "temperature": {"edge": "N/A", "hotspot": {"value": 71, "unit": "C"}},
            "mem_usage": {
                "total_vram": {"value": 1000, "unit": "MB"},
                "used_vram": {"value": 0, "unit": "MB"},
            },
            "ecc": {"total_uncorrectable_count": 2},
        },
        {"gpu": 1, "usage": "N/A", "power": {"socket_power": {"value": "N/A", "unit": "W"}}},
    ]
}
SYNTHETIC_ROCM7_STATIC = {
    "gpu_data": [
        {
            "gpu": 0,
            "asic": {"market_name": "MI300X"},
            "driver": {"VERSION": "6.14"},
            "limit": {"ppt0": {"socket_power_limit": {"value": 750, "unit": "W"}}},
        }
    ]
}
SYNTHETIC_LIST = [
    {"gpu": 0, "bdf": "0000:05:00.0", "uuid": "aa-74a1"},
    {"gpu": 1, "bdf": "0000:05:00.1", "uuid": "N/A"},
]


def test_synthetic_mi300x_has_no_edge_sensor():
    (gpu,) = parse_rocm_smi(json.dumps({"card0": SYNTHETIC_MI300X, "system": {"Driver version": "6.8"}}))
    assert summary(gpu) == ("MI300X", 0.97, None, None, 71, 612, None)
    assert (gpu.uuid, gpu.driver) == ("GPU-000000000000ab12", "6.8")


def test_synthetic_partitions_that_share_a_serial_are_told_apart():
    gpus = parse_rocm_smi(json.dumps({f"card{n}": SYNTHETIC_MI300X for n in (10, 2)}))
    assert [gpu.index for gpu in gpus] == [2, 10]
    assert gpus[0].uuid != gpus[1].uuid


def test_synthetic_rocm60_has_bare_numbers():
    (gpu,) = parse_amd_smi('[{"gpu": 0, "usage": {"gfx_usage": 50}, "power": {"current_power": 0}}]')
    assert (gpu.utilization, gpu.power) == (0.5, 0)


@pytest.mark.parametrize("text", ["", "ERROR: no driver", "[1]", "{}", '{"gpu_data": 3}', '[{"gpu": '])
def test_a_report_with_no_cards(text):
    assert parse_amd_smi(text) == parse_rocm_smi(text) == []


def install(folder, name, **outputs):
    cases = "".join(f"*{word}*) echo '{text}';;\n" for word, text in outputs.items())
    (folder / name).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}esac\n')
    (folder / name).chmod(0o755)


def test_synthetic_rocm7_through_amd_smi(cards, tmp_path):
    cards.fail("LibraryNotFound")
    metric = "[WARNING] not in the render group\n" + json.dumps(SYNTHETIC_ROCM7_METRIC) * 2
    install(
        tmp_path,
        "amd-smi",
        metric=metric,
        static=json.dumps(SYNTHETIC_ROCM7_STATIC),
        list=json.dumps(SYNTHETIC_LIST),
    )
    first, second = read_gpus()
    assert summary(first) == ("MI300X", 0.97, 1000 * MIB, 0, 71, 612, 750)
    assert (first.uuid, first.driver, first.throttled, first.ecc_errors) == ("aa-74a1", "6.14", True, 2)
    assert summary(second) == (None,) * 7
    assert "0000:05:00.1" in second.uuid


def test_rocm_smi_answers_when_amd_smi_has_nothing(cards, tmp_path):
    cards.fail("LibraryNotFound")
    install(tmp_path, "amd-smi", metric="no driver")
    install(tmp_path, "rocm-smi", json=json.dumps({"card0": SYNTHETIC_MI300X}))
    assert [gpu.name for gpu in read_gpus()] == ["MI300X"]
