"""The same Daft job on its Ray runner, which replaces a killed model's process and repeats its task."""

import sys

import daft
import ray

from benchmarks.feeding.job import Job
from benchmarks.feeding.with_daft import main

if __name__ == "__main__":
    ray.init(num_gpus=1, include_dashboard=False)  # a GPU in Ray's books, so that the model reserves no core
    daft.set_runner_ray()
    main(Job.loads(sys.argv[1]), gpus=1)
