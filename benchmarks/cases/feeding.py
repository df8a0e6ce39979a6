"""How well each system keeps one model fed, beside Daft, Ray Data and a bare loop."""

import time
from importlib import import_module
from itertools import islice
from statistics import median

from benchmarks.bench import Bench
from benchmarks.feeding import with_loop
from benchmarks.feeding.trial import Plan, Trials, compare, is_below
from benchmarks.results import Result, Row

RESNET = "timm/resnet18.a1_in1k"
# Rows, the batch size, and what is done to them.
_WORKLOADS = {
    "images": (4096, 32, "JPEGs in Parquet are decoded, resized and normalised"),
    "audio": (1024, 32, "FLAC clips in tars are decoded, resampled and turned into log-mel frames"),
    "documents": (2048, 128, "web pages in JSON Lines are cleaned and cut into chunks, in pure Python"),
}
_COMMON = (
    "Each system has one copy of the model, starts cold and writes Parquet. PSS is sampled every second."
)


def stand_in(bench: Bench, workload: str, kills: tuple[float, ...] = ()) -> Plan:
    rows, batch_size, _ = _WORKLOADS[workload]
    part = bench.scaled(1, 16)
    return Plan(workload, rows // part, batch_size, bench.scaled(10, 1), 56 / part, kills=kills)


def measure(workload: str, bench: Bench) -> Result:
    plan = stand_in(bench, workload)
    trials = compare(bench, plan, ("shardfleet", "daft", "ray", "loop"))
    busy = trials.figures(lambda trial: trial.busy)
    met = median(busy["shardfleet"]) >= 99.5 if "shardfleet" in busy else None
    return Result(
        f"{plan.rows:,} {_WORKLOADS[workload][2]}, for batches of {plan.batch_size}. The card is a stand-in: it "
        f"loads in {plan.load_seconds:g} s and works for {plan.work_seconds:g} s, holding the GIL for a twentieth "
        "of each call and sleeping for the rest. Busy is that work over the time from its first batch to its "
        f"last, so a wait for the GIL counts as idle. {_COMMON}",
        [
            Row("Card busy, %", busy, "at least 99.5", met),
            *_costs(trials),
            *_beside_the_loop(trials),
            Row("Cores that preparing takes at the card's pace", {"alone": [_cores_to_prepare(bench, plan)]}),
        ],
    )


def measure_resnet(bench: Bench) -> Result:
    from huggingface_hub import hf_hub_download

    hf_hub_download(RESNET, "model.safetensors")  # the sandbox has no network
    plan = Plan("images", bench.scaled(1024, 64), 32, model=RESNET.removeprefix("timm/"))
    trials = compare(bench, plan, ("shardfleet", "daft", "ray"))
    return Result(
        f"{plan.rows:,} JPEGs in Parquet through the real {RESNET} on the CPU, whose cores it shares with "
        f"decoding. Busy is the time inside its calls, from the first to the last. {_COMMON}",
        [Row("Model busy, %", trials.figures(lambda trial: trial.busy)), *_costs(trials)],
    )


def _costs(trials: Trials) -> list[Row]:
    seconds = trials.figures(lambda trial: trial.seconds)
    memory = trials.figures(lambda trial: trial.megabytes)
    return [
        Row("Whole command, s", seconds, "below Daft's", is_below(seconds, "Daft")),
        Row("First batch after, s", trials.figures(lambda trial: trial.first_batch)),
        Row("Peak PSS of all processes, MB", memory, "below Daft's", is_below(memory, "Daft")),
        Row("Processor time taken by the host, %", trials.figures(lambda trial: trial.stolen)),
    ]


def _beside_the_loop(trials: Trials) -> list[Row]:
    seconds = trials.figures(lambda trial: trial.seconds)
    if not {"shardfleet", "bare loop"} <= seconds.keys():
        return []
    ratios = [ours / loop for ours, loop in zip(seconds["shardfleet"], seconds["bare loop"], strict=True)]
    return [Row("Time over the bare loop's", {"shardfleet": ratios}, "at most 1.02", median(ratios) <= 1.02)]


def _cores_to_prepare(bench: Bench, plan: Plan) -> float:
    """It depends on the machine, and on what else runs there."""
    prepare = import_module(f"benchmarks.feeding.{plan.workload}").prepare
    values = [value for _, value in islice(with_loop.read(plan.job(plan.inputs(bench), bench.folder)), 128)]
    started = time.thread_time()
    for value in values:
        prepare(value)
    return (time.thread_time() - started) / len(values) * plan.rows / plan.work_seconds
