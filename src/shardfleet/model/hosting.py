"""Which host serves a run, as its output records it, and when another may take its place. No I/O."""

from pydantic import BaseModel, Field

from shardfleet.model.text import one_line

_SLOWEST_BEAT = 2.0


class Endpoint(BaseModel):
    """Where shared servers listen."""

    addresses: list[str] = Field(max_length=16)
    ports: dict[str, int]  # "amqp", "redis" and "metrics"
    fingerprint: str  # of the secret that lets a host in
    ready: bool = False
    peers: int = 0  # other hosts that are using the servers


class HostRecord(BaseModel):
    """Outputs get copied and published, so it holds no secret."""

    format: int = 1
    servers: str = Field(pattern=r"^[0-9a-f]{16}$")  # names one RabbitMQ and Redis
    host: str
    job: str | None = None
    pid: int = Field(gt=0, lt=2**31)
    pid_space: str = ""
    stale_after: float = Field(gt=0)
    beat: int = 0  # the sign of life, since clocks may differ
    at: float = 0  # by that host's clock, so only ever a hint
    endpoint: Endpoint | None = None  # None while the servers listen on loopback only
    signature: str = ""  # of a record with an endpoint

    @property
    def signed_text(self) -> bytes:
        return self.model_dump_json(exclude={"signature"}).encode()

    @property
    def who(self) -> str:
        return one_line(self.host + (f" (job {self.job})" if self.job else ""))[:200]


def beat_interval(stale_after: float) -> float:
    return min(stale_after / 5, _SLOWEST_BEAT)


def is_cut_off(record: HostRecord, unreached_for: float, *, had_contact: bool) -> bool:
    """Whether a host that still writes its record has lost the network, rather than we.

    `had_contact` means that we have reached another host's servers since we last served. Without that rule, two
    hosts with a firewall between them would take the run from each other for ever.
    """
    endpoint = record.endpoint
    is_alone = endpoint is not None and endpoint.ready and not endpoint.peers
    return had_contact and is_alone and unreached_for > record.stale_after
