"""A consumer's seat: the GPUs that it has claimed, or its slot on a host with none. Blame sticks to seats."""

import math
import os
from collections.abc import Sequence

from shardfleet.consumer.context import Context
from shardfleet.host.gpu.selection import pinning, usable_gpus
from shardfleet.host.gpu.watch import GpuWatcher
from shardfleet.host.machine import host_name
from shardfleet.model.errors import UsageError
from shardfleet.model.gpu import Gpu
from shardfleet.model.run import Run
from shardfleet.model.units import plural, show_size

PROBE_TIMEOUT = 10.0
_MAX_SLOTS = 2048
_NEIGHBOUR_SHARE = 0.08  # of a card's memory; drivers and desktops take less


def survey_cards() -> list[Gpu]:
    """One look at this machine's cards, which a hanging driver cannot hold up for long."""
    watcher = GpuWatcher()
    try:
        return watcher.fresh(PROBE_TIMEOUT)
    finally:
        watcher.stop()


def cards_for(run: Run, cards: Sequence[Gpu], wanted: str | None) -> tuple[list[Gpu], int]:
    """The cards that this machine's consumers may use, and how many each takes."""
    requires = run.requires
    usable = (
        [card for card in usable_gpus(cards, os.environ, wanted) if card.up] if requires.gpus != 0 else []
    )
    if needed := requires.free_vram:
        large = [card for card in usable if card.memory_total is None or card.memory_total >= needed]
        if usable and not large:
            raise UsageError(
                f"The run requires {show_size(needed)} of free GPU memory, and no card here is that large.",
                "Use another machine, or lower `free_vram` in [requires].",
            )
        usable = large
    each = requires.gpus if requires.gpus is not None else int(bool(usable) or requires.needs_gpu)
    if len(usable) < each:
        raise UsageError(
            f"The run requires {plural(each, 'GPU')} per consumer, and this machine has {len(usable)} usable.",
            "`shardfleet doctor` shows what was found. For the CPU, set `gpus = 0` in [requires].",
        )
    return usable, each


def consumers_for(run: Run, cards: int, each: int) -> tuple[int, int]:
    """How many consumers to start, and how many of them may share a card."""
    groups = cards // each if each else 1
    count = run.consumers or groups
    return count, math.ceil(count / groups)


def is_shared(cards: Sequence[Gpu]) -> bool:
    """Whether someone else uses these cards, given readings taken while we hold nothing on them."""
    return any(
        card.memory_total and (card.memory_used or 0) > _NEIGHBOUR_SHARE * card.memory_total for card in cards
    )


def room_on(cards: Sequence[Gpu]) -> int | None:
    return min((card.memory_free for card in cards if card.memory_free is not None), default=None)


class Seat:
    def __init__(self, context: Context) -> None:
        self.claims: list[str] = []
        self.places: list[str] = []  # GPU UUIDs, or "host/slot"
        self.name: str | None = None
        self.gpu_label: str | None = None
        self.quarantine: str | None = None
        self.vetted = False  # a heartbeat has said whether the seat is quarantined
        self._context = context
        self._spec = context.spec
        self._watcher = GpuWatcher() if context.spec.gpus_each else None
        self._pinned: list[Gpu] = []
        if self._watcher:
            self._watcher.start()

    def cards(self, *, fresh: bool = False) -> list[Gpu]:
        if self._watcher is None:
            return []
        readings = self._watcher.fresh(PROBE_TIMEOUT) if fresh else self._watcher.latest()
        return [card for card in readings if card.uuid in self.places]

    def lost_card(self, *, fresh: bool = False) -> Gpu | None:
        return next((card for card in self.cards(fresh=fresh) if not card.up), None)

    @property
    def variables(self) -> dict[str, str | None]:
        if self._watcher is None and self._context.run.requires.gpus != 0:
            return {}  # cards that we cannot see may still work for the handler
        return pinning(self._pinned, os.environ)

    def claim(self) -> str | None:
        """Try to take a seat; says why not. A quarantined seat is taken too, so that it stays out of use."""
        spec, ledger = self._spec, self._context.ledger
        if self._watcher is None:
            for start in range(0, _MAX_SLOTS, 64):
                slots = [(f"{host_name()}/{number}",) * 2 for number in range(start, start + 64)]
                if claims := ledger.claim([slots], 1, prefer_healthy=False):
                    self.claims, self.places, self.name = claims, claims, claims[0]
                    return None
            return "Every slot on this host is taken."

        cards = [card for card in self._watcher.fresh(PROBE_TIMEOUT) if card.uuid in spec.gpus and card.up]
        needed = self._context.run.requires.free_vram or 0
        roomy = [card for card in cards if card.memory_free is None or card.memory_free >= needed]
        # Cards that nobody else is filling go first.
        roomy.sort(key=lambda card: (is_shared([card]), card.index))
        groups = [[(f"{card.uuid}#{share}", card.uuid) for card in roomy] for share in range(spec.sharers)]
        claims = ledger.claim(groups, spec.gpus_each, prefer_healthy=True)
        if not claims and len(roomy) < len(cards):
            return f"No unclaimed GPU has the {show_size(needed)} of free memory that the run requires."
        if not claims:
            return "Every GPU that is fit for the run is taken by another of its consumers."
        places = [claim.rpartition("#")[0] for claim in claims]
        self._pinned = sorted((card for card in cards if card.uuid in places), key=lambda card: card.index)
        self.name = self.gpu_label = ",".join(card.uuid for card in self._pinned)
        self.claims, self.places = claims, places
        return None

    def close(self) -> None:
        if self._watcher:
            self._watcher.stop()
