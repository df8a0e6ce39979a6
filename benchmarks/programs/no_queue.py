"""The limit with no queue: every thread knows its share of the shards from the start."""

import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

from benchmarks.workload import compute_and_commit


def in_thread(folder: str, numbers: range) -> None:
    for number in numbers:
        compute_and_commit(folder, number, 0)


def in_process(folder: str, threads: int, numbers: range) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(partial(in_thread, folder), [numbers[start::threads] for start in range(threads)]))


def main(folder: str, count: int, processes: int, threads: int) -> None:
    shares = [range(start, count, processes) for start in range(processes)]
    with ProcessPoolExecutor(processes) as pool:
        list(pool.map(partial(in_process, folder, threads), shares))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
