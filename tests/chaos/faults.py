"""The faults. Each strikes, lasts for its time, and undoes itself; it returns False if it found no victim."""

import random
import signal
import time
from contextlib import suppress
from functools import partial
from itertools import islice

import msgpack
import psutil

from shardfleet.queue import message
from shardfleet.queue.base import MissingQueueError, Outgoing
from shardfleet.queue.opening import open_broker
from shardfleet.spec.backoff import patiently
from shardfleet.spec.shard_spec import ShardSpec
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

CONSUMER = "shardfleet.consumer"
HANDLER = "shardfleet.handler"


def _choose(options, fault):
    return options[fault.pick % len(options)]


def signal_child(module, number, stage, fault):
    def candidates():
        return [process for host in stage.hosts for process in host.running(module)]

    wait_for(lambda: candidates() or stage.progress == 1, f"a process of {module}")
    if not (found := candidates()):
        return False
    victim = _choose(found, fault)
    with suppress(psutil.NoSuchProcess):
        victim.send_signal(number)
        if number == signal.SIGSTOP:
            time.sleep(fault.seconds)
            victim.resume()
    return True


def restart_command(role, number, stage, fault):
    host = _choose(getattr(stage, role), fault)
    host.command.send_signal(number)
    host.command.wait(60)
    time.sleep(fault.seconds / 2)
    host.start()


def freeze_supervisor(stage, fault):
    command = _choose(stage.hosts, fault).command
    command.send_signal(signal.SIGSTOP)
    time.sleep(fault.seconds)
    command.send_signal(signal.SIGCONT)


def _break_for(links, how, seconds):
    for link in links:
        how(link)
    time.sleep(seconds)
    for link in links:
        link.restore()


def break_links(server, how, stage, fault):
    _break_for([getattr(host, server) for host in stage.everyone], how, fault.seconds)


def partition(stage, fault):
    """One host loses both servers and keeps the output folder, so it commits while given up for dead."""
    host = _choose(stage.hosts, fault)
    _break_for([host.amqp, host.redis], Proxy.cut if fault.pick % 3 else Proxy.blackhole, fault.seconds)


def pause_redis(stage, fault):
    stage.redis.pause()
    time.sleep(fault.seconds)
    stage.redis.resume()


def restart_server(server, number, stage, fault):
    getattr(stage, server).stop(number)
    time.sleep(fault.seconds / 4)
    getattr(stage, server).start()


def flush_redis(stage, fault):
    stage.redis.flush()


def roll_redis_back(stage, fault):
    snapshot = stage.redis.snapshot()
    time.sleep(min(fault.seconds, 1))
    stage.redis.roll_back(snapshot)


def delete_queue(stage, fault):
    with open_broker(stage.urls) as broker:
        broker.delete(stage.queues.work if fault.pick % 3 else _choose(list(stage.queues.arguments), fault))


def purge_queue(stage, fault):
    with open_broker(stage.urls) as broker:
        broker.purge(stage.queues.work)


def _send(stage, bodies):
    with open_broker(stage.urls) as broker:
        try:
            list(broker.publish(Outgoing(stage.queues.work, body, urgent=True) for body in bodies))
        except MissingQueueError:
            return False
    return True


def send_duplicates(stage, fault):
    """Of shards that are done, running and waiting."""
    first = max(len(stage.watcher.first_seen) - 10, 0)
    jobs = list(islice(stage.project.records.shards(), first, first + 100))
    return _send(stage, [message.encode(stage.run_id, job) for job in jobs * 2])


def send_malformed(stage, fault):
    job = next(stage.project.records.shards())
    bodies = [
        b"",
        random.Random(fault.pick).randbytes(200),
        msgpack.packb({"v": message.VERSION + 1}),
        message.encode(stage.run_id, job)[:-5],
        message.encode("anotherrun", job),
        message.encode(stage.run_id, ShardSpec("../escaped.txt", job.inputs, {})),
        message.encode(stage.run_id, ShardSpec("stranger.txt", job.inputs, {})),
    ]
    return _send(stage, bodies)


def publish_again(stage, fault):
    patiently(stage.project.publish, 60, lambda error: None)


def hide_output(stage, fault):
    """As an unmounted disk does, with or without a bare mount point in its place."""
    output = stage.project.out
    away = output.rename(output.with_name("unmounted"))
    if fault.pick % 2:
        output.mkdir()
    time.sleep(fault.seconds / 2)
    away.rename(output)  # raises if anything was written to the mount point


def lose_everything(stage, fault):
    stage.project.kill_everything()
    wait_for(lambda: not stage.project.processes(), "the killed processes to go")
    stage.redis.flush()
    stage.delete_queues()
    stage.watcher.look()
    stage.losses.append((time.time(), set(stage.watcher.first_seen)))
    stage.project.publish()
    for host in stage.everyone:
        host.start()


# Kind -> (action, what it needs to itself). Faults that need different things overlap.
FAULTS = {
    "consumer_kill": (partial(signal_child, CONSUMER, signal.SIGKILL), []),
    "consumer_term": (partial(signal_child, CONSUMER, signal.SIGTERM), []),
    "consumer_freeze": (partial(signal_child, CONSUMER, signal.SIGSTOP), []),
    "handler_kill": (partial(signal_child, HANDLER, signal.SIGKILL), []),
    "handler_term": (partial(signal_child, HANDLER, signal.SIGTERM), []),
    "handler_freeze": (partial(signal_child, HANDLER, signal.SIGSTOP), []),
    "supervisor_kill": (partial(restart_command, "hosts", signal.SIGKILL), ["hosts"]),
    "supervisor_term": (partial(restart_command, "hosts", signal.SIGTERM), ["hosts"]),
    "supervisor_freeze": (freeze_supervisor, ["hosts"]),
    "monitor_kill": (partial(restart_command, "monitors", signal.SIGKILL), ["monitor"]),
    "amqp_cut": (partial(break_links, "amqp", Proxy.cut), ["broker"]),
    "amqp_blackhole": (partial(break_links, "amqp", Proxy.blackhole), ["broker"]),
    "redis_cut": (partial(break_links, "redis", Proxy.cut), ["redis"]),
    "redis_blackhole": (partial(break_links, "redis", Proxy.blackhole), ["redis"]),
    "partition": (partition, ["broker", "redis"]),
    "redis_pause": (pause_redis, ["redis"]),
    "redis_restart": (partial(restart_server, "redis", signal.SIGTERM), ["redis"]),
    "redis_crash": (partial(restart_server, "redis", signal.SIGKILL), ["redis"]),
    "redis_flush": (flush_redis, ["redis"]),
    "redis_rollback": (roll_redis_back, ["redis"]),
    "broker_term": (partial(restart_server, "rabbit", signal.SIGTERM), ["broker"]),
    "broker_kill": (partial(restart_server, "rabbit", signal.SIGKILL), ["broker"]),
    "queue_delete": (delete_queue, ["broker"]),
    "queue_purge": (purge_queue, ["broker"]),
    "duplicates": (send_duplicates, ["broker", "output"]),
    "malformed": (send_malformed, ["broker", "output"]),
    "republish": (publish_again, ["output"]),
    "output_vanish": (hide_output, ["output"]),
    "total_loss": (lose_everything, ["broker", "hosts", "monitor", "output", "redis"]),
}
