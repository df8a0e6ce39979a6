"""Measure shardfleet on real servers, beside Daft, Ray Data, Celery, Dramatiq, CocoIndex and others."""

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import results
from benchmarks.bench import ROOT, Bench
from benchmarks.cases import (
    changes,
    columns,
    cpu,
    crowd,
    demo,
    edits,
    feeding,
    kills,
    large,
    padding,
    page,
    pool,
    publishing,
    quota,
    recovery,
    remote,
    rows,
    s3,
    scale,
    scheduling,
    slots,
    small,
    steps,
    takeover,
    throughput,
)
from benchmarks.edits.systems import SYSTEMS
from benchmarks.feeding.trial import NAMES
from tests.support.servers import RabbitNode, RedisServer

ROW_CASES: dict[str, Callable[[Bench], results.Result]] = {
    "images": partial(feeding.measure, "images"),
    "audio": partial(feeding.measure, "audio"),
    "documents": partial(feeding.measure, "documents"),
    "resnet": feeding.measure_resnet,
    "kills": kills.measure,
    "small": small.measure,
    "rows": rows.measure,
    "columns": columns.measure,
    "remote": remote.measure,
    "slots": slots.measure,
    "padding": padding.measure,
}
CASES: dict[str, Callable[[Bench], results.Result]] = {
    **ROW_CASES,
    "steps": steps.measure,
    "steps-slow-loads": steps.measure_slow_loads,
    "steps-kill": steps.measure_kill,
    "quota": quota.measure,
    "pool": pool.measure,
    "edits": edits.measure,
    "changes": changes.measure,
    "s3": s3.measure,
    "large": partial(results.in_rounds, large.measure),
    "straggler": scheduling.measure_straggler,
    "latecomers": scheduling.measure_latecomers,
    "throughput": throughput.measure,
    "cpu": cpu.measure,
    "publishing": publishing.measure,
    "recovery": partial(results.in_rounds, recovery.measure),
    "takeover": partial(results.in_rounds, takeover.measure),
    "scale": partial(results.in_rounds, scale.measure),
    "crowd": partial(results.in_rounds, crowd.measure),
    "page": page.measure,
    "demo": demo.measure,
}
RESULTS = ROOT / "benchmarks/results.json"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--repeats", type=int, metavar="N", help="default: 3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="a smoke test, saved only with --results")
    parser.add_argument(
        "--system",
        action="append",
        choices=list(NAMES | SYSTEMS),
        default=[],
        help="run the model with only this one; may be repeated; saved only with --results",
    )
    parser.add_argument("--results", type=Path, metavar="FILE", help="default: benchmarks/results.json")
    parser.add_argument(
        "--chart",
        nargs="?",
        type=Path,
        const=ROOT / "docs/design/performance.png",
        metavar="PICTURE",
        help="only draw the saved results (default: docs/design/performance.png)",
    )
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"there is no case `{unknown[0]}`; choose from {', '.join(CASES)}")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats should be at least 1")
    return options


def measure(case: str, bench: Bench) -> results.Result | None:
    """None if the case broke, which should not cost the others their turn."""
    started = time.monotonic()
    bench.redis.flush()
    try:
        return CASES[case](bench)
    except Exception:
        traceback.print_exc()
        return None
    finally:
        print(f"{case} took {time.monotonic() - started:.0f}s", file=sys.stderr)


def main() -> int:
    options = parse_options()
    if options.chart:
        from benchmarks.chart import draw

        draw(options.results or RESULTS, options.chart)
        return 0
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
    file = options.results or (None if options.quick or options.system else RESULTS)
    cases, measured = list(dict.fromkeys(options.cases or CASES)), {}
    folder = Path(tempfile.mkdtemp(prefix="shardfleet-bench-")).resolve()
    with RabbitNode(folder / "rabbit") as rabbit, RedisServer(folder / "redis") as redis:
        repeats = options.repeats or (1 if options.quick else 3)
        bench = Bench(folder, rabbit, redis, repeats, options.quick, tuple(options.system))
        setting = results.setting_of(bench) | {"quick": options.quick}
        for case in cases:
            if result := measure(case, bench):
                measured[case] = result
                if file:
                    results.merge(file, case, result, setting)
    print(results.markdown(measured))
    if options.quick:
        print("\nThis was a smoke test at a small scale: its figures and verdicts mean little.")
    if broken := [case for case in cases if case not in measured]:
        print(f"Could not measure {', '.join(broken)}. The logs are in {folder}.", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
