"""What a fleet reports about itself."""

from pydantic import BaseModel, Field


class HostReport(BaseModel):
    """What one host has cost and made, over all the machines rented on it."""

    host: str
    gpu: str | None = None
    state: str  # booting, working, idle, released, or why it was given up
    dollars_per_hour: float | None = None
    spend_dollars: float | None = None
    shards: int = 0
    counts: dict[str, float] = {}
    dollars_per_unit: dict[str, float] = {}  # by count name, and per "shards"


class FleetReport(BaseModel):
    """A fleet as its controller last saw it. What is not known is None; so are a free provider's dollars."""

    provider: str
    updated_at: float  # epoch seconds
    note: str | None = None  # what the fleet is waiting for, or why it ended
    machines_wanted: int = 0
    machines_running: int | None = None
    machines_booting: int | None = None
    ramp_step: int = 1  # from 1
    ramp: list[int] = Field(default=[])
    spend_dollars: float | None = None
    max_spend_dollars: float | None = None
    dollars_per_hour: float | None = None
    forecast_dollars: float | None = None  # the whole run
    shards_per_hour: float | None = None
    eta_seconds: float | None = None
    hosts: list[HostReport] = Field(default=[])
