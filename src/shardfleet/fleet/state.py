"""What a controller remembers. All of it is kept in the store."""

from pydantic import BaseModel, Field

from shardfleet.fleet.view import MachineOutput
from shardfleet.spec.compat import StrEnum

FORMAT = 1


class Verdict(StrEnum):
    """Why a machine is given up."""

    RELEASED = "released"
    NOT_MADE = "create failed"
    LEFT = "left"
    PREEMPTED = "preempted"
    NO_BOOT = "did not boot"
    NO_IMAGE = "could not pull the image"
    NO_LOAD = "handler did not load"
    NO_RESULT = "no result"
    STALE = "stale"
    QUARANTINED = "quarantined"
    OVERPRICED = "over max_price"
    BROKEN = "broken"

    @property
    def bans_host(self) -> bool:
        return self not in (Verdict.RELEASED, Verdict.LEFT, Verdict.NO_IMAGE)


class Rental(BaseModel):
    """One machine, from just before it is asked for. Times are epoch seconds."""

    label: str
    id: str | None = None
    host: str | None = None
    gpu: str | None = None
    price: float | None = None
    requested_at: float
    listed_at: float | None = None  # the latest listing that held it
    stopped: bool = False
    detail: str = ""

    heard: bool = False  # a consumer on it has reported
    ready_at: float | None = None
    shards_when_ready: int = 0  # done between two passes, in a time that is not known
    silent_since: float | None = None
    idle_since: float | None = None
    restarted_at: float | None = None
    last_commit_at: float | None = None
    failures: int = 0
    tally: MachineOutput = Field(default_factory=MachineOutput)
    # The latest reading from Redis, which goes back to 0 if Redis loses its data.
    ledger_tally: MachineOutput = Field(default_factory=MachineOutput)

    verdict: Verdict | None = None
    destroy_tries: int = 0
    left_at: float | None = None  # when the machine said that it was leaving
    destroyed_at: float | None = None  # when the provider accepted our destroy
    ended_at: float | None = None  # set only once a complete listing lacks it

    @property
    def open(self) -> bool:
        return self.ended_at is None

    @property
    def serving(self) -> bool:
        return self.ended_at is None and self.verdict is None

    def give_up(self, verdict: Verdict, detail: str | None = None) -> None:
        """Mark the machine to be destroyed. Only the first verdict is kept."""
        if self.verdict is None:
            self.verdict = verdict
            self.detail = detail or self.detail


class Holder(BaseModel):
    """The process that may change the fleet."""

    token: str
    host: str
    pid: int
    born: float


class FleetState(BaseModel):
    format: int = FORMAT
    run_id: str
    provider: str
    holder: Holder | None = None
    saved_at: float = 0.0
    bundle: str | None = None  # the snapshot's hash, under the name that stored states have
    ramp: list[int] = [1]
    max_spend: float | None = None
    note: str | None = None  # why the fleet last ended
    step: int = 0
    step_started_at: float = 0.0
    rentals: list[Rental] = []

    @property
    def open(self) -> list[Rental]:
        return [rental for rental in self.rentals if rental.ended_at is None]

    @property
    def serving(self) -> list[Rental]:
        return [rental for rental in self.rentals if rental.serving]

    @property
    def banned_hosts(self) -> set[str]:
        return {r.host for r in self.rentals if r.host and r.verdict and r.verdict.bans_host}

    @property
    def expected_ids(self) -> list[str]:
        return [rental.id for rental in self.open if rental.id and rental.destroyed_at is None]
