"""What a supervisor tells each consumer. It goes down a pipe, because it holds passwords."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec

STOPPED = 75  # the exit status of a consumer that was told to stop before the run ended


@dataclass(frozen=True)
class ConsumerSpec:
    id: str
    slot: str
    run: Run
    run_id: str
    urls: ServerUrls
    scratch: Path  # this consumer's own
    memory_share: int
    host: str = ""
    pid_space: str = ""
    instance: str | None = None
    gpus: list[str] = field(default_factory=list)  # UUIDs to choose from
    gpus_each: int = 0
    sharers: int = 1  # consumers that may share one GPU
    variables: dict[str, str] = field(default_factory=dict)  # for the handler
    environment: str | None = None  # the handler's virtual environment, if it has one of its own
    cores: int = 1  # its share
    first: ShardSpec | None = None  # a shard of rows that it may begin with, to read while the model loads

    def as_line(self) -> str:
        """Not JSON, which has no infinity and no room for a path that is not UTF-8."""
        return pickle.dumps(self).hex()

    @staticmethod
    def from_line(line: str) -> "ConsumerSpec":
        spec: ConsumerSpec = pickle.loads(bytes.fromhex(line))
        return spec
