"""What the user has decided about work that an output already holds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from shardfleet.planning.staleness import CHANGES, KEEPABLE, Answers, Staleness
from shardfleet.spec.errors import UsageError

if TYPE_CHECKING:
    from shardfleet.spec.run import Run


_NO_ANSWERS = Answers()


@dataclass(frozen=True, kw_only=True)
class Choices:
    command: str = "publish"  # that a refusal suggests
    limit: int | None = None
    head: int | None = None
    keep_changed: bool = False
    redo_changed: bool = False
    retry_failed: bool = False
    overwrite: bool = False
    consumers: int | None = None  # how many there will be, if all are this command's own
    given: Answers = _NO_ANSWERS  # in other ways than by those flags: on a terminal, or to `redo`
    leaves_orphans: bool = False  # as they are, and in question
    with_its_source: bool = False  # for a step: its source is seen to as well, so need not be whole

    def __post_init__(self) -> None:
        if self.keep_changed and self.redo_changed:
            raise UsageError("--keep-changed and --redo-changed contradict each other.", "Give one of them.")
        if self.limit is not None and self.limit < 0:
            raise UsageError("`limit` is a number of shards.", "Give 1 or more.")
        fewest_rows = 0 if self.with_its_source else 1  # a filter may let none of a trial's rows through
        if self.head is not None and (type(self.head) is not int or self.head < fewest_rows):
            raise UsageError("`head` is a number of rows.", "Give 1 or more.")
        if self.limit is not None and self.head is not None:
            raise UsageError("--limit counts shards, and --head counts rows.", "Give one of them.")

    @property
    def is_partial(self) -> bool:
        """Whether the command is meant to leave some of the run undone."""
        return self.limit is not None or self.head is not None

    @property
    def source_goes_on(self) -> bool:
        """Whether a step's source works beside it. A trial takes the steps in turn."""
        return self.with_its_source and self.head is None

    @property
    def takes_what_is_there(self) -> bool:
        """Whether it may read the output of a run that is not whole."""
        return self.keep_changed or self.is_partial

    def answers(self, orphans: Literal["keep", "delete"] | None) -> Answers:
        """`orphans` is the run's key."""
        given = self.given
        redone: frozenset[Staleness] = CHANGES if self.redo_changed else frozenset()
        return Answers(
            remake=given.remake | redone,
            keep=given.keep | KEEPABLE if self.keep_changed else given.keep,
            take_back=given.take_back | redone,
            orphans=given.orphans or orphans,
            retry_failed=self.retry_failed,
        )


def require_rows_for_head(run: "Run", head: int | None) -> None:
    if head is not None and not (run.by_rows or run.step):
        raise UsageError(
            "--head counts rows, and this handler takes whole shards.",
            'For a few shards, give `run` --limit. For rows, set each = "row" or each = "batch".',
        )
