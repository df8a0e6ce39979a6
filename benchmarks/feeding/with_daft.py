"""The job in Daft, on its default runner: functions to prepare, and a class with one instance for the model."""

import sys
import tarfile
from collections.abc import Iterator
from typing import Any

import daft
from daft import DataType, col

from benchmarks.feeding import models
from benchmarks.feeding.job import Job


def _images(job: Job) -> Any:
    from benchmarks.feeding import images

    # Daft's own decode_image and resize took more time and memory than Pillow.
    prepare = daft.func(images.prepare, return_dtype=DataType.tensor(DataType.float32(), images.SHAPE))
    photos = daft.read_parquet(job.files)
    if daft.get_or_infer_runner_type() == "ray":
        photos = photos.into_batches(job.batch_size)  # a task is what gets repeated after a kill
    return photos.select("id", prepare(col("image")).alias("item"))


def _clips_in(path: str) -> Iterator[dict[str, Any]]:
    with tarfile.open(path) as tar:
        for member in tar:
            if file := tar.extractfile(member):
                yield {"id": member.name.split(".")[0], "flac": file.read()}


def _audio(job: Job) -> Any:
    from benchmarks.feeding import audio

    # Daft's own read_webdataset took about as long to list a clip as to prepare it, and once hung.
    read = daft.func(
        _clips_in, return_dtype=DataType.struct({"id": DataType.string(), "flac": DataType.binary()})
    )
    tars = daft.from_pydict({"path": job.files}).into_batches(1)
    clips = tars.select(read(col("path")).alias("clip")).select(col("clip").unnest())
    frames = DataType.tensor(DataType.float32(), audio.SHAPE)
    prepare = daft.func(audio.prepare, return_dtype=frames, use_process=True)
    return clips.into_batches(job.batch_size).select("id", prepare(col("flac")).alias("item"))


def _documents(job: Job) -> Any:
    from benchmarks.feeding import documents

    def chunks(html: str) -> Iterator[dict[str, Any]]:
        yield from ({"chunk": n, "item": text} for n, text in enumerate(documents.prepare(html)))

    chunk = DataType.struct({"chunk": DataType.int64(), "item": DataType.string()})
    prepare = daft.func(chunks, return_dtype=chunk, use_process=True)
    pages = daft.read_json(job.files).into_batches(16)  # as Daft advises ahead of a step that makes more rows
    return pages.select("id", prepare(col("html")).alias("made")).select("id", col("made").unnest())


def main(job: Job, gpus: int = 0) -> None:
    class Label:
        def __init__(self) -> None:
            self.model = models.load(job)

        def _label(self, items: Any) -> list[int]:
            if job.workload == "documents":
                return self.model(items.to_pylist())
            values = items.to_arrow().storage.flatten().to_numpy()  # no copy
            return self.model(values.reshape(len(items), *items.datatype().shape))

        __call__ = daft.method.batch(_label, return_dtype=DataType.int64(), batch_size=job.batch_size)

    label = daft.cls(Label, max_concurrency=1, gpus=gpus)()
    items = {"images": _images, "audio": _audio, "documents": _documents}[job.workload](job)
    # Overwriting clears what a killed command left.
    items.with_column("label", label(col("item"))).exclude("item").write_parquet(
        job.output, write_mode="overwrite"
    )


if __name__ == "__main__":
    main(Job.loads(sys.argv[1]))
