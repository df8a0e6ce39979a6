# Written by `make monitoring`; edit monitoring/alerts.py or generate.py instead.
groups:
- name: shardfleet
  rules:
  - alert: ConsumerStale
    expr: count by (run, run_id, consumer, host) (shardfleet_consumer_heartbeat_age_seconds > 2 * shardfleet_consumer_stale_after_seconds
      unless on () min_over_time(shardfleet_dependency_up{dependency="redis"}[1m]) == 0)
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.consumer }} of {{ $labels.run }} has been silent for twice its allowance, and has not
        been replaced.'
      runbook_url: docs/guides/troubleshooting.md#a-consumer-is-stale
  - alert: RestartLoop
    expr: count by (run, run_id) (increase(shardfleet_consumer_restarts_total[15m]) >= on (instance, run_id) clamp_min(sum
      by (instance, run_id) (shardfleet_consumers) / 10, 3) and on (run_id) shardfleet_run_state{state=~"running|paused|partial"})
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Consumers of {{ $labels.run }} keep being replaced.
      runbook_url: docs/guides/troubleshooting.md#consumers-keep-restarting
  - alert: NoConsumers
    expr: count by (run, run_id) ((shardfleet_shards{state="queued"} > 0 and on (run_id) shardfleet_run_state{state="running"})
      unless on (run_id) (shardfleet_consumers{state!~"stale|quarantined|down"} > 0) unless on (run_id) (shardfleet_step_served
      == 1 unless on (run_id) shardfleet_pool_run_waiting) unless on (run_id) shardfleet_pool_run_waiting{reason=~"preparing|in_line|handover"}
      unless on (run_id) ( shardfleet_fleet_machines{state="booting"} > 0 and on (run_id) time() - shardfleet_fleet_report_timestamp_seconds
      < 300 ))
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.run }} has queued shards and no consumer that can take them.'
      runbook_url: docs/guides/troubleshooting.md#there-is-work-but-no-consumers
  - alert: RunStarves
    expr: count by (run, run_id, pool) (shardfleet_pool_run_waiting{reason=~"preparing|in_line|handover"})
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.run }} has waited 15 minutes for a card of the pool {{ $labels.pool }}.'
      runbook_url: docs/guides/troubleshooting.md#a-run-starves-in-its-pool
  - alert: RunStalled
    expr: count by (run, run_id) (changes(shardfleet_shards{state="done"}[5m]) == 0 and on (run_id) shardfleet_run_state{state="running"}
      and on (run_id) (shardfleet_consumers{state!~"stale|quarantined|down"} > 0) unless on (run_id) (shardfleet_step_info
      and on (run_id) sum by (run_id) (shardfleet_shards{state=~"queued|running"}) == 0) unless on (run_id) changes(shardfleet_consumer_shard_progress_ratio[5m])
      > 0 unless on (run_id) (shardfleet_consumer_shard_seconds < on (instance, run_id) group_left () 5 * shardfleet_median_shard_seconds)
      unless on (run_id) ( shardfleet_consumer_shard_seconds < 7200 unless on (run_id) shardfleet_median_shard_seconds
      ))
    for: 10m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.run }} has consumers, yet nothing has been committed or has advanced for 15 minutes.'
      runbook_url: docs/guides/troubleshooting.md#the-run-has-stalled
  - alert: SlowShard
    expr: count by (run, run_id, consumer, host) ((shardfleet_consumer_shard_seconds > 120) > on (instance, run_id)
      group_left () 5 * shardfleet_median_shard_seconds)
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.consumer }} has been on one shard of {{ $labels.run }} for over five times the median.'
      runbook_url: docs/guides/troubleshooting.md#one-shard-takes-far-longer-than-the-rest
  - alert: ShardsFailed
    expr: count by (run, run_id) ((shardfleet_shards{state="failed"} > 0 or shardfleet_run_state{state="blocked"})
      unless on (run_id) (shardfleet_run_state{state=~"failed|cancelled|blocked"} and on (run_id) last_over_time(shardfleet_run_state{state=~"failed|cancelled|blocked"}[30m]
      offset 1h)))
    for: 0s
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.run }} has failed shards, or is blocked. `shardfleet status` shows why.'
      runbook_url: docs/guides/troubleshooting.md#shards-have-failed
  - alert: ConsumerQuarantined
    expr: count by (run, run_id, consumer, host) (shardfleet_consumer_state{state="quarantined"})
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.consumer }} failed shards of {{ $labels.run }} that others completed, and takes no more.'
      runbook_url: docs/guides/troubleshooting.md#a-consumer-is-quarantined
  - alert: GpuHot
    expr: count by (gpu, host) (shardfleet_gpu_temperature_celsius > 85)
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.gpu }} on {{ $labels.host }} is above 85 C.'
      runbook_url: docs/guides/troubleshooting.md#a-gpu-is-hot
  - alert: GpuLost
    expr: count by (gpu, host) (shardfleet_gpu_up == 0)
    for: 30s
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.gpu }} on {{ $labels.host }} no longer answers.'
      runbook_url: docs/guides/troubleshooting.md#a-gpu-is-lost
  - alert: GpuIdle
    expr: count by (gpu, host) (shardfleet_gpu_utilization_ratio < 0.05 and on (gpu) (shardfleet_gpu_consumers and
      on (run_id) (shardfleet_shards{state="queued"} > 0 and on (run_id) shardfleet_run_state{state="running"})))
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.gpu }} on {{ $labels.host }} is under 5% busy while shards wait.'
      runbook_url: docs/guides/troubleshooting.md#a-gpu-is-idle
  - alert: DiskLow
    expr: count by (run, run_id, host) (shardfleet_consumer_disk_free_bytes < 2 * 1024^3 or ( shardfleet_consumer_disk_free_bytes
      and predict_linear(shardfleet_consumer_disk_free_bytes[15m], 1800) < 0 ))
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: The disk on {{ $labels.host }} that {{ $labels.run }} writes to has under 2 GiB free, or will fill
        in half an hour.
      runbook_url: docs/guides/troubleshooting.md#the-disk-is-nearly-full
  - alert: ServerDown
    expr: count by (dependency) (shardfleet_dependency_up == 0)
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: The monitor cannot reach {{ $labels.dependency }}.
      runbook_url: docs/guides/troubleshooting.md#a-server-is-down
  - alert: MonitorAbsent
    expr: count by () (absent(shardfleet_monitor_healthy == 1))
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: No working monitor is being scraped, so no other alert can fire.
      runbook_url: docs/guides/troubleshooting.md#the-monitor-is-absent
  - alert: SpendNearCap
    expr: count by (run, run_id) (shardfleet_spend_dollars > 0.8 * shardfleet_spend_limit_dollars and on (run_id)
      shardfleet_run_state{state=~"running|paused|partial"})
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.run }} has spent over 80% of its max_spend.'
      runbook_url: docs/guides/troubleshooting.md#spend-is-near-the-cap
