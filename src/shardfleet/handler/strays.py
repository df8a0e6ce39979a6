"""Files that a call leaves beside its output."""

import os
import re
import shutil
import sys
from collections.abc import Sequence

from shardfleet.handler.wire import SEALED
from shardfleet.text.display import some_of

_NUMBERED = re.compile(r"(0|[1-9]\d*)-")


class StrayFiles:
    """Files that calls leave beside their outputs. All calls share that folder, and each output's name begins
    with its call's number."""

    def __init__(self) -> None:
        self._running: set[int] = set()
        self._begun = 0
        self._unswept: list[str] = []  # the outputs of the earlier calls of a batch
        self._warned = False

    def begin(self, call: int) -> None:
        self._running.add(call)
        self._begun += 1

    def end(self, call: int, unswept: str | None) -> None:
        self._running.discard(call)
        if unswept:
            self._unswept.append(unswept)

    def sweep(self, output: str) -> int:
        """Remove them, and say how many there were. One with no number may be in use while another call runs."""
        folder = os.path.dirname(output)
        outputs = {os.path.basename(path) for path in (output, *self._unswept)}
        self._unswept = []
        ended_calls = {name.partition("-")[0] for name in outputs}
        begun = self._begun
        was_alone = len(self._running) == 1
        names = [name for name in os.listdir(folder) if name not in outputs and not name.endswith(SEALED)]
        is_alone = was_alone and begun == self._begun

        def is_stray(name: str) -> bool:
            numbered = _NUMBERED.match(name)
            return numbered[1] in ended_calls if numbered else is_alone

        strays = sorted(filter(is_stray, names))
        for name in strays:
            remove(f"{folder}/{name}")
        if strays and not self._warned:
            self._warned = True
            print(strays_notice(strays), file=sys.stderr)
        return len(strays)


def strays_notice(names: Sequence[str]) -> str:
    return (
        f"The handler wrote {some_of(names)} beside shard.output, and only that one file is kept. "
        'To keep several, set writes = "folder". Put temporary ones in shard.scratch.'
    )


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
