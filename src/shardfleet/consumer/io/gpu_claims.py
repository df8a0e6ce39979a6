"""Claiming a seat, and reading its cards."""

import os
from collections.abc import Sequence

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.machine.events import GpuClaim
from shardfleet.host.gpu.selection import is_shared, pinning
from shardfleet.host.gpu.tenancy import Tenancy
from shardfleet.host.gpu.watch import PROBE_TIMEOUT, GpuWatcher
from shardfleet.spec.errors import HostError
from shardfleet.spec.gpu import Gpu
from shardfleet.text.units import show_size

_MAX_SLOTS = 2048


class GpuClaimer:
    def __init__(self, context: ConsumerContext) -> None:
        self._context = context
        self._places: Sequence[str] = ()
        self._tenancy = Tenancy()
        self._watcher = GpuWatcher() if context.spec.gpus_each else None

    def cards(self, *, fresh: bool = False) -> list[Gpu]:
        if self._watcher is None:
            return []
        readings = self._watcher.certain(PROBE_TIMEOUT) if fresh else self._watcher.latest()
        return [card for card in readings if card.uuid in self._places]

    def claim(self) -> GpuClaim | None:
        """Wait for cards, or for a slot on a host with none. A quarantined seat is taken too, so that it stays idle."""
        context = self._context
        try_to_claim = self._claim_cards if self._watcher else self._claim_slot
        while True:
            claim = context.persist(try_to_claim)
            if isinstance(claim, GpuClaim):
                context.obstruct(None)
                self._places = claim.places
                return claim
            context.obstruct(
                HostError(claim, "Mend it and start the consumer again."), context.run.oom_patience
            )
            if context.closing.wait(1):
                return None

    def _claim_slot(self) -> GpuClaim | str:
        spec, ledger = self._context.spec, self._context.ledger
        for start in range(0, _MAX_SLOTS, 64):
            slots = [(f"{spec.host}/{number}",) * 2 for number in range(start, start + 64)]
            if claims := ledger.claim([slots], 1, prefer_healthy=False):
                # Unless it is told to use none, cards that we cannot see may still work for the handler.
                variables = pinning([], os.environ) if spec.run.requires.gpus == 0 else {}
                return GpuClaim(claims[0], claims, claims, variables, ledger.suspects_of(claims[0]))
        return "Every slot on this host is taken."

    def _claim_cards(self) -> GpuClaim | str:
        assert self._watcher is not None
        spec, ledger = self._context.spec, self._context.ledger
        cards = [card for card in self._watcher.fresh(PROBE_TIMEOUT) if card.uuid in spec.gpus and card.up]
        needed = spec.run.requires.free_vram or 0
        roomy = [card for card in cards if card.memory_free is None or card.memory_free >= needed]
        # Cards that nobody else is filling go first, and of those, ones that no other run has taken.
        roomy.sort(key=lambda card: (is_shared([card]), card.index))
        vacant = self._tenancy.take([card.uuid for card in roomy], spec.gpus_each)
        roomy.sort(key=lambda card: card.uuid not in vacant)
        groups = [[(f"{card.uuid}#{share}", card.uuid) for card in roomy] for share in range(spec.sharers)]
        claims = ledger.claim(groups, spec.gpus_each, prefer_healthy=True)
        places = [claim.rpartition("#")[0] for claim in claims]
        self._tenancy.take(places, len(places))
        if not claims and len(roomy) < len(cards):
            return f"No unclaimed GPU has the {show_size(needed)} of free memory that the run requires."
        if not claims:
            return "Every GPU that is fit for the run is taken by another of its consumers."
        pinned = sorted((card for card in cards if card.uuid in places), key=lambda card: card.index)
        name = ",".join(card.uuid for card in pinned)
        return GpuClaim(name, claims, places, pinning(pinned, os.environ), ledger.suspects_of(name))

    def close(self) -> None:
        self._tenancy.take([], 0)
        if self._watcher:
            self._watcher.stop()
