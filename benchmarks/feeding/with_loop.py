"""The limit: a pool that prepares rows ahead of the model, with no servers and nothing durable."""

import json
import os
import sys
import tarfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from itertools import islice
from multiprocessing import get_context
from queue import Queue
from threading import Thread
from typing import Any

from benchmarks.feeding import models
from benchmarks.feeding.job import Job

Item = tuple[str, int, Any]  # its row's id, its number in that row, and itself
_ROWS_AHEAD = 16
_WORKERS = max(1, len(os.sched_getaffinity(0)) - 1)  # a core is left for the model


def read(job: Job) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet as pq

    for path in job.files:
        if job.workload == "images":
            for batch in pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20).iter_batches(32):
                yield from zip(*batch.to_pydict().values(), strict=True)
        elif job.workload == "audio":
            with tarfile.open(path) as tar:
                yield from ((m.name.split(".")[0], file.read()) for m in tar if (file := tar.extractfile(m)))
        else:
            with open(path) as lines:
                yield from ((row["id"], row["html"]) for row in map(json.loads, lines))


def _items(job: Job) -> Iterator[Item]:
    prepare, rows = import_module(f"benchmarks.feeding.{job.workload}").prepare, read(job)
    fans_out = job.workload == "documents"
    # Pure Python on a thread would take the GIL from the model, and this would be no limit.
    pool = ProcessPoolExecutor(_WORKERS, get_context("spawn")) if fans_out else ThreadPoolExecutor(_WORKERS)
    with pool:
        started = ((name, pool.submit(prepare, value)) for name, value in rows)
        ahead = deque(islice(started, _ROWS_AHEAD))
        while ahead:
            name, made = ahead.popleft()
            ahead += islice(started, 1)
            items = made.result() if fans_out else [made.result()]
            yield from ((name, n, item) for n, item in enumerate(items))


def _feed(job: Job, batches: Queue[list[Item]]) -> None:
    items = _items(job)
    try:
        while batch := list(islice(items, job.batch_size)):
            batches.put(batch)
    finally:
        batches.put([])


def main(job: Job) -> None:
    batches: Queue[list[Item]] = Queue(4)
    Thread(target=_feed, args=(job, batches), daemon=True).start()
    model, rows = models.load(job), []
    while batch := batches.get():
        labels = model([item for _, _, item in batch])
        rows += [
            {"id": name, "chunk": n, "label": label}
            for (name, n, _), label in zip(batch, labels, strict=True)
        ]

    import pyarrow as pa
    import pyarrow.parquet as pq

    os.makedirs(job.output)
    pq.write_table(pa.Table.from_pylist(rows), f"{job.output}/all.parquet")


if __name__ == "__main__":
    main(Job.loads(sys.argv[1]))
