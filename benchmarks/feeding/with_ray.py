"""The job in Ray Data, on a cluster that it starts: tasks to prepare, and one actor for the model."""

import sys
from typing import Any

import ray.data

from benchmarks.feeding import models
from benchmarks.feeding.job import Job

Columns = dict[str, Any]


def _images(job: Job) -> Any:
    from benchmarks.feeding import images

    photos = ray.data.read_parquet(job.files, override_num_blocks=len(job.files))
    return photos.map(lambda row: {"id": row["id"], "item": images.prepare(row["image"])})


def _audio(job: Job) -> Any:
    from benchmarks.feeding import audio

    # With a block for each file, Ray fuses reading and preparing into one task.
    clips = ray.data.read_webdataset(job.files, decoder=None, override_num_blocks=len(job.files))
    return clips.map(lambda row: {"id": row["__key__"], "item": audio.prepare(row["flac"])})


def _documents(job: Job) -> Any:
    from benchmarks.feeding import documents

    def chunks(row: Columns) -> list[Columns]:
        return [
            {"id": row["id"], "chunk": n, "item": text}
            for n, text in enumerate(documents.prepare(row["html"]))
        ]

    return ray.data.read_json(job.files, lines=True, override_num_blocks=len(job.files)).flat_map(chunks)


class Label:
    def __init__(self, job: Job) -> None:
        self.model = models.load(job)

    def __call__(self, batch: Columns) -> Columns:
        labels = self.model(batch.pop("item"))
        return batch | {"label": labels}


def main(job: Job) -> None:
    # The actor takes a GPU that exists only in Ray's books, which leaves every core to the tasks.
    ray.init(num_gpus=1, include_dashboard=False)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.target_max_block_size = 32 << 20  # so that the actor need not wait for 128 MiB to be prepared
    items = {"images": _images, "audio": _audio, "documents": _documents}[job.workload](job)
    # The second call only forms its batches while the first has the model.
    actor = ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=2)
    labels = items.map_batches(
        Label, fn_constructor_args=[job], batch_size=job.batch_size, num_gpus=1, compute=actor
    )
    labels.write_parquet(job.output, mode=ray.data.SaveMode.OVERWRITE)


if __name__ == "__main__":
    main(Job.loads(sys.argv[1]))
