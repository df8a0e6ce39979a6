"""Celery, with late acks, confirms and a classic queue, which is its faster kind."""

import os

from celery import Celery

from benchmarks.workload import compute_and_commit

app = Celery(broker=os.environ["PEER_AMQP_URL"])
app.conf.update(
    task_default_queue=os.environ["PEER_QUEUE"],
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_ignore_result=True,
    worker_enable_remote_control=False,
    broker_transport_options={"confirm_publish": True},
)
if heartbeat := os.environ.get("PEER_HEARTBEAT"):
    app.conf.broker_heartbeat = int(heartbeat)

send = app.task(compute_and_commit).delay
