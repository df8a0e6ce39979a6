"""What one host's local servers keep between commands, and the URLs that follow from it."""

import json
import ssl
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

from typing_extensions import Self

from shardfleet.host.ports import LOOPBACK, free_port, is_free
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers import probes
from shardfleet.servers.addresses import in_url, local_address
from shardfleet.servers.config import CONSUMER, OWNER, Passwords, new_password

_PORT_NAMES = ("amqp", "amqp_tls", "redis", "redis_tls", "node", "epmd")


@dataclass(frozen=True)
class Public:
    host: str
    ca_pem: str = field(repr=False)


@dataclass(frozen=True)
class ServerState:
    ports: dict[str, int] = field(default_factory=dict)
    rabbit: Passwords = field(default_factory=Passwords)
    redis: Passwords = field(default_factory=Passwords)
    cookie: str = field(default_factory=new_password, repr=False)
    prefix: str = ""  # where the programs are installed
    pinned: bool = False  # by `services up`: they stay when the last command leaves
    has_rabbit: bool = True  # a run on this machine alone needs only Redis
    public: Public | None = None
    client_pem: str | None = field(default=None, repr=False)  # with it they are one run's shared servers

    @classmethod
    def parse(cls, text: str) -> Self | None:
        try:
            raw = json.loads(text)
            return cls(
                ports={name: int(raw["ports"][name]) for name in _PORT_NAMES},
                rabbit=Passwords(**raw["rabbit"]),
                redis=Passwords(**raw["redis"]),
                cookie=raw["cookie"],
                prefix=raw["prefix"],
                pinned=raw["pinned"],
                has_rabbit=raw.get("has_rabbit", True),
                public=Public(**raw["public"]) if raw["public"] else None,
                client_pem=raw.get("client_pem"),
            )
        except (ValueError, KeyError, TypeError):
            return None

    def dump(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def on_free_ports(self, ours: Collection[str] = ()) -> Self:
        """Choose ports, keeping each that is still free so that exported URLs and firewall rules stay right.

        `ours` names those on which our own servers listen already.
        """
        ports = {name: port for name, port in self.ports.items() if name in ours or is_free(port)}
        for name in _PORT_NAMES:
            if not ports.get(name):
                ports[name] = free_port(avoid=ports.values())
        return replace(self, ports=ports)

    def owner_urls(self) -> ServerUrls:
        amqp = f"amqp://{OWNER}:{self.rabbit.owner}@{LOOPBACK}:{self.ports['amqp']}/%2F"
        redis = f"redis://default:{self.redis.owner}@{LOOPBACK}:{self.ports['redis']}/0"
        return ServerUrls(amqp if self.has_rabbit else redis, redis)

    def consumer_urls(self) -> ServerUrls | None:
        if self.public is None:
            return None
        host = in_url(self.public.host)
        return ServerUrls(
            f"amqps://{CONSUMER}:{self.rabbit.consumer}@{host}:{self.ports['amqp_tls']}/%2F",
            f"rediss://{CONSUMER}:{self.redis.consumer}@{host}:{self.ports['redis_tls']}/0",
            self.public.ca_pem,
        )

    def rabbit_answers(self) -> bool:
        if not probes.rabbit_answers(self.ports["amqp"]):
            return False
        if self.public is None:
            return True
        address = local_address(self.public.host)  # the TLS port opens a moment after the plain one
        return probes.rabbit_answers(self.ports["amqp_tls"], address, self._tls)

    def redis_answers(self) -> bool:
        """Whether Redis answers on its plain port and, if it is public, on its TLS port."""
        if not probes.redis_answers(self.ports["redis"], self.redis.owner):
            return False
        if self.public is None:
            return True
        address = local_address(self.public.host)
        return probes.redis_answers(self.ports["redis_tls"], self.redis.owner, address, self._tls)

    def tls_proxy_answers(self) -> bool:
        assert self.public is not None and self._tls is not None
        return probes.completes_handshake(self.ports["redis_tls"], local_address(self.public.host), self._tls)

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        return probes.tls_context(self.public.ca_pem, self.client_pem) if self.public else None
