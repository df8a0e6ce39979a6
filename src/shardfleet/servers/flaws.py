"""Published security flaws in versions of the servers. They matter once a port is open beyond loopback."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

Version = tuple[int, ...]


class Flaw(NamedTuple):
    name: str
    harm: str
    fixed_in: str  # the first fixed release of each line that got one, oldest first


_FLAWS = {
    "Redis": [
        Flaw(
            "CVE-2026-81934",
            "code can be run through its TLS",
            "6.2.24 7.2.16 7.4.11 8.2.9 8.4.6 8.6.6 8.8.2 8.10.1",
        )
    ],
    "Valkey": [Flaw("CVE-2026-56684", "code can be run through its TLS", "7.2.14 8.0.10 8.1.9 9.0.5 9.1.1")],
    "RabbitMQ": [
        Flaw("CVE-2026-66079", "it can be crashed without a login", "4.2.6"),
        Flaw("CVE-2026-67235", "a client that is logged in can exhaust its memory", "4.2.6"),
        Flaw("CVE-2026-67414", "a client that is logged in can exhaust its memory", "4.2.10 4.3.4"),
    ],
}
_PACKAGES = {"redis-server": "Redis", "rabbitmq-server": "RabbitMQ"}
ADVICE = (
    "Keep their ports on a private network or behind an SSH tunnel, and try `shardfleet services install`."
)


def _parsed(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _is_fixed(version: Version, flaw: Flaw) -> bool:
    fixes = list(map(_parsed, flaw.fixed_in.split()))
    return version >= fixes[-1] or any(version[:2] == fix[:2] and version >= fix for fix in fixes)


def flaws_in(server: str, version: str) -> str | None:
    """Return a sentence that names this version's known flaws, or None if it has none."""
    parsed = _parsed(version)
    if not parsed:
        return None
    found = [f"{flaw.name} ({flaw.harm})" for flaw in _FLAWS[server] if not _is_fixed(parsed, flaw)]
    return f"{server} {version} has {', '.join(found)}." if found else None


def installed_versions(prefix: Path) -> Iterator[tuple[str, str]]:
    for package, server in _PACKAGES.items():
        for record in prefix.glob(f"conda-meta/{package}-[0-9]*.json"):
            _, version, _ = record.name.rsplit("-", 2)
            yield server, version


def installed_flaws(prefix: Path) -> list[str]:
    """Return the installed RabbitMQ's flaws. Redis's are all in its TLS, which our own servers do not use."""
    text = flaws_in("RabbitMQ", dict(installed_versions(prefix)).get("RabbitMQ", ""))
    return [text] if text else []
