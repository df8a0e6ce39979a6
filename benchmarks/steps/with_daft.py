"""The job in Daft: a class for each step. It takes checkpoints only on its Ray runner."""

import sys
from typing import Any

import daft
from daft import DataType, col

from benchmarks.steps.job import StandIn, StepsJob


def _scorer(job: StepsJob, number: int) -> Any:
    class Score:
        def __init__(self) -> None:
            self.model = StandIn(job.folder, number)

        def _score(self, ids: Any) -> list[int]:
            return [self.model.score(row_id - number) + number for row_id in ids.to_pylist()]

        __call__ = daft.method.batch(_score, return_dtype=DataType.int64(), batch_size=1)

    # Its default runner cannot be told of cards that are not there, so the workers alone stand for them.
    gpus = int(job.checkpoints and not job.steps[number].on_the_cores)
    return daft.cls(Score, max_concurrency=job.workers[number], use_process=True, gpus=gpus)()


def main(job: StepsJob) -> None:
    checkpoint = None
    if job.checkpoints:
        import ray

        ray.init(num_cpus=8, num_gpus=job.cards, include_dashboard=False)
        daft.set_runner_ray()
        store = daft.CheckpointStore(f"file://{job.folder}/checkpoints")
        checkpoint = daft.CheckpointConfig(store, on="id", settings=daft.KeyFilteringSettings(num_workers=1))
        daft.set_execution_config(enable_scan_task_split_and_merge=False)  # a task is what gets a checkpoint
    else:
        daft.set_runner_native(num_threads=16)  # each worker takes one while it waits
    rows = daft.read_parquet(f"{job.folder}/in/*.parquet", checkpoint=checkpoint).with_column(
        "score", col("id")
    )
    for number in range(len(job.steps)):
        rows = rows.with_column("score", _scorer(job, number)(col("score")))
    rows.write_parquet(f"{job.folder}/out")


if __name__ == "__main__":
    main(StepsJob.load(sys.argv[1]))
