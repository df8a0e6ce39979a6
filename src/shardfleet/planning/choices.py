"""What the user has decided about work that an output already holds."""

from dataclasses import dataclass

from shardfleet.spec.errors import UsageError


@dataclass(frozen=True)
class Choices:
    limit: int | None = None
    keep_changed: bool = False
    redo_changed: bool = False
    retry_failed: bool = False
    overwrite: bool = False
    runs_here: bool = False  # so a refusal suggests `run`, and not a command that only queues

    def __post_init__(self) -> None:
        if self.keep_changed and self.redo_changed:
            raise UsageError("--keep-changed and --redo-changed contradict each other.", "Give one of them.")
        if self.limit is not None and self.limit < 0:
            raise UsageError("`limit` is a number of shards.", "Give 1 or more.")
