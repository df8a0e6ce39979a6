"""Logging failed attempts, so that an error which many shards share is printed once."""

import logging
import math
from collections import Counter

from shardfleet.consumer.machine.attempt import Failed, HandedBack
from shardfleet.consumer.machine.unconfirmed import kind_of
from shardfleet.spec.errors import BLOCKS_THE_RUN
from shardfleet.spec.failure import place_of
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.text.display import one_line
from shardfleet.text.units import plural

log = logging.getLogger(__name__)


class FailureLog:
    """`shardfleet logs` and `shardfleet failures` still have every shard's own error."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._times_seen = Counter[tuple[str, bool]]()

    def note(self, shard: ShardSpec, outcome: HandedBack | Failed, *, is_given_up: bool) -> None:
        fault = outcome.fault
        # The run's end, or the stop, is told apart.
        if fault is None or fault.cause in (*BLOCKS_THE_RUN, "handed_back"):
            return
        kind = (kind_of(fault, shard), is_given_up)
        self._times_seen[kind] += 1
        times = self._times_seen[kind]
        place = place_of(fault.error)
        error = f"{fault.summary} (at {one_line(place)})" if place else fault.summary
        if times == 1 and is_given_up:
            log.error("Gave up on %s: %s", one_line(shard.id), error)
        elif times == 1:
            charge = "not charged"
            if isinstance(outcome, Failed):
                charge = f"attempt {outcome.attempts} of {self._run.max_attempts}"
            log.warning("%s will be tried again (%s): %s", one_line(shard.id), charge, error)
        elif times >= 100 and math.log10(times).is_integer():
            log.warning(
                "%s have now failed like this: %s",
                plural(times, "shard" if is_given_up else "attempt"),
                error,
            )
