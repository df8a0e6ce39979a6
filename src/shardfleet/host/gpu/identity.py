"""A name for a card that gives no UUID."""

import hashlib
import socket
from functools import cache
from pathlib import Path


@cache
def _machine() -> str:
    """Return an id that differs between machines, but not between the containers on one machine."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        name = socket.gethostname().encode()
    return hashlib.sha256(name).hexdigest()[:8]


def made_up_uuid(vendor: str, index: int, pci_address: str | None) -> str:
    return f"{vendor}-{pci_address.lower() if pci_address else index}@{_machine()}"


def is_made_up(uuid: str) -> bool:
    return "@" in uuid
