"""How a machine is divided among a run's consumers."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import Self

from shardfleet.host.gpu.selection import usable_gpus
from shardfleet.host.gpu.watch import survey_cards
from shardfleet.host.scheduler import was_granted_no_gpu
from shardfleet.spec.errors import DriverError, HostError, UsageError
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.run import Run
from shardfleet.text.units import plural, show_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConsumerAllocation:
    consumers: int
    gpus: list[str]
    gpus_each: int
    sharers: int  # consumers that may share a card
    first_slot: int = 0  # the number of its first consumer, where several supervisors serve one run
    others: int = 0  # consumers of other supervisors, with which it shares the cores and the memory
    core_shares: Sequence[str] = ()  # a pool lends these in the place of cards, to a run that takes none

    @classmethod
    def for_run(cls, run: Run, gpus: str | None, core_shares: Sequence[str] = ()) -> Self:
        cards, each = cards_here(run, gpus)
        groups = len(cards) // each if each else len(core_shares) or 1
        count = run.consumers or groups
        uuids = [card.uuid for card in cards]
        return cls(count, uuids, each, math.ceil(count / groups), core_shares=() if each else core_shares)

    @property
    def places(self) -> Sequence[str]:
        """What is lent to it. With none, it runs beside everything else."""
        return self.gpus if self.gpus_each else self.core_shares

    @property
    def places_each(self) -> int:
        return self.gpus_each or 1

    @property
    def on_the_host(self) -> int:
        return self.consumers + self.others

    @property
    def seats(self) -> int:
        """How many groups of places it can use at once."""
        return math.ceil(self.consumers / self.sharers)

    def on(self, places: Sequence[str]) -> "ConsumerAllocation":
        """The share of it that has just one group of places."""
        return ConsumerAllocation(
            consumers=self.sharers,
            gpus=list(places) if self.gpus_each else [],
            gpus_each=self.gpus_each,
            sharers=self.sharers,
            first_slot=self.places.index(places[0]) * self.sharers,
            others=(len(self.places) // self.places_each - 1) * self.sharers,
        )


def allocation_if_any(run: Run, gpus: str | None) -> ConsumerAllocation | None:
    """For a plain run. None if this machine cannot serve it, which matters only if there is work to do."""
    if run.steps or run.step or run.pool:
        return None
    try:
        return ConsumerAllocation.for_run(run, gpus)
    except (HostError, UsageError):
        return None


def cards_here(run: Run, wanted: str | None) -> tuple[list[Gpu], int]:
    try:
        cards = [] if run.requires.gpus == 0 else survey_cards()
    except DriverError:
        if wanted or not was_granted_no_gpu(os.environ):
            raise
        cards = []  # a scheduler that withholds the cards may withhold the driver too
    return cards_for(run, cards, wanted)


def cards_for(run: Run, cards: Sequence[Gpu], wanted: str | None) -> tuple[list[Gpu], int]:
    """The cards that this machine's consumers may use, and how many each takes."""
    requires = run.requires
    if requires.gpus == 0:
        return [], 0
    usable = [card for card in usable_gpus(cards, os.environ, wanted) if card.up]
    if cards and not usable and was_granted_no_gpu(os.environ):
        log.warning(
            "This Slurm job was granted no GPU, so it uses none. Ask for one with --gres=gpu:1, "
            "or give shardfleet `--gpus all` where Slurm does not hand them out."
        )
    if needed := requires.free_vram:
        large = [card for card in usable if card.memory_total is None or card.memory_total >= needed]
        if usable and not large:
            raise HostError(
                f"The run requires {show_size(needed)} of free GPU memory, and no card here is that large.",
                "Use another machine, or lower `free_vram` in [requires].",
            )
        usable = large
    each = requires.gpus
    if each is None:
        each = 1 if usable or requires.needs_gpu else 0
    if len(usable) < each:
        raise HostError(
            f"The run requires {plural(each, 'GPU')} per consumer, and this machine has {len(usable)} usable.",
            "`shardfleet doctor` shows what was found. For the CPU, set `gpus = 0` in [requires].",
        )
    return usable, each
