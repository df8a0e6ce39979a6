"""One schedule's project, processes and links, on a lane's servers."""

import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.queues import Queues
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.services import variables_for
from tests.chaos import handler
from tests.chaos.watcher import Watcher
from tests.support.project import Project
from tests.support.proxy import Proxy


class Host:
    """A command with links of its own to both servers, which can be started again as a container would be."""

    def __init__(self, project, words, amqp, redis, env=None):
        self._env = env or {}
        self.amqp = amqp
        self.redis = redis
        self.command = None
        self.commands = []
        self._project = project
        self._words = words

    def start(self):
        urls = ServerUrls(self.amqp.url, self.redis.url)
        self.command = self._project.start(*self._words, env=variables_for(urls) | self._env)
        self.commands.append(self.command)

    def running(self, module):
        """Its descendants that were started with `python -m module`."""
        found = []
        with suppress(psutil.Error):
            for process in psutil.Process(self.command.pid).children(recursive=True):
                with suppress(psutil.Error):
                    found += [process] * (module in process.cmdline())
        return found


def links_to(urls, stack):
    """One to the queue and one to the ledger. They are the same link when the queue is in Redis."""
    links = {url: stack.enter_context(Proxy(url)) for url in {urls.amqp, urls.redis}}
    return links[urls.amqp], links[urls.redis]


class Stage(ExitStack):
    def __init__(self, schedule, folder, rabbit, redis):
        super().__init__()
        self.schedule = schedule
        self.rabbit = rabbit
        self.redis = redis
        self.urls = ServerUrls(rabbit.url, redis.url)
        self.project = Project(folder, self.urls)
        self.shards = self.project.inputs(schedule.shards)
        self.raise_once = [self.shards[number] for number in schedule.raise_once]
        self.raise_always = [self.shards[number] for number in schedule.raise_always]
        self.injected = Counter()
        self.log = []
        self.losses = []  # (when both servers were lost, the outputs that existed then)
        self.errors = []
        self.locks = {name: threading.RLock() for name in ("broker", "redis", "hosts", "monitor", "output")}
        if self.urls.queue_in_redis:
            self.locks["broker"] = self.locks["redis"]

    def begin(self):
        project, schedule = self.project, self.schedule
        self._configure()
        self.run_id = project.publish().run_id
        self.queues = Queues(self.run_id)
        self.ledger = RunLedger(self.enter_context(Ledger(self.urls)), self.run_id)
        self.watcher = self.enter_context(Watcher(project.out, self.ledger, schedule.shards))
        self.hosts = [self._host("consume", "run.toml") for _ in range(schedule.hosts)]
        self.monitors = [self._host("monitor", "--port", 0)] if schedule.monitor else []
        self.everyone = self.hosts + self.monitors
        self.callback(project.kill_everything)
        for host in self.everyone:
            host.start()

    def _configure(self):
        project, schedule = self.project, self.schedule
        long = {self.shards[len(self.shards) // 3]: schedule.long_seconds} if schedule.long_seconds else {}
        project.env["SHARDFLEET_SCRATCH"] = str(project.folder / "scratch")
        project.env["SHARDFLEET_HOME"] = str(project.folder / "home")
        project.write("h.py", Path(handler.__file__).read_text())
        project.configure(
            handler="h.py:handle_async" if schedule.as_tasks else "h.py:handle",
            concurrency=schedule.concurrency,
            writes="folder" if schedule.folders else "file",
            suffix=".txt",
            consumers=2 // schedule.hosts,
            requires={"gpus": 0},
            stale_after=schedule.stale_after,
            grace=1,
            retry_delay=0.1,
            max_attempts=schedule.max_attempts,
            backups=schedule.backups,
            params={
                "folder": str(project.folder),
                "seconds": schedule.shard_seconds,
                "long_seconds": long,
                "raise_once": self.raise_once,
                "raise_always": self.raise_always,
            },
        )

    def _host(self, *words):
        return Host(self.project, words, *links_to(self.urls, self))

    @property
    def progress(self):
        """The share that exists of the outputs that can be made."""
        return len(self.watcher.first_seen) / (len(self.shards) - len(self.raise_always))

    def delete_queues(self):
        with open_broker(self.urls) as broker:
            for name in self.queues.arguments:
                broker.delete(name)
