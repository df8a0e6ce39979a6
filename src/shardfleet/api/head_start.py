"""Starting `run`'s consumers before its plan is made, so that all its processes do their imports at once."""

from contextlib import suppress

from shardfleet.api.run_options import RunOptions
from shardfleet.consumer.allocation import ConsumerAllocation, allocation_if_any
from shardfleet.consumer.starter import Standbys
from shardfleet.output.records import records_of
from shardfleet.spec.errors import ShardfleetError
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import SUCCESS
from shardfleet.text.display import one_line


class HeadStart:
    """The consumers run none of the user's code until a supervisor takes them. `close` ends those that are left."""

    def __init__(self, run: Run, options: RunOptions) -> None:
        self._run = run
        self._gpus = options.gpus
        self._echo = options.echo
        self._allocation = allocation_if_any(run, options.gpus)
        self.standbys: Standbys | None = None
        with suppress(ShardfleetError):  # the plan will say what is wrong with the output
            if self._allocation and not _has_been_completed(run):
                self.begin()

    @property
    def consumers(self) -> int | None:
        return self._allocation.consumers if self._allocation else None

    @property
    def allocation(self) -> ConsumerAllocation:
        """Raises if this machine cannot serve the run."""
        self._allocation = self._allocation or ConsumerAllocation.for_run(self._run, self._gpus)
        return self._allocation

    def begin(self) -> None:
        if self.standbys:
            return
        self.standbys = Standbys(
            one_line(self._run.name),
            self.allocation.on_the_host,
            pipes_stderr=bool(self._echo),
        )
        self.standbys.fill(self.allocation.consumers, for_rows=self._run.by_rows)

    def close(self) -> None:
        if self.standbys:
            self.standbys.close()


def _has_been_completed(run: Run) -> bool:
    """Then there is most often nothing to do. A bucket is not asked, since that would take as long as it saves."""
    store = records_of(run).store
    return store.remote or store.stat(SUCCESS) is not None
