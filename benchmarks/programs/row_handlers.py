"""Small row handlers, each of which notes when it was first called."""

import asyncio
import re
import time
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]


class Noting:
    def __init__(self, folder: str) -> None:
        self.folder, self.called = Path(folder), False

    def note_call(self) -> None:
        if not self.called:
            self.called = True
            with (self.folder / "first-call").open("x") as file:
                file.write(str(time.time()))


class Trivial(Noting):
    def __call__(self, batch: Rows) -> dict[str, list[int]]:
        self.note_call()
        return {"double": [row["number"] * 2 for row in batch]}

    def close(self) -> None:
        # Unlike getrusage's, this peak leaves out the process that we were forked from.
        kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        (self.folder / "peak-bytes").write_text(str(int(kilobytes) * 1024))


class Ask:
    """A line each way on kept connections, since an HTTP client's own cost would be what is measured."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def __call__(self, row: dict[str, Any]) -> dict[str, int]:
        reader, writer = (
            self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        writer.write(b"%d\n" % row["id"])
        answer = int(await reader.readline())
        self.idle.append((reader, writer))
        return {"answer": answer}
