"""Which host serves a run, as its output records it, and when another may take its place. No I/O."""

import re
from collections.abc import Iterator

from pydantic import BaseModel, Field, ValidationError

from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.base import Store
from shardfleet.text.display import one_line

_SLOWEST_BEAT = 2.0


class SharedEndpoint(BaseModel):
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
    endpoint: SharedEndpoint | None = None  # None while the servers listen on loopback only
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


FOLDER = f"{PRIVATE}/hosts"
_NAME = re.compile(rf"{FOLDER}/(0|[1-9][0-9]{{0,30}})\.json")
_LARGEST = 64 * 1024


class HostRecords:
    def __init__(self, store: Store) -> None:
        self._store = store

    def _numbers(self) -> list[int]:
        names = (_NAME.fullmatch(entry.name) for entry in self._store.list(FOLDER))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def newest_first(self) -> Iterator[tuple[int, HostRecord | None]]:
        """None stands for a file that is no record."""
        for number in self._numbers():
            try:
                with self._store.open(_name(number)) as file:
                    record = HostRecord.model_validate_json(file.read(_LARGEST))
            except FileNotFoundError:
                continue
            except ValidationError:
                record = None
            yield number, record

    def newest(self) -> HostRecord | None:
        return next((record for _, record in self.newest_first() if record), None)

    def create(self, number: int, record: HostRecord) -> bool:
        return self._store.create(_name(number), _json(record))

    def rewrite(self, number: int, record: HostRecord) -> None:
        self._store.write(_name(number), _json(record))

    def delete_up_to(self, last: int) -> None:
        self._store.delete([_name(number) for number in reversed(self._numbers()) if number <= last])


def _name(number: int) -> str:
    return f"{FOLDER}/{number}.json"


def _json(record: HostRecord) -> bytes:
    return record.model_dump_json(indent=2).encode()
