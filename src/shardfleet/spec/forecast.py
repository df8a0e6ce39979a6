"""What a run would do now. `plan --json` prints this; fields may be added."""

from pydantic import BaseModel

from shardfleet.spec.status import Amounts


class PlannedShards(BaseModel):
    keep: int
    make: int
    remake: int
    remove: int


class PlannedRows(BaseModel):
    reused: int  # those of the parts that stay, too
    to_run: int


class Forecast(BaseModel):
    name: str
    output: str
    shards: PlannedShards
    rows: PlannedRows | None  # None for a shard handler
    reasons: list[str]
    asks: bool  # whether `run` would ask first
    # The price, from the receipts so far. None until there is one.
    seconds: float | None = None  # of one consumer
    counts: Amounts | None = None
