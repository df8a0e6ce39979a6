"""Carrying bytes both ways between two connections."""

import asyncio
from contextlib import suppress

CHUNK = 256 * 1024

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def pipe(near: Streams, far: Streams) -> None:
    """Until either side ends."""
    copies = [asyncio.ensure_future(_copy(*ends)) for ends in ((near[0], far[1]), (far[0], near[1]))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for copy in copies:
            copy.cancel()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(CHUNK):
            sink.write(data)
            await sink.drain()
