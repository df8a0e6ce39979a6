"""The interface that every source of machines implements, and its errors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardfleet.spec.errors import UnreachableError
from shardfleet.text.units import show_size

MachineState = Literal["booting", "running", "stopped", "no image"]
REPORTED_MEMORY = 0.93  # the least that a card reports, of the memory that it is sold with


class ProviderError(UnreachableError):
    """A call failed, and may work later. From `create` it means that nothing was made."""


class RejectedError(ProviderError):
    """The key, the balance or the request is wrong. Asking again will not help."""


class OfferGoneError(ProviderError):
    """This offer cannot be had just now. Nothing was made."""


class UnsureCreateError(ProviderError):
    """A create failed, yet a machine may exist. If `machine_id` is set, one exists and cannot be used."""

    def __init__(self, cause: str, machine_id: str | None = None) -> None:
        super().__init__(cause)
        self.machine_id = machine_id


class Offer(NamedTuple):
    id: str
    gpu: str | None = None
    price: float | None = None  # USD per machine-hour
    host: str | None = None  # None for a pool, where the provider picks the host and one offer serves many
    place: str | None = None


class Machine(NamedTuple):
    id: str
    label: str
    state: MachineState
    gpu: str | None = None
    price: float | None = None
    host: str | None = None
    started_at: float | None = None
    output: str | None = None  # the location of its run
    detail: str = ""  # the provider's own words


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    reads: Sequence[str] = ()  # local folders that the machine has to see
    writes: Sequence[str] = ()


class ApiPace(NamedTuple):
    """A provider's timing, in seconds."""

    batch: int = 4  # creates, or destroys, sent together
    destroy_gap: float = 0.0
    search_gap: float = 1.0
    settle: float = 5.0  # how long after a create its machine may still be missing from a listing
    teardown_patience: float = 30.0  # with no machine disappearing


def search_terms(cuda: object, vram: int | None) -> str:
    """Explain what a search for offers demands of hosts and cards."""
    terms = [f"Hosts need a driver for CUDA {cuda} (`min_cuda` in [fleet])."] if cuda else []
    if vram:
        terms.append(
            f"Cards need {show_size(vram)} (`free_vram`), and report up to 7% less than they are sold with: "
            'ask a 24 GB card for "22GiB".'
        )
    return " ".join(terms)


class Provider(ABC):
    """Every call is safe from several threads, and fails with a ProviderError."""

    name: str
    pace = ApiPace()
    search_terms = ""  # what else a search asks for, to explain one that finds nothing

    @abstractmethod
    def offers(self) -> Sequence[Offer]:
        """Return the offers that match the run's `[fleet]` table, cheapest first."""

    @abstractmethod
    def create(self, offer: Offer, label: str, launch: Launch) -> str:
        """Ask for one machine, once, and return its id."""

    @abstractmethod
    def list(self, expected: Collection[str] = ()) -> Sequence[Machine]:
        """Every machine with a shardfleet label, or an error: never a part of them.

        `expected` holds ids believed to exist, for a listing that has no other proof of being whole.
        """

    @abstractmethod
    def restart(self, machine_id: str) -> None: ...

    @abstractmethod
    def destroy(self, machine_id: str) -> None:
        """A machine that is already gone is fine. Only `list` proves that it worked."""
