"""Which URLs may be fetched when other people's data names them, and how to read Retry-After. No I/O."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from datetime import timezone
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

# Clouds hand out credentials at link-local addresses, and at these.
_METADATA = frozenset(map(ipaddress.ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200")))
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_forbidden(host: str) -> bool:
    """Whether `host` is a link-local address, however it is spelt."""
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        # The resolver also takes spellings such as 2852039166 and 0xa9.0xfe.0.1.
        try:
            address = ipaddress.IPv4Address(socket.inet_aton(host.rstrip(".")))
        except (OSError, ValueError):
            return False
    if isinstance(address, ipaddress.IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = ipaddress.IPv4Address(address.packed[-4:])
    return address.is_link_local or address in _METADATA


def refusal(url: str, addresses: Iterable[str] = ()) -> str | None:
    """Return why a URL must not be fetched, given the addresses that its host resolves to, or None if it may be."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "is not a URL"
    if parts.scheme not in ("http", "https") or not parts.hostname:
        return "is not an http:// or https:// URL"
    if any(map(is_forbidden, (parts.hostname, *addresses))):
        return "leads to a link-local address, which is never fetched"
    return None


def retry_after(header: str | None, now: float) -> float | None:
    """Return the seconds that a Retry-After header asks for, whether it holds a number or a date."""
    if header and header.strip().isdecimal():
        return float(header)
    with suppress(ValueError, TypeError, OverflowError):
        when = parsedate_to_datetime(header or "")
        if when.tzinfo is None:
            when = when.replace(tzinfo=timezone.utc)
        return max(when.timestamp() - now, 0)
    return None
