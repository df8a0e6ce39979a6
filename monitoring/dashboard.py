"""The source of the Grafana dashboard. `make monitoring` writes its JSON."""

import re
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model

from shardfleet.spec.status import UNFIT_STATES, ConsumerState

DATASOURCE_UID = "shardfleet-prometheus"
_SOURCE = kinds.DataSourceRef(type_val="prometheus", uid=DATASOURCE_UID)
_CHOSEN = 'run_id=~"$run"'
_ON_CHOSEN_CARDS = "and on (gpu) shardfleet_gpu_consumers{RUN}"
_RUN, _CARD = "{{run}}", "{{host}} {{gpu}}"
_STEP = "{{pipeline}}: {{step}}"
_IN_A_POOL = "* on (run_id) group_left (owner) group by (run_id, owner) (shardfleet_pool_run_priority{RUN})"
_UNWELL = "|".join([ConsumerState.STALE, *UNFIT_STATES])
_Panel = TypeVar("_Panel", stat.Panel, timeseries.Panel)


def _panel(panel: _Panel, title: str, unit: str, queries: dict[str, str], *, instant: bool) -> _Panel:
    """`queries` go by legend. In them, the matcher RUN stands for the chosen runs."""
    panel.title(title).unit(unit).datasource(_SOURCE)
    for letter, (legend, text) in zip("ABCD", queries.items(), strict=False):
        query = prometheus.Dataquery().expr(re.sub(r"\bRUN\b", _CHOSEN, text)).legend_format(legend)
        panel.with_target((query.instant() if instant else query.range()).ref_id(letter).datasource(_SOURCE))
    return panel


