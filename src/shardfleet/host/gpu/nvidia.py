"""NVIDIA cards, through NVML."""

import glob
from collections.abc import Iterator
from typing import Any

from shardfleet.host.gpu.identity import made_up_uuid
from shardfleet.spec.errors import DriverError
from shardfleet.spec.gpu import Gpu

_NO_PERMISSION = 4
_NOT_LOADED = 9
_NO_LIBRARY = 12
_DEVICE_FILES = "/dev/nvidia[0-9]*"
_VERSION_MISMATCH = 18
_LOST = (15, 16)  # fallen off the bus; needs a reset
_HARMFUL_THROTTLING = 0xE8  # heat, power brake, hardware slowdown. Idling and the power cap are normal


def read_cards() -> list[Gpu]:
    """Read every NVIDIA card. One in MIG mode appears as its slices, which share its index."""
    import pynvml

    try:
        # Never shut down: repeating this is cheap, while a fresh start can take seconds.
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == _NO_LIBRARY and glob.glob(_DEVICE_FILES):
            raise DriverError(
                "This machine has an NVIDIA GPU, and the driver's library libnvidia-ml.so.1 is not found.",
                "Put its folder on LD_LIBRARY_PATH: /usr/local/nvidia/lib64 on GKE. "
                "With NVIDIA's container toolkit, allow the `utility` capability.",
            ) from None
        if error.value in (_NOT_LOADED, _NO_LIBRARY):
            return []
        if error.value == _VERSION_MISMATCH:
            raise DriverError(
                "NVIDIA's library and its loaded driver are of different versions, as they are after an upgrade."
            ) from None
        raise DriverError(f"NVIDIA's driver does not start (NVML error {error.value}: {error}).") from None
    driver = _text(_NvmlCalls(pynvml).read("SystemGetDriverVersion"))
    gpus: list[Gpu] = []
    index = 0
    for position in range(count):
        calls = _NvmlCalls(pynvml)
        handle = calls.read("DeviceGetHandleByIndex", position)
        if _NO_PERMISSION in calls.errors:
            continue  # CUDA does not count it either
        if handle is None:
            gpus.append(Gpu(uuid=made_up_uuid("nvidia", index, None), index=index, vendor="nvidia", up=False))
        else:
            card = _card(calls, handle, index, driver)
            gpus += list(_slices(calls, handle, card)) or [card]
        index += 1
    return gpus


class _NvmlCalls:
    """NVML calls that give None in place of an error, and remember the errors' codes."""

    def __init__(self, nvml: Any) -> None:
        self.nvml = nvml
        self.errors: set[object] = set()

    def read(self, function: str, *arguments: object, older: str | None = None) -> Any:
        try:
            return getattr(self.nvml, f"nvml{function}")(*arguments)
        except Exception as error:  # old bindings lack functions, and some drivers give undecodable names
            self.errors.add(getattr(error, "value", None))
        return self.read(older, *arguments) if older else None


def _text(value: str | bytes | None) -> str | None:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value or None


def _scaled(value: float | None, divisor: int) -> float | None:
    return None if value is None else value / divisor


def _card(calls: _NvmlCalls, handle: object, index: int, driver: str | None) -> Gpu:
    read = calls.read
    nvml = calls.nvml
    uuid = _text(read("DeviceGetUUID", handle))
    if uuid is None:
        address = getattr(read("DeviceGetPciInfo", handle), "busId", None)
        uuid = made_up_uuid("nvidia", index, _text(address))
    capability = read("DeviceGetCudaComputeCapability", handle)
    identity = {
        "uuid": uuid,
        "index": index,
        "vendor": "nvidia",
        "name": _text(read("DeviceGetName", handle)),
        "driver": driver,
        "compute_capability": f"{capability[0]}.{capability[1]}" if capability else None,
    }
    reasons = read(
        "DeviceGetCurrentClocksEventReasons", handle, older="DeviceGetCurrentClocksThrottleReasons"
    )
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    readings = _memory(calls, handle) | {
        "utilization": _scaled(getattr(read("DeviceGetUtilizationRates", handle), "gpu", None), 100),
        "temperature": read(
            "DeviceGetTemperatureV", handle, nvml.NVML_TEMPERATURE_GPU, older="DeviceGetTemperature"
        ),
        "power": _scaled(read("DeviceGetPowerUsage", handle), 1000),
        "power_limit": _scaled(read("DeviceGetEnforcedPowerLimit", handle), 1000),
        "throttled": None if reasons is None else bool(reasons & _HARMFUL_THROTTLING),
        "ecc_errors": read("DeviceGetTotalEccErrors", handle, *uncorrected),
    }
    if not calls.errors.isdisjoint(_LOST):
        readings = {"up": False}
    return Gpu.model_validate(identity | readings)


def _memory(calls: _NvmlCalls, handle: object) -> dict[str, Any]:
    memory = calls.read("DeviceGetMemoryInfo", handle)
    if memory is None:
        return {"memory_total": None, "memory_used": None}
    # Not `used`, which on some drivers leaves out what the driver itself holds back.
    return {"memory_total": memory.total, "memory_used": memory.total - memory.free}


def _slices(calls: _NvmlCalls, handle: object, card: Gpu) -> Iterator[Gpu]:
    current_mode, _ = calls.read("DeviceGetMigMode", handle) or (None, None)
    if not (card.up and current_mode):
        return
    for number in range(calls.read("DeviceGetMaxMigDeviceCount", handle) or 0):
        part = calls.read("DeviceGetMigDeviceHandleByIndex", handle, number)
        if part is None:
            continue
        if uuid := _text(calls.read("DeviceGetUUID", part)):
            name = _text(calls.read("DeviceGetName", part)) or card.name
            whole_card_only = dict.fromkeys(["utilization", "power", "power_limit"])
            yield card.model_copy(
                update={"uuid": uuid, "name": name} | whole_card_only | _memory(calls, part)
            )
