"""Which cards other runs on this host have taken, before a model fills them and whatever servers they use."""

import socket
from collections.abc import Collection, Sequence


class Tenancy:
    """A card is taken by binding an abstract socket: any user may, and the kernel frees it with its process."""

    def __init__(self) -> None:
        self._held: dict[str, socket.socket] = {}

    def take(self, uuids: Sequence[str], count: int) -> Collection[str]:
        """Hold the first `count` of these that are vacant, and no others."""
        before, self._held = self._held, {}
        for uuid in uuids:
            if len(self._held) >= count:
                break
            held = before.pop(uuid, None) or _bind(uuid)
            if held:
                self._held[uuid] = held
        for held in before.values():
            held.close()
        return set(self._held)


def _bind(uuid: str) -> socket.socket | None:
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0shardfleet/{uuid}")
    except OSError:
        claim.close()
        return None
    return claim
