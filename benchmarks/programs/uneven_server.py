"""Echoes each number after a delay seeded by it. After the last, it prints when each came and went."""

import asyncio
import json
import math
import sys
import time
from random import Random

MEDIAN, SIGMA, LONGEST = 0.2, 0.8, 2.0


async def main(port: int, count: int) -> None:
    spans: list[tuple[float, float]] = []
    finished = asyncio.Event()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := await reader.readline():
            came = time.monotonic()
            await asyncio.sleep(min(LONGEST, Random(int(line)).lognormvariate(math.log(MEDIAN), SIGMA)))
            spans.append((came, time.monotonic()))
            writer.write(line)
            if len(spans) == count:
                finished.set()
        writer.close()

    await asyncio.start_server(serve, "127.0.0.1", port, backlog=1024)
    print("listening", flush=True)
    await finished.wait()
    print(json.dumps(spans), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
