"""The job in shardfleet, with its defaults."""

import sys
from typing import Any

import shardfleet
from benchmarks.steps.job import StandIn, StepsJob


class Score:
    def __init__(self, folder: str, step: int) -> None:
        self.model = StandIn(folder, step)

    def __call__(self, row: dict[str, Any]) -> dict[str, int]:
        return {"score": self.model.score(row["id"])}


def main(job: StepsJob) -> None:
    steps = {
        step.name: {
            "handler": f"{__file__}:Score",
            "tuning": {"folder": job.folder, "step": number},
            "requires": {"gpus": 0 if step.on_the_cores else 1},
        }
        for number, step in enumerate(job.steps)
    }
    run = shardfleet.Run(input="in/*.parquet", output="out", each="row", steps=steps, base_dir=job.folder)
    sys.exit(shardfleet.execute(run).exit_status)


if __name__ == "__main__":
    main(StepsJob.load(sys.argv[1]))
