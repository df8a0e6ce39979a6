"""Real servers on loopback, to use and to break. Each is a context manager that starts and kills it."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import redis
from typing_extensions import Self

from shardfleet.host.ports import LOOPBACK, free_port
from shardfleet.servers import probes
from shardfleet.servers.config import OWNER, Passwords, PlainListener, new_password
from shardfleet.servers.local import commands
from shardfleet.servers.local.installer import ensure_installed, ensure_servers_installed
from shardfleet.servers.local.process import ServerCommand, ServerProcess, log_tail
from tests.support.waiting import wait_for

_ports_given: set[int] = set()


def _new_port() -> int:
    port = free_port(avoid=_ports_given)
    _ports_given.add(port)
    return port


def _say(line: str) -> None:
    print(line, file=sys.stderr)


class _Server:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = _new_port()
        self.process: ServerProcess | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_running(self) -> bool:
        return self.process is not None and self.process.is_running()

    def answers(self) -> bool:
        raise NotImplementedError

    def start(self, wait: bool = True) -> None:
        """Start on the same port and data as before. Does nothing to a server that runs."""
        if not self.is_running():
            self.process = ServerProcess.start(self._prepare())
        if wait:
            wait_for(lambda: self.answers() or not self.is_running(), f"{type(self).__name__} to start")
            assert self.is_running(), log_tail(self.folder / commands.LOG, 60)

    def stop(self, signal: int = signal.SIGTERM) -> None:
        if self.process:
            self.process.stop(signal)

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def restart(self, signal: int = signal.SIGTERM) -> None:
        self.stop(signal)
        self.start()

    def pause(self) -> None:
        assert self.process
        self.process.send(signal.SIGSTOP)

    def resume(self) -> None:
        if self.process:
            self.process.send(signal.SIGCONT)

    def wipe(self) -> None:
        """Kill the server and delete its data. `start` brings it back empty."""
        self.kill()
        shutil.rmtree(self.folder / commands.DATA, ignore_errors=True)

    def close(self) -> None:
        self.kill()

    def _prepare(self) -> ServerCommand:
        raise NotImplementedError


class _Epmd(_Server):
    def answers(self) -> bool:
        return probes.epmd_answers(self.port)

    def _prepare(self) -> ServerCommand:
        return commands.prepare_epmd(ensure_servers_installed(_say), self.folder, self.port)


class RabbitNode(_Server):
    """One RabbitMQ. `config` is added to rabbitmq.conf and `erlang_args` to its command line.

    For an ack timeout of a second:
    `config="consumer_timeout = 1000", erlang_args=["-rabbit", "channel_tick_interval", "200"]`.
    """

    def __init__(
        self,
        folder: Path,
        config: str = "",
        erlang_args: Sequence[str] = (),
        peer: "RabbitNode | None" = None,
    ) -> None:
        super().__init__(folder)
        self.name = f"rabbit{self.port}@localhost"
        self._prefix = ensure_servers_installed(_say)
        self._epmd: _Epmd = peer._epmd if peer else _Epmd(folder / "epmd")
        self._has_alarm = False
        self.spec: commands.RabbitSpec = commands.RabbitSpec(
            folder=folder,
            port=self.port,
            node_port=_new_port(),
            epmd_port=self._epmd.port,
            passwords=peer.spec.passwords if peer else Passwords(),
            cookie=peer.spec.cookie if peer else new_password(),
            node=self.name,
            extra_config=config,
            erlang_args=tuple(erlang_args),
        )
        self.url = f"amqp://{OWNER}:{self.spec.passwords.owner}@{LOOPBACK}:{self.port}/%2F"

    def answers(self) -> bool:
        return probes.rabbit_answers(self.port)

    def configure(self, config: str = "", erlang_args: Sequence[str] = ()) -> None:
        """Have the node running with these settings, restarting it only if they differ."""
        wanted = replace(self.spec, extra_config=config, erlang_args=tuple(erlang_args))
        if wanted != self.spec:
            self.spec = wanted
            self.kill()
        self.start()

    def reset(self) -> None:
        """Undo what a test did to the node. Its queues stay."""
        self.resume()
        self.configure()
        if self._has_alarm:
            self.clear_disk_alarm()

    def ctl(self, *args: str) -> str:
        """What `rabbitmqctl` prints."""
        flags = ["-noinput", "-boot", "start_clean", *commands.ERLANG_ON_LOOPBACK]
        script = self._prefix / "lib/rabbitmq/escript/rabbitmqctl"
        done = subprocess.run(
            [self._prefix / "bin/escript", script, "--quiet", "--node", self.name, *args],
            env=commands.rabbit_env(self._prefix, self.spec) | {"ERL_FLAGS": " ".join(flags)},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def raise_disk_alarm(self) -> None:
        """Publishers are blocked from now on."""
        self._has_alarm = True
        self.ctl("set_disk_free_limit", str(10**18))

    def clear_disk_alarm(self) -> None:
        self.ctl("set_disk_free_limit", "50MB")
        self._has_alarm = False

    def close(self) -> None:
        self.kill()
        self._epmd.kill()

    def _prepare(self) -> ServerCommand:
        self._epmd.start()
        self._has_alarm = False
        return commands.prepare_rabbit(self._prefix, self.spec)


class RabbitCluster:
    """Three nodes, so that a quorum queue outlives any one of them."""

    def __init__(self, folder: Path, config: str = "", erlang_args: Sequence[str] = ()) -> None:
        first = RabbitNode(folder / "node0", config, erlang_args)
        self.nodes = [first, *(RabbitNode(folder / f"node{n}", config, erlang_args, first) for n in (1, 2))]
        self.url = ",".join(node.url for node in self.nodes)
        # They find each other as they boot, which spares a second boot for each that joins.
        peers = [
            f"cluster_formation.classic_config.nodes.{n} = {node.name}"
            for n, node in enumerate(self.nodes, 1)
        ]
        for node in self.nodes:
            lines = [config, "cluster_formation.peer_discovery_backend = classic_config", *peers]
            node.spec = replace(node.spec, extra_config="\n".join(lines))

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        for node in self.nodes:
            node.start(wait=False)
        for node in self.nodes:
            node.start()
        self.nodes[0].ctl("await_online_nodes", str(len(self.nodes)))

    def leader_of(self, queue: str) -> RabbitNode:
        def leader() -> RabbitNode | None:
            running = {node.name: node for node in self.nodes if node.is_running()}
            rows = next(iter(running.values())).ctl("list_queues", "name", "leader", "--formatter", "json")
            return running.get({row["name"]: row.get("leader") for row in json.loads(rows)}.get(queue))

        return wait_for(leader, f"a running leader of {queue}")

    def close(self) -> None:
        for node in self.nodes:
            node.close()


class RedisServer(_Server):
    def __init__(self, folder: Path, arguments: Sequence[str] = ()) -> None:
        super().__init__(folder)
        self._arguments = arguments
        self.passwords = Passwords()
        self.url = f"redis://default:{self.passwords.owner}@{LOOPBACK}:{self.port}/0"

    def answers(self) -> bool:
        return probes.redis_answers(self.port, self.passwords.owner)

    def client(self) -> redis.Redis:
        return redis.Redis.from_url(self.url)

    def flush(self) -> None:
        with self.client() as client:
            client.flushall()

    def snapshot(self) -> bytes:
        with self.client() as client:
            client.save()
        return (self.folder / commands.DATA / "dump.rdb").read_bytes()

    def roll_back(self, snapshot: bytes) -> None:
        """Crash, and come back holding only what `snapshot()` saw."""
        self.wipe()
        (self.folder / commands.DATA).mkdir()
        (self.folder / commands.DATA / "appendonly.aof").write_bytes(snapshot)  # a log may begin as a dump
        self.start()

    def _prepare(self) -> ServerCommand:
        listener = PlainListener(LOOPBACK, self.port)
        usual = commands.prepare_redis(ensure_servers_installed(_say), self.folder, listener, self.passwords)
        return replace(usual, argv=[*usual.argv, *self._arguments])


class Minio(_Server):
    """An S3-compatible store. `env` holds the variables that point boto3 at it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.env = {
            "AWS_ACCESS_KEY_ID": "shardfleet-tests",
            "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex,
            "AWS_ENDPOINT_URL": self.url,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def answers(self) -> bool:
        link = http.client.HTTPConnection(LOOPBACK, self.port, timeout=2)
        try:
            link.request("GET", "/minio/health/cluster")
            return link.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            link.close()

    def client(self):
        import boto3

        return boto3.session.Session().client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            region_name=self.env["AWS_DEFAULT_REGION"],
        )

    def new_bucket(self) -> str:
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"

    def _prepare(self) -> ServerCommand:
        program = ensure_installed("minio", ["minio-server"], _say) / "bin/minio"
        env = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        argv = [str(program), "server", "--address", f"{LOOPBACK}:{self.port}", commands.DATA]
        return ServerCommand(argv, env, self.folder, self.folder / commands.LOG)


class Sftp(_Server):
    """rclone, serving `files`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.files, self.password = folder / "files", uuid.uuid4().hex
        self.files.mkdir()
        self.url = f"sftp://me:{self.password}@{LOOPBACK}:{self.port}"

    def answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def _prepare(self) -> ServerCommand:
        program = ensure_installed("rclone", ["rclone"], _say) / "bin/rclone"
        argv = [str(program), "serve", "sftp", str(self.files), "--addr", f"{LOOPBACK}:{self.port}"]
        argv += ["--user", "me", "--pass", self.password, "--dir-cache-time", "0", "--read-only"]
        return ServerCommand(argv, {"HOME": str(self.folder)}, self.folder, self.folder / commands.LOG)
