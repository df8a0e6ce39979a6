"""What a handler is given. The handler process imports this, so it stays light."""

import json
import math
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat

from shardfleet.spec.errors import CallError, PermanentError
from shardfleet.spec.receipt import CallReport
from shardfleet.spec.shard_spec import ShardSpec

MAX_COUNT_NAMES = 32
MAX_COUNT_NAME_LENGTH = 64
_FORKED_NOTICE = "count() was called in a forked child. Its amounts are added when the handler returns."

_forks: list[None] = []  # one item for each fork so far
os.register_at_fork(before=lambda: _forks.append(None))


class ShardListener:
    """Hears what a running handler reports."""

    def counted(self, counts: Mapping[str, float]) -> None: ...

    def progressed(self, done: float, total: float | None) -> None: ...

    def keep_checkpoint(self, path: Path, counts: Mapping[str, float]) -> None: ...

    # Only the row pipeline uses the rest.

    @property
    def cancelled(self) -> bool:
        return False

    def make_way(self) -> None:
        """The next shard may start beside this one."""

    def spent(self, drain: Callable[[], dict[str, float]], *, at_once: bool = False) -> None:
        """`drain` gives the seconds by activity since it was last called."""


class Shard:
    """One unit of work. Read `input`, write `output`; shardfleet builds it and does the rest."""

    def __init__(
        self,
        *,
        id: str,
        inputs: Sequence[str],
        output: str,
        scratch: str,
        fields: Mapping[str, Any],
        listener: ShardListener,
        attempt: int = 1,
        oom_count: int = 0,
        checkpoint: str | None = None,
        counts: Mapping[str, float] | None = None,
        spec: ShardSpec | None = None,
    ) -> None:
        self.id = id
        self.inputs: Sequence[Path] = [Path(path) for path in inputs]
        self.output = Path(output)
        self.fields = fields
        self.attempt = attempt
        self.oom_count = oom_count
        self.checkpoint = Path(checkpoint) if checkpoint else None
        self._spec = spec
        self._report = CallReport()
        self._scratch = scratch
        self._scratch_used = False
        self._counts = dict(counts or {})
        self._counting = threading.RLock()
        self._listener = listener
        self._pid = os.getpid()
        self._forks_before = len(_forks)

    def __repr__(self) -> str:
        return f"Shard(id={self.id!r}, attempt={self.attempt})"

    def __getitem__(self, key: object) -> NoReturn:
        raise CallError(
            "recipe",
            f"The handler was given a whole shard, and asks it for [{key!r:.40}] as if it were a row or a batch.",
            'To get rows, set each = "row" or each = "batch". A manifest\'s columns are in `shard.fields`.',
        )

    @property
    def input(self) -> Path:
        """The shard's one input file."""
        if len(self.inputs) != 1:
            advice = "Loop over `shard.inputs`." if self.inputs else "Use `shard.id` or `shard.fields`."
            raise PermanentError(
                f"`shard.input` needs exactly one file, and {self.id} has {len(self.inputs)}. {advice}"
            )
        return self.inputs[0]

    @property
    def scratch(self) -> Path:
        """An empty folder that is removed after the shard."""
        if not self._scratch_used:
            os.makedirs(self._scratch, exist_ok=True)
            self._scratch_used = True
        return Path(self._scratch)

    def count(self, /, **amounts: SupportsFloat) -> None:
        """Add to named totals. They join the run's totals when the output is committed."""
        numbers = {name: _number(f"count({name}=...)", amount) for name, amount in amounts.items()}
        if self._in_forked_child:
            with open(f"{self._scratch}.counts", "a") as notes:
                if not notes.tell():
                    print(_FORKED_NOTICE, file=sys.stderr, flush=True)
                notes.write(json.dumps(numbers) + "\n")
            return
        with self._counting:
            _add(self._counts, numbers)
            self._listener.counted(self._counts)

    @property
    def _in_forked_child(self) -> bool:
        return len(_forks) > self._forks_before and os.getpid() != self._pid

    def _totals(self, *, final: bool = True) -> dict[str, float]:
        """The counts, with those that forked children have noted in a file, since their own copies die with them."""
        totals = dict(self._counts)
        if len(_forks) > self._forks_before:
            with suppress(FileNotFoundError), open(f"{self._scratch}.counts") as notes:
                for line in notes:
                    _add(totals, json.loads(line))
                if final:
                    os.unlink(notes.name)
        return totals

    def progress(self, done: SupportsFloat, total: SupportsFloat | None = None) -> None:
        """Show that the shard is advancing. From the first call on, `stall_timeout` applies."""
        self._listener.progressed(
            _number("progress()", done), None if total is None else _number("progress()", total)
        )

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Durably keep a copy of a file, and the counts so far, for a later attempt to resume from."""
        file = Path(path).absolute()
        if not file.is_file():
            raise FileNotFoundError(f"save_checkpoint() needs a file, and {file} is not one.")
        self._listener.keep_checkpoint(file, self._totals(final=False))


def _add(counts: dict[str, float], amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        if name not in counts and (len(counts) >= MAX_COUNT_NAMES or len(name) > MAX_COUNT_NAME_LENGTH):
            raise ValueError(
                f"Cannot count {name[:80]!r}: a shard has at most {MAX_COUNT_NAMES} counts, "
                f"with names of up to {MAX_COUNT_NAME_LENGTH} characters."
            )
        counts[name] = counts.get(name, 0) + amount


def _number(call: str, value: SupportsFloat) -> float:
    """A plain int or float, from numpy's and torch's scalars too."""
    if not hasattr(value, "__float__") or isinstance(value, str):
        raise TypeError(f"{call} needs a number, not {value!r:.80}.")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{call} needs a finite number, not {number}.")
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number
