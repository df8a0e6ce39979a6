"""Durations and sizes, as people write and read them."""

import math
import re
from datetime import timedelta

_SECONDS = {"": 1.0, "ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_BYTES = {"": 1, "b": 1} | {
    prefix + unit: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for unit, base in (("b", 1000), ("ib", 1024))
}
_AMOUNT = r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)\s*"
_AMOUNTS = r"((\d+(\.\d+)?|\.\d+)(?!\d)\s*([a-z]+\s*|$))+"


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def parse_duration(value: object) -> float:
    """Seconds from a number, a timedelta, or text such as "90s", "10m" and "1h30m"."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, int | float) and _is_amount(value):
        return float(value)
    text = value.strip().lower() if isinstance(value, str) else ""
    if len(text) < 40 and re.fullmatch(_AMOUNTS, text):
        parts = re.findall(_AMOUNT, text)
        if all(unit in _SECONDS and (unit or len(parts) == 1) for _, unit in parts):
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError(f'{value!r} is not a duration; write seconds, or text such as "90s", "10m" or "3h"')


def parse_size(value: object) -> int:
    """Bytes from a number or text such as "10GiB" and "500 MB"."""
    if isinstance(value, int | float) and _is_amount(value):
        return int(value)
    match = re.fullmatch(_AMOUNT, value.strip().lower()[:40]) if isinstance(value, str) else None
    if match and match[2] in _BYTES:
        return int(float(match[1]) * _BYTES[match[2]])
    raise ValueError(f'{value!r} is not a size; write bytes, or text such as "500MB" or "10GiB"')


def show_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def show_amount(amount: float) -> str:
    return f"{amount:,.0f}" if amount == int(amount) or abs(amount) >= 1000 else f"{amount:.4g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
