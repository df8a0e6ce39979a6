"""The process that holds the model is killed twice, and the job has to be finished."""

from benchmarks.bench import Bench
from benchmarks.cases.feeding import stand_in
from benchmarks.feeding.trial import compare
from benchmarks.results import Result, Row


def measure(bench: Bench) -> Result:
    plan = stand_in(bench, "images", kills=(1 / 3, 2 / 3))
    trials = compare(bench, plan, ("shardfleet", "daft", "daft_on_ray", "ray"))
    correct = trials.figures(lambda trial: trial.correct)
    met = all(correct["shardfleet"]) if "shardfleet" in correct else None
    return Result(
        "The `images` case, but the model's process gets SIGKILL once the card has worked for one third and for "
        f"two thirds of the job's {plan.work_seconds:g} s. A command that fails is given again at once. Repeated "
        "work counts whole calls, and not the two that were cut short. Daft starts afresh each time, since "
        "its default runner takes no checkpoints; on its Ray runner, it recovers by itself.",
        [
            Row("Finished after, s", trials.figures(lambda trial: trial.seconds)),
            Row("Card's work repeated, s", trials.figures(lambda trial: trial.work - plan.work_seconds)),
            Row("Commands needed", trials.figures(lambda trial: trial.commands)),
            Row("Each row once (1 is yes)", trials.figures(lambda trial: int(trial.correct)), "1", met),
        ],
    )
