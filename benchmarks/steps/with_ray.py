"""The job in Ray Data: a pool of actors for each step, and a block for each small file."""

import sys
from pathlib import Path
from typing import Any

import ray.data
from ray.data.checkpoint import CheckpointConfig

from benchmarks.steps.job import ROWS_IN_A_FILE, StandIn, StepsJob


class Score:
    def __init__(self, folder: str, step: int) -> None:
        self.model = StandIn(folder, step)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"score": [self.model.score(int(row_id)) for row_id in batch["id"]]}


def main(job: StepsJob) -> None:
    ray.init(num_cpus=8, num_gpus=job.cards, include_dashboard=False)  # with only two, reading would starve
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    if job.checkpoints:
        context.checkpoint_config = CheckpointConfig("id", f"{job.folder}/checkpoints")
    files = sorted(map(str, Path(job.folder).glob("in/*.parquet")))
    rows = ray.data.read_parquet(files, override_num_blocks=len(files))
    rows = rows.repartition(target_num_rows_per_block=ROWS_IN_A_FILE)  # or it would join them into one
    for number, step in enumerate(job.steps):
        size = {"size": job.workers[number]} if job.workers else {"min_size": 1, "max_size": job.cards}
        rows = rows.map_batches(
            Score,
            fn_constructor_args=[job.folder, number],
            batch_size=ROWS_IN_A_FILE,
            num_gpus=0 if step.on_the_cores else 1,
            compute=ray.data.ActorPoolStrategy(**size, max_tasks_in_flight_per_actor=2),
        )
    rows.write_parquet(f"{job.folder}/out")


if __name__ == "__main__":
    main(StepsJob.load(sys.argv[1]))
