"""A Compose stack as its .env describes it: accounts, ports, and the URLs that follow."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import Self

from shardfleet.host.ports import LOOPBACK
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.addresses import in_url
from shardfleet.servers.compose import env_file
from shardfleet.servers.config import CA_FILE, CONSUMER, OWNER, Passwords
from shardfleet.spec.errors import UsageError

GENERATED = ".compose"
PUBLIC_HOST = "SHARDFLEET_PUBLIC_HOST"
POOL = "SHARDFLEET_POOL"
SECRET = "SHARDFLEET_SECRET"
PASSWORDS = (
    "RABBITMQ_PASSWORD", "RABBITMQ_CONSUMER_PASSWORD", "REDIS_PASSWORD", "REDIS_CONSUMER_PASSWORD",
    "GRAFANA_PASSWORD",
)  # fmt: skip
USUAL_PORTS = {
    "RABBITMQ_PORT": 5672, "RABBITMQ_TLS_PORT": 5671, "REDIS_PORT": 6379, "REDIS_TLS_PORT": 6380,
    "MONITOR_PORT": 9410, "PROMETHEUS_PORT": 9090, "GRAFANA_PORT": 3000,
}  # fmt: skip
_CONFIGURE = "Run `shardfleet services configure`, or `make up` in a checkout, to write it."


@dataclass(frozen=True)
class Stack:
    folder: Path
    values: dict[str, str] = field(repr=False)

    @classmethod
    def find(cls, start: Path) -> Self:
        """Load the stack in the nearest folder, from `start` upwards, that holds shardfleet's compose.yaml."""
        for folder in (start, *start.parents):
            if (folder / "compose.yaml").is_file() and (folder / "broker_setup").is_dir():
                return cls(folder, env_file.parse(env_file.read_text(folder)))
        raise UsageError(
            f"shardfleet's compose.yaml is not in {start} or above it.",
            "Write the stack beside your handler with `shardfleet init compose`.",
        )

    def _value(self, name: str) -> str:
        if name not in self.values:
            raise UsageError(f"{self.folder / env_file.ENV_FILE} has no {name}.", _CONFIGURE)
        return self.values[name]

    def password(self, name: str) -> str:
        password = self._value(name)
        # Compose puts it into URLs as it stands.
        if not re.fullmatch(r"[A-Za-z0-9_.~-]{16,}", password):
            raise UsageError(
                f"{name} in .env must be 16 or more letters, digits or any of _ . ~ -",
                "Correct it, or delete the line to have one generated.",
            )
        return password

    def port(self, name: str) -> int:
        port = self._value(name)
        if not re.fullmatch(r"[1-9][0-9]{0,4}", port) or int(port) > 65535:
            raise UsageError(
                f"{name} in .env is not a port.", "Give a number up to 65535, or delete the line."
            )
        return int(port)

    @property
    def rabbit(self) -> Passwords:
        return Passwords(self.password("RABBITMQ_PASSWORD"), self.password("RABBITMQ_CONSUMER_PASSWORD"))

    @property
    def redis(self) -> Passwords:
        return Passwords(self.password("REDIS_PASSWORD"), self.password("REDIS_CONSUMER_PASSWORD"))

    @property
    def public_host(self) -> str | None:
        return self.values.get(PUBLIC_HOST)

    @property
    def authority(self) -> Path:
        """The CA's folder, which no server is given."""
        return self.folder / GENERATED / "authority"

    def owner_urls(self) -> ServerUrls:
        return ServerUrls(
            f"amqp://{OWNER}:{self.rabbit.owner}@{LOOPBACK}:{self.port('RABBITMQ_PORT')}/%2F",
            f"redis://default:{self.redis.owner}@{LOOPBACK}:{self.port('REDIS_PORT')}/0",
        )

    def consumer_urls(self) -> ServerUrls:
        if self.public_host is None or not (self.authority / CA_FILE).is_file():
            raise UsageError(
                "The stack's servers listen on loopback only.",
                'Open them with `make up ARGS="--public HOST"`.',
            )
        host = in_url(self.public_host)
        return ServerUrls(
            f"amqps://{CONSUMER}:{self.rabbit.consumer}@{host}:{self.port('RABBITMQ_TLS_PORT')}/%2F",
            f"rediss://{CONSUMER}:{self.redis.consumer}@{host}:{self.port('REDIS_TLS_PORT')}/0",
            (self.authority / CA_FILE).read_text(),
        )
