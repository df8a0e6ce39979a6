"""The job as shardfleet's row handlers. Each imports only what its own workload needs, as the peers do."""

from collections.abc import Iterator
from typing import Any

from benchmarks.feeding import models
from benchmarks.feeding.job import Job


class _Handler:
    def __init__(self, job: str) -> None:
        self.model = models.load(Job.loads(job))

    def __call__(self, batch: list[Any]) -> dict[str, Any]:
        return {"label": self.model(batch)}


class Images(_Handler):
    @staticmethod
    def prepare(row: dict[str, Any]) -> Any:
        from benchmarks.feeding import images

        return images.prepare(row["image"])


class Audio(_Handler):
    @staticmethod
    def prepare(row: dict[str, Any]) -> Any:
        from benchmarks.feeding import audio

        return audio.prepare(row["flac"])


class Documents(_Handler):
    @staticmethod
    def prepare(row: dict[str, Any]) -> Iterator[tuple[int, str]]:
        from benchmarks.feeding import documents

        yield from enumerate(documents.prepare(row["html"]))

    def __call__(self, batch: list[tuple[int, str]]) -> dict[str, Any]:
        return {"chunk": [n for n, _ in batch], "label": self.model([text for _, text in batch])}


def run_file_keys(job: Job) -> dict[str, Any]:
    rows: dict[str, Any] = {"batch_size": job.batch_size}
    if job.workload == "documents":
        rows |= {"pool": "processes", "keep": ["id"]}
    return {
        "handler": f"{__name__}:{job.workload.title()}",
        "each": "batch",
        "params": {"job": job.dumps()},
        "rows": rows,
    }
