"""What a supervisor tells each consumer. It goes down a pipe, because it holds passwords."""

from pathlib import Path

from pydantic import BaseModel

from shardfleet.model.run import Run
from shardfleet.model.servers import ServerUrls

STOPPED = 75  # the exit status of a consumer that was told to stop before the run ended


class ConsumerSpec(BaseModel):
    id: str
    slot: str
    run: Run
    run_id: str
    urls: ServerUrls
    scratch: Path  # this consumer's own
    instance: str | None = None
    gpus: list[str] = []  # UUIDs to choose from
    gpus_each: int = 0
    sharers: int = 1  # consumers that may share one GPU
    variables: dict[str, str] = {}  # for the handler
    memory_share: int
