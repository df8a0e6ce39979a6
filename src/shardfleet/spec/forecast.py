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

    # Among those to make and remake: the step before has yet to make their inputs, so their rows are estimated.
    awaited: int = 0
    steps: dict[str, "Forecast"] = {}  # of a pipeline, whose own figures are the sums of these
