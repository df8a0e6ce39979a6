"""A stand-in for nvidia-ml-py. Its cards are synthetic, and come from a JSON file that is read on every call.

tests/support/cards.py writes that file and lists its keys.
"""

import json
import os
import time
from types import SimpleNamespace

NVML_TEMPERATURE_GPU = 0
NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1
NVML_VOLATILE_ECC = 0


class NVMLError(Exception):
    value = 999


_ERRORS = {
    name: type(f"NVMLError_{name}", (NVMLError,), {"value": value})
    for name, value in {
        "Uninitialized": 1,
        "InvalidArgument": 2,
        "NotSupported": 3,
        "NoPermission": 4,
        "NotFound": 6,
        "DriverNotLoaded": 9,
        "Timeout": 10,
        "LibraryNotFound": 12,
        "FunctionNotFound": 13,
        "GpuIsLost": 15,
        "ResetRequired": 16,
        "LibRmVersionMismatch": 18,
        "Unknown": 999,
    }.items()
}
globals().update({error.__name__: error for error in _ERRORS.values()})
_initialised = 0


def _machine(function):
    while True:
        try:
            with open(os.environ["FAKE_NVML_CARDS"]) as file:
                machine = json.load(file)
        except (KeyError, FileNotFoundError):
            raise _ERRORS["LibraryNotFound"]() from None
        if not machine["hang"]:
            break
        time.sleep(0.02)
    if machine["error"]:
        raise _ERRORS[machine["error"]]()
    if function != "nvmlInit" and not _initialised:
        raise _ERRORS["Uninitialized"]()
    return machine


def _card(handle, function):
    cards = [card for card in _machine(function)["cards"] if card["bus"] == handle.bus]
    if not cards or cards[0]["lost"]:
        raise _ERRORS["GpuIsLost"]()
    if function in cards[0]["errors"]:
        raise _ERRORS[cards[0]["errors"][function]]()
    return cards[0] if handle.slice is None else cards[0]["mig"][handle.slice]


def _value(handle, function, key):
    value = _card(handle, function).get(key)
    if value is None:
        raise _ERRORS["NotSupported"]()
    return value


def nvmlInit():
    global _initialised
    _machine("nvmlInit")
    _initialised += 1


def nvmlShutdown():
    global _initialised
    _machine("nvmlShutdown")
    _initialised -= 1


def nvmlSystemGetDriverVersion():
    return _machine("nvmlSystemGetDriverVersion")["driver"]


def nvmlDeviceGetCount():
    return len(_machine("nvmlDeviceGetCount")["cards"])


def nvmlDeviceGetHandleByIndex(index):
    cards = _machine("nvmlDeviceGetHandleByIndex")["cards"]
    if not 0 <= index < len(cards):
        raise _ERRORS["InvalidArgument"]()
    handle = SimpleNamespace(bus=cards[index]["bus"], slice=None)
    _card(handle, "nvmlDeviceGetHandleByIndex")
    return handle


def nvmlDeviceGetUUID(handle):
    return _value(handle, "nvmlDeviceGetUUID", "uuid")


def nvmlDeviceGetName(handle):
    return _value(handle, "nvmlDeviceGetName", "name")


def nvmlDeviceGetPciInfo(handle):
    return SimpleNamespace(busId=_value(handle, "nvmlDeviceGetPciInfo", "bus"))


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(_value(handle, "nvmlDeviceGetCudaComputeCapability", "capability"))


def nvmlDeviceGetMemoryInfo(handle):
    total, used = (_value(handle, "nvmlDeviceGetMemoryInfo", key) for key in ("memory_total", "memory_used"))
    return SimpleNamespace(total=total, used=used, free=total - used)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=_value(handle, "nvmlDeviceGetUtilizationRates", "utilization"), memory=1)


def nvmlDeviceGetTemperatureV(handle, sensor):
    return _value(handle, "nvmlDeviceGetTemperatureV", "temperature")


def nvmlDeviceGetTemperature(handle, sensor):
    return _value(handle, "nvmlDeviceGetTemperature", "temperature")


def nvmlDeviceGetPowerUsage(handle):
    return _value(handle, "nvmlDeviceGetPowerUsage", "milliwatts")


def nvmlDeviceGetEnforcedPowerLimit(handle):
    return _value(handle, "nvmlDeviceGetEnforcedPowerLimit", "milliwatts_limit")


def nvmlDeviceGetCurrentClocksEventReasons(handle):
    return _value(handle, "nvmlDeviceGetCurrentClocksEventReasons", "throttle_reasons")


def nvmlDeviceGetCurrentClocksThrottleReasons(handle):
    return _value(handle, "nvmlDeviceGetCurrentClocksThrottleReasons", "throttle_reasons")


def nvmlDeviceGetTotalEccErrors(handle, error_type, counter_type):
    return _value(handle, "nvmlDeviceGetTotalEccErrors", "ecc_errors")


def nvmlDeviceGetMigMode(handle):
    return [int(bool(_value(handle, "nvmlDeviceGetMigMode", "mig")))] * 2


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7 if _card(handle, "nvmlDeviceGetMaxMigDeviceCount").get("mig") else 0


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    if index >= len(_value(handle, "nvmlDeviceGetMigDeviceHandleByIndex", "mig")):
        raise _ERRORS["NotFound"]()
    return SimpleNamespace(bus=handle.bus, slice=index)
