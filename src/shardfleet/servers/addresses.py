"""Host names and IP addresses: checking them, binding to them, and listing this host's own."""

import hashlib
import ipaddress
import re
import socket
from contextlib import suppress
from functools import cache

from shardfleet.host.ports import LOOPBACK
from shardfleet.spec.errors import UsageError

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_EVERY_INTERFACE = {4: "0.0.0.0", 6: "::"}
_LOOPBACK_OF = {"0.0.0.0": LOOPBACK, "::": "::1"}


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def parse_public_host(text: str) -> str:
    host = text.strip().lower().removeprefix("[").removesuffix("]").removesuffix(".")
    if ip := as_ip(host):
        if not (ip.is_unspecified or ip.is_multicast or "%" in host):
            return str(ip)
    elif len(host) <= 253 and re.fullmatch(rf"({_LABEL}\.)*(?!\d+$){_LABEL}", host):
        return host
    raise UsageError(
        "--public needs the name or IP address at which consumers reach this machine.",
        "Give it with no scheme or port, such as queue.example.com or 203.0.113.7.",
    )


def bind_address(host: str) -> str:
    """Return the address to listen on for `host`. Unless it is loopback that is every interface, because of NAT."""
    ip = as_ip(host)
    if ip is None:
        return LOOPBACK if host == "localhost" or host.endswith(".localhost") else _EVERY_INTERFACE[4]
    return host if ip.is_loopback else _EVERY_INTERFACE[ip.version]


def local_address(host: str) -> str:
    """Where this machine's own commands reach a port that is bound for `host`."""
    address = bind_address(host)
    return _LOOPBACK_OF.get(address, address)


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def own_addresses() -> list[str]:
    """Return the addresses at which other hosts may reach this one: the IPv4 ones, if it has any."""
    import psutil

    states = psutil.net_if_stats()
    usable = []
    for name, addresses in psutil.net_if_addrs().items():
        if name in states and not states[name].isup:
            continue
        for address in addresses:
            if address.family in (socket.AF_INET, socket.AF_INET6):
                ip = ipaddress.ip_address(address.address.partition("%")[0])
                if not (ip.is_loopback or ip.is_link_local):
                    usable.append(ip)
    ipv4 = [ip for ip in usable if ip.version == 4]
    return [str(ip) for ip in ipv4 or usable]


@cache
def network_identity() -> str:
    """Return an id that commands on one network stack share. It is cached, to outlast an interface going down."""
    return hashlib.sha256(repr((socket.gethostname(), sorted(own_addresses()))).encode()).hexdigest()[:16]
