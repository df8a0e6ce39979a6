"""The JSON that AMD's tools print, whose shape changes with the card and the ROCm release."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from shardfleet.host.gpu.identity import made_up_uuid
from shardfleet.spec.gpu import Gpu

Value = TypeVar("Value")

# amd-smi writes MB and means MiB.
_UNITS = {"mw": 1e-3, "uw": 1e-6, "b": 2.0**-20, "kb": 2.0**-10, "gb": 2.0**10}
_MIB = 2**20
_NUMBER = re.compile(r"\s*(-?\d+(?:\.\d+)?)\s*([A-Za-z%]*)\s*")


def _documents(text: str) -> Iterator[Any]:
    """Yield each JSON document in the text, with lower-case keys. Warnings may come before or between them."""
    decoder = json.JSONDecoder(object_hook=lambda item: {key.lower(): item[key] for key in item})
    end = 0
    for opening in re.finditer(r"[\[{]", text):
        if opening.start() >= end:
            try:
                document, end = decoder.raw_decode(text, opening.start())
            except ValueError:
                continue
            yield document


def _at(report: Any, path: str) -> Any:
    for key in path.split("."):
        report = report.get(key) if isinstance(report, dict) else None
    return report


def _first(*values: Value | None) -> Value | None:
    return next((value for value in values if value is not None), None)


def _number(report: Any, *paths: str) -> float | None:
    for path in paths:
        value = _at(report, path)
        text = f"{value.get('value')} {value.get('unit', '')}" if isinstance(value, dict) else str(value)
        if match := _NUMBER.fullmatch(text):
            return float(match[1]) * _UNITS.get(match[2].lower(), 1)
    return None


def _text(report: Any, *paths: str) -> str | None:
    values = (_at(report, path) for path in paths)
    texts = (value.strip() for value in values if isinstance(value, str))
    return next((text for text in texts if text and not text.startswith("N/A")), None)


def _name(report: Any, *paths: str) -> str | None:
    names = (_text(report, path) for path in paths)
    return next((name for name in names if name and not name.startswith("0x")), None)


def _whole(value: float | None, scale: int = 1) -> int | None:
    return None if value is None else round(value * scale)


def _fraction(percent: float | None) -> float | None:
    return percent / 100 if percent is not None and 0 <= percent <= 100 else None


def _runtime_uuid(serial: str | None) -> str | None:
    """Turn a serial number into the name by which ROCR_VISIBLE_DEVICES knows the card."""
    match = re.fullmatch(r"(?:0x)?0*([1-9a-f][0-9a-f]{0,15})", (serial or "").lower())
    return f"GPU-{match[1]:0>16}" if match else None


def _distinct(gpus: list[Gpu]) -> list[Gpu]:
    """Make the UUIDs unique, since the partitions of one card can share its serial number and address."""
    times = Counter(gpu.uuid for gpu in gpus)
    return [
        gpu if times[gpu.uuid] == 1 else gpu.model_copy(update={"uuid": f"{gpu.uuid}-{gpu.index}"})
        for gpu in gpus
    ]


def by_index(text: str) -> dict[int, Mapping[str, Any]]:
    """Return the cards in a report of amd-smi's, by their index."""
    for document in _documents(text):
        cards = document.get("gpu_data", [document]) if isinstance(document, dict) else document
        if isinstance(cards, list):
            found = {card["gpu"]: card for card in cards if isinstance(_at(card, "gpu"), int)}
            if found:
                return dict(sorted(found.items()))
    return {}


def parse_amd_smi(metric: str, static: str = "", listing: str = "") -> list[Gpu]:
    statics = by_index(static)
    listed = by_index(listing)
    cards = by_index(metric).items()
    return _distinct(
        [_amd_smi_card(index, now, statics.get(index), listed.get(index)) for index, now in cards]
    )


def _amd_smi_card(index: int, now: Any, static: Any, listed: Any) -> Gpu:
    address = _text(listed, "bdf") or _text(static, "bus.bdf")
    uuid = _runtime_uuid(_text(static, "asic.asic_serial")) or _text(listed, "uuid")
    return Gpu(
        uuid=uuid or made_up_uuid("amd", index, address),
        index=index,
        vendor="amd",
        name=_name(static, "asic.market_name"),
        driver=_text(static, "driver.version", "driver.driver_version"),
        compute_capability=_text(static, "asic.target_graphics_version"),
        utilization=_fraction(_number(now, "usage.gfx_activity", "usage.gfx_usage")),
        memory_total=_whole(_first(_number(now, "mem_usage.total_vram"), _number(static, "vram.size")), _MIB),
        memory_used=_whole(_number(now, "mem_usage.used_vram"), _MIB),
        temperature=_number(now, "temperature.edge", "temperature.hotspot"),
        power=_number(now, "power.socket_power", "power.current_power"),
        power_limit=_number(static, "limit.socket_power", "limit.ppt0.socket_power_limit"),
        throttled={"THROTTLED": True, "UNTHROTTLED": False}.get(_text(now, "power.throttle_status") or ""),
        ecc_errors=_whole(_number(now, "ecc.total_uncorrectable_count")),
    )


def parse_rocm_smi(text: str) -> list[Gpu]:
    for document in _documents(text):
        if not isinstance(document, dict):
            continue
        keys = [key for key in document if re.fullmatch(r"card\d+", key)]
        if keys:
            driver = _text(document, "system.driver version")
            indices = sorted((int(key.removeprefix("card")), key) for key in keys)
            return _distinct([_rocm_smi_card(index, document[key], driver) for index, key in indices])
    return []


def _rocm_smi_card(index: int, card: Any, driver: str | None) -> Gpu:
    return Gpu(
        uuid=_runtime_uuid(_text(card, "unique id")) or made_up_uuid("amd", index, _text(card, "pci bus")),
        index=index,
        vendor="amd",
        name=_name(card, "card series", "device name"),
        driver=driver,
        compute_capability=_text(card, "gfx version"),
        utilization=_fraction(_number(card, "gpu use (%)")),
        memory_total=_whole(_number(card, "vram total memory (b)")),
        memory_used=_whole(_number(card, "vram total used memory (b)")),
        temperature=_number(card, "temperature (sensor edge) (c)", "temperature (sensor junction) (c)"),
        power=_number(
            card, "average graphics package power (w)", "current socket graphics package power (w)"
        ),
        power_limit=_number(card, "max graphics package power (w)"),
    )