def _number(title: str, unit: str, query: str, legend: str = _RUN, alarm: float | None = None) -> stat.Panel:
    steps = [model.Threshold(None, "text"), *([model.Threshold(alarm, "red")] if alarm is not None else [])]
    return (
        _panel(stat.Panel(), title, unit, {legend: query}, instant=True)
        .span(6)
        .height(4)
        .no_value("unknown")
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(kinds.BigValueTextMode.VALUE_AND_NAME)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def _graph(title: str, unit: str, queries: dict[str, str], span: int = 8) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    panel = _panel(timeseries.Panel(), title, unit, queries, instant=False)
    return panel.span(span).height(8).min(0).legend(legend.placement(kinds.LegendPlacement.BOTTOM))


def _per_run(series: str) -> str:
    return f"sum by (run, run_id) ({series})"


def _by_step(series: str) -> str:
    """A series for each run becomes one for each step."""
    steps = "max by (run_id, pipeline, step) (shardfleet_step_info{RUN})"
    return f"({series}) * on (run_id) group_left (pipeline, step) {steps}"


def _rate(counter: str) -> str:
    return f"rate(shardfleet_{counter}{{RUN}}[$__rate_interval])"


def _quantile(share: float) -> str:
    buckets = "rate(shardfleet_shard_duration_seconds_bucket{RUN}[15m])"
    return f"histogram_quantile({share}, sum by (le, run, run_id) ({buckets}))"


def _cards(title: str, unit: str, reading: str) -> timeseries.Panel:
    return _graph(title, unit, {_CARD: f"({reading}) {_ON_CHOSEN_CARDS}"}, span=6)


def _rows() -> dict[str, list[stat.Panel | timeseries.Panel]]:
    done = _per_run('shardfleet_shards{RUN, state="done"}')
    total = _per_run("shardfleet_shards{RUN}")
    return {
        "Is it done?": [
            _number("State", "none", "shardfleet_run_state{RUN}", "{{run}}: {{state}}")
            .text_mode(kinds.BigValueTextMode.NAME),
            _number("Done", "percentunit", f"{done} / {total}"),
            _number("Time left", "s", "shardfleet_eta_seconds{RUN}"),
            _number("Totals", "short", "shardfleet_counted_total{RUN}", "{{run}} {{name}}"),
            _graph("Shards", "short", {"{{state}}": "sum by (state) (shardfleet_shards{RUN})"}),
            _graph("Shards a minute", "short", {_RUN: "60 * shardfleet_shards_per_second{RUN}"}),
            _graph("Counts a second", "short", {"{{run}} {{name}}": "shardfleet_counted_per_second{RUN}"}),
        ],
        "Which step is slow?": [
            _number("Bottleneck", "none", "shardfleet_step_bottleneck{RUN} == 1", "{{pipeline}}: {{step}}")
            .text_mode(kinds.BigValueTextMode.NAME).height(8),
            _graph("Done, by step", "percentunit", {_STEP: _by_step(f"{done} / {total}")}, 6),
            _graph("Shards queued, by step", "short", {
                _STEP: _by_step(_per_run('shardfleet_shards{RUN, state="queued"}')),
            }, 6),
            _graph("Consumers, by step", "short", {_STEP: _by_step(_per_run("shardfleet_consumers{RUN}"))}, 6),
        ],
        "Who has the pool?": [
            _graph("Consumers of the pool", "short", {
                "{{pool}} has room for": "shardfleet_pool_consumers",
                "{{pool}} wants": "shardfleet_pool_consumers_wanted",
            }),
            _graph("Consumers, by run", "short", {
                "{{run}} ({{owner}})": f"{_per_run('shardfleet_consumers{RUN}')} {_IN_A_POOL}",
            }),
            _number("Priorities", "short", "shardfleet_pool_run_priority{RUN}", "{{run}} ({{owner}})")
            .span(4).height(8),
            _number("Waiting", "none", "shardfleet_pool_run_waiting{RUN}", "{{run}}: {{reason}}")
            .text_mode(kinds.BigValueTextMode.NAME).no_value("nobody").span(4).height(8),
        ],
        "Is it healthy?": [
            _number("Servers down", "none", "1 - shardfleet_dependency_up", "{{dependency}}", alarm=1),
            _number("Failed shards", "short", 'shardfleet_shards{RUN, state="failed"}', alarm=1),
            _number(
                "Stale, quarantined or down", "short",
                _per_run(f'shardfleet_consumers{{RUN, state=~"{_UNWELL}"}}'), alarm=1,
            ),
            _number("Least free disk", "bytes", "min by (run, run_id) (shardfleet_consumer_disk_free_bytes{RUN})"),
            _graph("Consumers", "short", {"{{state}}": "sum by (state) (shardfleet_consumers{RUN})"}, 6),
            _graph("Oldest heartbeat", "s", {
                _RUN: "max by (run, run_id) (shardfleet_consumer_heartbeat_age_seconds{RUN})",
            }, 6),
            _graph("Setbacks so far", "short", {
                "retries: {{cause}}": "sum by (cause) (shardfleet_retries_total{RUN})",
                "restarts": "sum(shardfleet_consumer_restarts_total{RUN})",
                "dead letters": "sum(shardfleet_dead_letters_total{RUN})",
                "backups": "sum(shardfleet_backups_total{RUN})",
            }, 6),
            _graph("Messages waiting", "short", {"{{queue}}": "sum by (queue) (shardfleet_queue_messages{RUN})"}, 6),
        ],
        "What is slow?": [
            _graph("Handler busy", "percentunit", {_RUN: "shardfleet_busy_ratio{RUN}"}, 12),
            _graph("Consumers in the call, or waiting for", "short", {
                "{{activity}}": f"sum by (activity) ({_rate('slot_seconds_total')})",
            }, 12),
            _graph("Consumers in each phase", "short", {
                "{{phase}}": f"sum by (phase) ({_rate('phase_seconds_total')})",
            }),
            _graph("Time per shard", "s", {
                "{{run}} median": "shardfleet_median_shard_seconds{RUN}",
                "{{run}} 95th percentile": _quantile(0.95),
            }),
            _graph("Longest-running shards", "s", {
                "{{consumer}}": "topk(5, shardfleet_consumer_shard_seconds{RUN})",
            }),
            _cards("GPU utilisation", "percentunit", "shardfleet_gpu_utilization_ratio"),
            _cards("GPU memory", "percentunit", "shardfleet_gpu_memory_used_bytes / shardfleet_gpu_memory_total_bytes"),
            _cards("GPU temperature", "celsius", "shardfleet_gpu_temperature_celsius"),
            _cards("GPU power", "watt", "shardfleet_gpu_power_watts"),
        ],
        "What does it cost?": [
            _number("Spent", "currencyUSD", "shardfleet_spend_dollars{RUN}"),
            _number(
                "Share of the cap", "percentunit",
                "shardfleet_spend_dollars{RUN} / shardfleet_spend_limit_dollars{RUN}", alarm=0.8,
            ),
            _number("Per hour", "currencyUSD", "3600 * shardfleet_spend_dollars_per_second{RUN}"),
            _number("Per shard", "currencyUSD", f"{_per_run('shardfleet_spend_dollars{RUN}')} / ({done} > 0)"),
            _graph("Spend", "currencyUSD", {
                "{{run}} spent": "shardfleet_spend_dollars{RUN}",
                "{{run}} forecast": "shardfleet_spend_forecast_dollars{RUN}",
                "{{run}} cap": "shardfleet_spend_limit_dollars{RUN}",
            }, 12),
            _graph("Machines", "short", {"{{state}}": "sum by (state) (shardfleet_fleet_machines{RUN})"}, 12),
        ],
    }  # fmt: skip


def build() -> model.Dashboard:
    runs = (
        dashboard.QueryVariable("run")
        .label("Run")
        .datasource(_SOURCE)
        # People pick by name, but only the id enters a query: a name may hold any text.
        .query("query_result(count by (run, run_id) (last_over_time(shardfleet_run_state[$__range])))")
        .regex(r'/\brun="(?<text>[^"]+)|\brun_id="(?<value>\w+)/g')
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(selected=True, text="All", value="$__all"))
    )
    board = dashboard.Dashboard("shardfleet").uid("shardfleet").refresh("10s").time("now-1h", "now")
    board.readonly().with_variable(runs)
    ids = iter(range(1, 1000))
    for title, panels in _rows().items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board.build()
