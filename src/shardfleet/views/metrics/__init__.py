"""Prometheus metrics.

catalog    the name, labels and help text of every metric
exporter   turns a reading into Prometheus's text format
reader     reads Redis and RabbitMQ within a scrape's time limit
server     serves /metrics and /healthz
shared     serves the metrics of a shared run
"""
