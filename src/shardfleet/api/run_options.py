"""What the `run` command adds to a run's own keys."""

from collections.abc import Callable
from dataclasses import dataclass

from shardfleet.planning.choices import Choices
from shardfleet.spec.errors import UsageError


@dataclass
class RunOptions:
    choices: Choices
    gpus: str | None = None
    share: bool = False
    # It gets each line that consumers print. Without it, they print it themselves.
    echo: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        choices = self.choices
        flags = {"--overwrite": choices.overwrite, "--limit": choices.limit, "--head": choices.head}
        for flag in filter(flags.get, flags) if self.share else ():
            raise UsageError(
                f"--share cannot go with {flag}, which every host that joined would apply again.",
                f"Give {flag} once without --share, and then start the hosts.",
            )

    def require_fit_for(self, pool: str | None) -> None:
        if pool and (self.share or self.gpus):
            raise UsageError(
                f"{'--share' if self.share else '--gpus'} is for work on this machine, "
                f"and the run goes to the pool {pool}.",
                "Leave it out, or give --pool '' to work here.",
            )
