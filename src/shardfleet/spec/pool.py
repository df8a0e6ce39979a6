"""What a pool's publishers and hosts tell each other, and how a run stands in its pool."""

import re
from enum import auto
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from shardfleet.spec.compat import StrEnum
from shardfleet.spec.errors import UsageError
from shardfleet.spec.key_table import KeyTable, Whole


def pool_name(given: str | None) -> str | None:
    """It goes into keys, labels and the names of Kubernetes objects. An empty one means no pool."""
    name = (given or "").strip().lower()
    if name in ("threads", "processes"):
        raise ValueError(f'`pool = "{name}"` belongs in [rows]')
    if name and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise ValueError(f"{given!r:.80} should be up to 40 letters, digits and -, such as a100-east")
    return name or None


def checked_pool_name(given: str | None) -> str | None:
    try:
        return pool_name(given)
    except ValueError as error:
        raise UsageError(f"Bad name for a pool: {error}.") from None


def _requirement(given: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][ -~]{0,1000}", given.strip()):
        raise ValueError(f'{given!r:.80} should be a requirement, such as "numpy>=2"')
    return given.strip()


PoolName = Annotated[str | None, AfterValidator(pool_name)]
Requirement = Annotated[str, AfterValidator(_requirement)]


class PoolHostKeys(KeyTable):
    """The flags that a pool's host takes. All others are each run's own."""

    pool: PoolName
    consumers: Whole | None = Field(default=None, ge=1, le=1024)


class Ticket(BaseModel, frozen=True):
    """A publisher's signed request to a pool. Each of its runs has it in its record, and so in its ledger."""

    pool: str
    output: str  # which holds the snapshot
    snapshot: str  # its hash
    runs: dict[str, str]  # the output of each step, or of the one run, by its id
    priority: int
    owner: str
    published_at: float
    fingerprint: str = ""  # of the key
    signature: str = ""

    @property
    def signed_text(self) -> bytes:
        return self.model_dump_json(exclude={"signature"}).encode()

    @property
    def work(self) -> tuple[str, ...]:
        """Tickets that agree in this ask the same of a host, whatever their priorities."""
        return (self.pool, self.snapshot, *self.runs)


class PoolHostReport(BaseModel):
    """What a pool's host says of itself."""

    pool: str
    fingerprint: str
    python: tuple[int, int]
    cards: int
    consumers: int  # that it has room for: one on each card, or else its shares of the cores


class Wait(StrEnum):
    """Why a run that has work has no consumer."""

    NO_HOSTS = auto()
    REFUSED = auto()
    PREPARING = auto()
    IN_LINE = auto()
    HANDOVER = auto()


class Hindrance(BaseModel, frozen=True):
    """Why one host does not serve a run just now."""

    kind: Wait
    text: str


class PoolStanding(BaseModel):
    name: str
    owner: str
    priority: int
    wait: Wait | None = None
    why: str | None = None  # the wait, in words
    place: int | None = None  # in line, from 1
